"""Read a pipeline file, and build the checked graph of stages that it describes."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, StringConstraints

from specflow.base.errors import UserError, first_line, suggest
from specflow.base.secrets import refuse_secrets
from specflow.base.settings import Settings, parse
from specflow.flow.stage import Stage

MAX_PIPELINE_BYTES = 1 << 20
MAX_PIPELINE_VALUES = 10_000  # with YAML aliases expanded
MAX_PIPELINE_DEPTH = 32


class _StageEntry(Settings):
    """One stage as a pipeline file writes it."""

    target: str = Field(alias="_target_")
    settings: dict[str, Any] | None = None
    needs: list[str] | dict[str, str] | str | None = None  # a mapping is role -> stage
    when: bool = True  # false leaves the stage out


class _Pipeline(Settings):
    # A stage's name is also that of its log folder.
    stages: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,63}$")], _StageEntry]


@dataclass(frozen=True)
class StageSpec:
    """A stage and its incoming edges. A role is the name by which the stage knows an input."""

    stage: Stage
    needs: dict[str, str]  # role -> stage name


Graph = dict[str, StageSpec]  # by name, with every stage after those that it needs


def find_pipeline(name: str, builtin: Path, start: Path) -> Path:
    """Find a pipeline by its name in the folder `builtin`, or by its path relative to `start`."""
    builtin_files = {path.stem: path for path in builtin.glob("*.yaml")}
    path = builtin_files.get(name, start / Path(name).expanduser())
    if not path.is_file():
        raise UserError(
            f"pipeline '{name}' is not built in, nor a file. {suggest(name, builtin_files)}"
        )
    return path.resolve()


def read_pipeline(path: Path, builtin: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a pipeline file, laid over the one that it `extends`. Interpolations stay as written.

    `seen` has the files that led to this one.
    """
    if path in seen:
        raise UserError(f"Pipeline {path} extends itself. Remove one 'extends'.")
    content = _read_yaml(path)
    if not isinstance(content, dict) or not isinstance(content.get("stages"), dict):
        raise UserError(f"Pipeline {path} needs a 'stages' mapping; see docs/pipelines.md.")
    parent = content.pop("extends", None)
    if parent is None:
        return content
    parent_path = find_pipeline(str(parent), builtin, start=path.parent)
    merged = _overlay(read_pipeline(parent_path, builtin, seen=(*seen, path)), content)
    # A stage that is set to null is removed.
    merged["stages"] = {name: entry for name, entry in merged["stages"].items() if entry}
    return dict(merged)


def _overlay(base: Any, top: Any) -> Any:
    """Merge mappings at every depth. Any other value in `top` replaces the one in `base`."""
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: _overlay(base.get(key), value) for key, value in top.items()}
    return top


def _read_yaml(path: Path) -> Any:
    too_large = UserError(
        f"Pipeline {path} is past the limits of 1 MiB, {MAX_PIPELINE_VALUES} values and "
        f"{MAX_PIPELINE_DEPTH} levels. Move bulk data to a file that a stage reads."
    )
    if path.stat().st_size > MAX_PIPELINE_BYTES:
        raise too_large
    try:
        content = yaml.safe_load(path.read_bytes())
    except RecursionError:
        raise too_large from None
    except yaml.YAMLError as error:
        raise UserError(f"Pipeline {path} is not valid YAML: {error}") from None
    # Count values and levels. Through aliases, a small YAML file can be huge or even endless.
    queue = [(content, 0)]  # it grows as it is walked, breadth first
    for value, depth in queue:
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            queue.extend((item, depth + 1) for item in items)
        if len(queue) > MAX_PIPELINE_VALUES or depth > MAX_PIPELINE_DEPTH:
            raise too_large
    return content


def build_graph(pipeline: dict[str, Any], config: DictConfig) -> Graph:
    """Fill the pipeline's interpolations from `config`, and check every stage and edge."""
    try:
        filled = OmegaConf.to_container(OmegaConf.create(pipeline, parent=config), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Pipeline, at {error.full_key}: {first_line(error)}") from None
    refuse_secrets({"pipeline": [pipeline, filled]})  # a stage's settings are saved too
    entries = parse(_Pipeline, filled, "Pipeline: ").stages
    entries = {name: entry for name, entry in entries.items() if entry.when}
    if not entries:
        raise UserError("The pipeline has no stages. Add one under 'stages'.")
    specs = {name: _build_stage(name, entry, set(entries)) for name, entry in entries.items()}
    try:
        edges = {name: list(spec.needs.values()) for name, spec in specs.items()}
        return {name: specs[name] for name in TopologicalSorter(edges).static_order()}
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise UserError(f"The pipeline has a cycle: {cycle}. Remove one of these needs.") from None


def _build_stage(name: str, entry: _StageEntry, names: set[str]) -> StageSpec:
    """Validate one stage's settings, and its needs against the `names` of all stages."""
    needs = [entry.needs] if isinstance(entry.needs, str) else entry.needs or []
    if isinstance(needs, list):  # in the shorter forms, a stage's role is its own name
        needs = {need: need for need in needs}
    for need in needs.values():
        if need not in names:
            raise UserError(
                f"Stage '{name}' needs '{need}', which the pipeline lacks. {suggest(need, names)}"
            )
    values = {**(entry.settings or {}), "_target_": entry.target}
    stage = parse(Stage, values, f"Stage '{name}': ")  # type: ignore[type-abstract]
    for role in stage.inputs:
        if stage.uses(role) and role not in needs:
            raise UserError(f"Stage '{name}' lacks its input '{role}'. Add it to its needs.")
    return StageSpec(stage, needs)
