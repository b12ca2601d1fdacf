"""`specflow store migrate`: plan earlier runs again, and link their results under today's keys."""

from contextlib import chdir, suppress
from pathlib import Path

from omegaconf import OmegaConf

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.settings import parse, unparse
from specflow.cli.config import Config
from specflow.cli.graph import read_graph
from specflow.cli.recording import recipe_of_run, record_provenance
from specflow.flow.inventory import Entry, new_names, note_migration
from specflow.flow.manifest import Recipe, provenance_of
from specflow.flow.plan import Plan, make_plan
from specflow.flow.results import FILE
from specflow.migration.faults import find_faults
from specflow.migration.format_1 import todays_config
from specflow.migration.moves import (
    RUN_AGAIN,
    carry,
    carry_cache,
    find_all_formers,
    find_moves,
    old_entries,
)
from specflow.reporting.terminal import say

_KINDS_THAT_RUN_AGAIN = ("convert", "evaluate", "evaluateserver", "tune", "gate", "publish")


def migrate(store: Path, run_folders: list[Path]) -> None:
    """The settings come from the runs that are named or lie beside the store, and its manifests."""
    old = old_entries(store)
    made_keys: dict[str, set[str]] = {}  # by each recipe, as JSON
    for folder in run_folders:
        made_keys[recipe_of_run(folder).model_dump_json()] = _keys_made_by(folder)
    beside = [*store.parent.glob("runs/*/.hydra"), *store.parent.glob("sweeps/*/*/.hydra")]
    for folder in [hydra_folder.parent for hydra_folder in sorted(beside)]:
        with suppress(UserError):
            recipe_json = recipe_of_run(folder).model_dump_json()
            made_keys.setdefault(recipe_json, set()).update(_keys_made_by(folder))
    for provenance in filter(None, (provenance_of(entry.manifest) for entry in old)):
        made_keys.setdefault(provenance.recipe.model_dump_json(), set())

    # Plan each run again, and carry over the results that its settings lead to.
    faults: dict[Path, str] = {}  # of those that are left behind
    errors: set[str] = set()
    for recipe_json, keys in made_keys.items() if old else []:
        recipe = Recipe.model_validate_json(recipe_json)
        with chdir(recipe.folder if Path(recipe.folder).is_dir() else Path.cwd()):
            try:
                plan = _plan(recipe, store)
            except UserError as error:
                errors.add(first_line(error))
                continue
            found = find_all_formers(plan)
            fault_by_step = find_faults(plan, found, keys)
            for move in find_moves(plan, found):
                if move.step.name in fault_by_step:
                    faults[move.source] = fault_by_step[move.step.name]
                    note_migration(move.source, {move.artifact_name: ""})
                    continue
                for source, cache_name in carry_cache(move):
                    note_migration(source, {move.artifact_name: cache_name})
                note_migration(move.source, {move.artifact_name: carry(move, plan)})

    for entry in old:
        note_migration(entry.path, {})
        if new_names(entry):
            say(f"{entry.name} is now also {' and '.join(new_names(entry))}.")
        else:
            say(f"{entry.name} is left behind: {faults.get(entry.path) or _why_not_found(entry)}.")
    for message in sorted(errors):
        say(f"Warning: a run's settings could not be planned: {message}", "yellow")
    say("The store is up to date, and nothing was deleted.")


def _plan(recipe: Recipe, store: Path) -> Plan:
    """Plan the stages whose results are worth carrying. The others may need an absent engine."""
    values = unparse(parse(Config, todays_config(recipe.config)))
    values |= {"objective": None, "publish": {}}
    config, graph = read_graph(OmegaConf.create(values), values)
    for name, spec in list(graph.items()):
        is_unused = not config.draft.is_trained and name in ("generate", "train")
        if is_unused or isinstance(spec.stage, RUN_AGAIN) or set(spec.needs.values()) - set(graph):
            del graph[name]
    plan = make_plan(graph, store)
    record_provenance(plan, graph, config, values)
    return plan


def _keys_made_by(run_folder: Path) -> set[str]:
    with suppress(OSError, ValueError):  # a run that was killed may have no results
        stages = read_json(run_folder / FILE)["stages"].values()
        return {stage["key"] for stage in stages if stage["status"] in ("ran", "failed")}
    return set()


def _why_not_found(entry: Entry) -> str:
    provenance = provenance_of(entry.manifest)
    if entry.kind in _KINDS_THAT_RUN_AGAIN:
        return "this stage has been mended since, and runs again on the drafts that were trained"
    if provenance and "served_model" in provenance.identity:
        return "its server was not checked against the target before it wrote"
    return "no run that was given has its settings and its files, or a force outdated it"
