"""The `convert` stage, which writes the draft in each format that is asked for."""

import shlex
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from specflow.base.decode_requests import Drafting
from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.base.sources import source_digests
from specflow.data.config import Data
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.drafts.config import Method
from specflow.engines.engine import Engine, Speculation
from specflow.engines.vllm.serve import serve_command
from specflow.engines.vllm.support import check_rope_overrides, export_warnings
from specflow.engines.vllm.versions import release_warning
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.stage import Context, Stage
from specflow.formats import FORMATS, Export, find_format
from specflow.formats.card import model_card
from specflow.formats.checkpoint import DraftHeader, target_ids
from specflow.formats.format import Conversion
from specflow.formats.openvino import target_identity
from specflow.target.config import Target
from specflow.training.config import DRAFT

ABOUT = "about.json"  # the draft's metadata, for the stages that measure it
VOCABULARY = "vocabulary.json"  # the target's ids of the draft's tokens, for the same stages


@dataclass(kw_only=True)
class ConvertResult(Result):
    formats: list[str]
    serve_command: list[str] | None = ABSENT

    def summary(self) -> str:
        return f"formats {' '.join(self.formats)}"


class Convert(Stage):
    """Writes one subfolder for each of `convert.formats`, and one in the engine's own format.

    The draft comes from the input `train`. With `from_path=True` it comes from `draft.path`
    instead, and with `from_path="if_set"` it does so only if there is one.
    """

    version = 3
    inputs = ("train",)
    is_product = True
    result_type = ConvertResult

    target: Target
    draft: Method
    convert: Conversion
    engine: Engine
    from_path: bool | Literal["if_set"] = False
    data: Data | None = None  # only to tell beforehand whether the draft is trained on images

    unkeyed = {"convert", "engine", "data"}

    def uses(self, role: str) -> bool:
        if self.from_path == "if_set":
            return not self.draft.path
        return not self.from_path

    def formats(self) -> list[str]:
        """The formats to write, as `find_format` takes them."""
        names = [*self.convert.formats, self.engine.format]
        return sorted(set(map(self.draft.trained().format_for, names)))

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | {
            "formats": self.formats(),
            # The target's name and arguments are written into the draft and its card.
            "target.path": self.target.path,
            "target.vllm_args": self.target.vllm_args,
        }
        if "openvino" in self.formats():
            identity["openvino"] = [self.convert.openvino_weights, target_identity(self.target)]
        if plugins := [find_format(name) for name in self.formats() if name not in FORMATS]:
            identity["format_sources"] = [source_digests(type(plugin)) for plugin in plugins]
        return identity

    def check(self, store: Path) -> None:
        algorithm = self.draft.trained()
        if self.from_path is True and not algorithm.source(self.target):
            raise UserError("This pipeline needs a draft. Set draft.path=FOLDER_OR_HUB_NAME.")
        algorithm.check(self.target)
        check_rope_overrides(algorithm, self.target.vllm_args | self.engine.args)
        format_by_folder: dict[str, str] = {}
        for name in self.formats():
            folder = find_format(name).name
            if folder in format_by_folder:
                raise UserError(
                    f"convert.formats: '{format_by_folder[folder]}' and '{name}' both have the "
                    f"name '{folder}'. Rename one."
                )
            format_by_folder[folder] = name
        if self.formats() != [algorithm.served_format]:
            header = deepcopy(algorithm.checked_header(self.target))
            if self.uses("train") and self.data and self.data.has_images():
                header.about["trained_on_images"] = True
            self._check_formats(header)

    def _check_formats(self, header: DraftHeader) -> None:
        for name in sorted(set(self.formats()) - {self.draft.trained().served_format}):
            if obstacles := find_format(name).obstacles(header, self.target):
                raise UserError(
                    f"The {name} format cannot hold a draft with {' or '.join(obstacles)}. Change "
                    "that, or choose other convert.formats and another engine."
                )

    def cautions(self) -> list[str]:
        algorithm = self.draft.trained()
        writes_served_format = algorithm.served_format in self.formats()
        from_vllm = export_warnings(self.target, algorithm, writes_served_format)
        return [*algorithm.warnings(self.target), *from_vllm]

    def run(self, context: Context) -> ConvertResult:
        algorithm = self.draft.trained()
        trained = Repository(str(context.inputs["train"] / DRAFT)) if self.uses("train") else None
        header, weights = algorithm.read(self.target, trained)
        self._check_formats(header)
        architectures = [self.target.shape().architecture]
        if header.about.get("target") != self.target.path:  # these are facts of that target
            for name in ("target_revision", "acceptance_length"):
                header.about.pop(name, None)
        header.about |= {"target": self.target.path, "architectures": architectures}
        source = trained or algorithm.source(self.target)
        prompts = Prompts.read(source.file(TRAINED_PROMPTS) if source else None)
        prompts.write(context.folder)
        for done, name in enumerate(self.formats()):
            context.progress(name, done, len(self.formats()))
            # With copies, a format that pops a tensor or edits the header spoils no other.
            export = Export(
                algorithm=algorithm,
                header=deepcopy(header),
                weights=dict(weights),
                target=self.target,
                settings=self.convert,
                store=context.store,
            )
            format = find_format(name)
            format.write(context.folder / format.name, export)
            if name in (algorithm.served_format, "specflow", "sglang"):  # which can be imported
                prompts.write(context.folder / format.name)
        write_json(context.folder / ABOUT, header.about)
        if "d2t" in weights:
            write_json(context.folder / VOCABULARY, target_ids(weights["d2t"]).tolist())
        result = ConvertResult(formats=self.formats(), warnings=header.warnings or ABSENT)
        if algorithm.served_format not in self.formats():
            return result
        served, drafting = algorithm.served_format, Drafting(algorithm.draft_tokens(self.target))
        speculation = Speculation(algorithm, context.destination / served, drafting)
        command = serve_command(self.target, speculation, grammars="grammar" in header.about)
        if command:  # vLLM cannot run every draft
            card = model_card(header, served, shlex.join(command), release_warning(algorithm.name))
            (context.folder / served / "README.md").write_text(card, encoding="utf-8")
            result.serve_command = command
        return result
