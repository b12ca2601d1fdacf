"""The `publish` stage, which a run gets as its last if `publish.path` or `publish.repo` is set."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from specflow.base.hub import Repository
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import serving_caution
from specflow.flow.relocation import relocate_command, replace_paths
from specflow.flow.stage import Context, Metrics, Stage
from specflow.formats.card import model_card
from specflow.publishing import folder as published
from specflow.publishing.anonymising import copy_anonymised, is_local_path
from specflow.publishing.card import UNKNOWN_LICENSE, result_lines, target_license
from specflow.publishing.config import Publishing
from specflow.publishing.upload import check_upload, upload
from specflow.target.config import Target


class Publish(Stage):
    """Copies `convert`'s draft out of the store. Other inputs give the card its results."""

    inputs = ("convert",)
    isolated = False

    target: Target
    draft: Method
    publish: Publishing
    run_id: str  # a destination can change at any time, so no result is ever taken as cached

    unkeyed = {"draft"}  # `draft.path` may be the very folder that this stage replaces

    def materialise(self, store: Path, claims: ExitStack, note: Callable[[str], None]) -> Self:
        return self  # it needs an adapter's name, and not the merged weights

    def check(self, store: Path) -> None:
        if folder := self.publish.folder():
            published.check_destination(folder, store)
        if self.publish.repo:
            check_upload(self.publish.repo)

    def run(self, context: Context) -> Metrics:
        settings, folder = self.publish, self.publish.folder()
        served_format = self.draft.trained().served_format
        exported = context.inputs["convert"] / served_format
        command = _serve_command(context, exported)
        metrics: Metrics = {"published_to": [], "warnings": self._warnings()}
        with published.staging_folder(folder.parent if folder else context.folder) as staged:
            copy_anonymised(exported, staged, self._target_name())
            self._write_card(context, staged, command and self._public(command, exported))
            published.write_file_list(staged)
            if settings.repo:
                context.note(f"Uploading to {settings.repo}.")
                metrics["commit"] = upload(staged, settings.repo, settings.private)
                metrics["published_to"].append(settings.repo)
            if folder:
                published.check_destination(folder, context.store)  # hours may have passed
                if previous := published.move_into_place(staged, folder):
                    context.note(f"The draft that was in {folder} is now in {previous}.")
                metrics["published_to"].append(str(folder))
        place = str(folder or settings.repo)
        return metrics | {
            "serve_command": command
            and replace_paths(command, lambda path: place if path == str(exported) else path)
        }

    def _target_name(self) -> str:
        name = self.target.adapter or str(self.target.path)
        return self.publish.base_model or (Path(name).name if Path(name).is_absolute() else name)

    def _license_fields(self) -> dict[str, str]:
        license = self.publish.license
        return {"license": license} if license else target_license(self.target)

    def _warnings(self) -> list[str]:
        warnings = []
        is_local = Path(self.target.adapter or str(self.target.path)).is_absolute()
        if is_local and not self.publish.base_model:
            warnings.append(
                f"The published files call the target '{self._target_name()}', after its folder. "
                "If it has a hub name, set publish.base_model."
            )
        if self._license_fields()["license"] == UNKNOWN_LICENSE:
            warnings.append("The target's model card names no licence. Set publish.license.")
        if self.target.adapter and not self.draft.in_target:
            warnings.append(
                "The draft is for the target with its adapter merged, and that model is in the "
                "store. Pin it or copy it out before you prune."
            )
        return warnings

    def _public(self, command: str, exported: Path) -> str:
        """The command as someone else would type it: for the hub, or in the published folder."""

        def public_name(path: str) -> str:
            if path == str(exported):
                return self.publish.repo or "."
            if path == self.target.path or Path(path).match("merged/*/model"):  # with its adapter
                return self._target_name()
            return Path(path).name if is_local_path(path) else path

        return replace_paths(command, public_name)

    def _write_card(self, context: Context, staged: Path, command: str | None) -> None:
        algorithm = self.draft.trained()
        card = model_card(
            algorithm.header(self.target, Repository(str(staged))),
            algorithm.served_format,
            command,
            caution=serving_caution(algorithm.name),
            license_fields=self._license_fields(),
            results=result_lines((role, context.metrics_of(role)) for role in context.inputs),
        )
        (staged / "README.md").write_text(card, encoding="utf-8")


def _serve_command(context: Context, exported: Path) -> str | None:
    """The last of the inputs' commands that has vLLM serve this draft, which knows the most."""
    for role in reversed(context.inputs):
        command, _ = relocate_command(
            str(context.metrics_of(role).get("serve_command")), context.store
        )
        # The key is matched, because the rest of the path may be quoted or escaped.
        if command.startswith("vllm serve ") and exported.parent.name in command:
            return command
    return None
