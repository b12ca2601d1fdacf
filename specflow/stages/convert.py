"""Write the draft in each format that is asked for."""

from pathlib import Path
from typing import Any, Literal

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.base.requests import Drafting
from specflow.base.settings import source_digests
from specflow.drafts.config import Method
from specflow.engines.engine import Engine, Speculation
from specflow.engines.vllm.serve import serve_command
from specflow.engines.vllm.versions import serving_caution
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.store import is_from_first_release
from specflow.formats import FORMATS, Export, find_format
from specflow.formats.card import model_card
from specflow.formats.config import Conversion
from specflow.formats.openvino import target_identity
from specflow.stages.train import DRAFT
from specflow.target.config import Target

ABOUT = "about.json"


class Convert(Stage):
    """Converts the draft of its input `train` or, if `from_path`, that of `draft.path`."""

    version = 2
    inputs = ("train",)

    target: Target
    draft: Method
    convert: Conversion
    engine: Engine
    from_path: bool | Literal["if_set"] = False

    unkeyed = {"convert", "engine"}

    def uses(self, role: str) -> bool:
        return not (self.draft.path if self.from_path == "if_set" else self.from_path)

    def formats(self) -> list[str]:
        names = [*self.convert.formats, self.engine.format]
        return sorted(set(map(self.draft.trained().format_for, names)))

    def identity(self) -> dict[str, Any]:
        # The target's name and arguments are written into the draft and its card.
        own: dict[str, Any] = {
            "formats": self.formats(),
            "name": [self.target.path, self.target.vllm_args],
        }
        if "openvino" in self.formats():
            own["openvino"] = [self.convert.openvino_weights, target_identity(self.target)]
        if plugins := [find_format(name) for name in self.formats() if name not in FORMATS]:
            own["format_sources"] = [source_digests(type(plugin)) for plugin in plugins]
        return super().identity() | own

    def check(self, store: Path) -> None:
        algorithm = self.draft.trained()
        if self.from_path is True and not algorithm.source(self.target):
            raise UserError("This pipeline needs a draft. Set draft.path=FOLDER_OR_HUB_NAME.")
        algorithm.check(self.target)
        for name in sorted(set(self.formats()) - {algorithm.served_format}):
            if found := find_format(name).obstacles(algorithm.header(self.target), self.target):
                raise UserError(
                    f"The {name} format cannot hold a draft with {' or '.join(found)}. Change "
                    "that, or choose other convert.formats and another engine."
                )

    def cautions(self) -> list[str]:
        algorithm = self.draft.trained()
        return [*algorithm.cautions(self.target), *filter(None, [serving_caution(algorithm.name)])]

    def outdated_because(self, manifest: dict[str, Any]) -> str | None:
        if not is_from_first_release(manifest):
            return None
        faults = {
            "sglang": "its sglang export names no dtype",
            "speculators": "Transformers 4 misreads the RoPE theta of its speculators export",
        }
        return ", and ".join(faults[name] for name in self.formats() if name in faults) or None

    def run(self, context: Context) -> Metrics:
        algorithm = self.draft.trained()
        trained = Repository(str(context.inputs["train"] / DRAFT)) if self.uses("train") else None
        header, weights = algorithm.read(self.target, trained)
        architectures = [self.target.shape().architecture]
        header.about |= {"target": self.target.path, "architectures": architectures}
        export = Export(algorithm, header, weights, self.target, self.convert, context.store)
        for done, name in enumerate(self.formats()):
            context.progress(name, done, len(self.formats()))
            format = find_format(name)
            format.write(context.folder / format.name, export)
        write_json(context.folder / ABOUT, header.about)
        metrics: Metrics = {"formats": self.formats()}
        if (served := algorithm.served_format) in self.formats():
            folder = context.destination / served
            speculation = Speculation(algorithm, folder, Drafting(DRAFT_TOKENS))
            command = serve_command(
                self.target, speculation, header.about, "grammar" in header.about
            )
            if command:
                card = context.folder / served / "README.md"
                text = model_card(header, served, command, serving_caution(algorithm.name))
                card.write_text(text, encoding="utf-8")
                metrics["serve_command"] = command
        return metrics
