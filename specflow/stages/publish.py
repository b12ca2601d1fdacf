"""The `publish` stage, which a run gets as its last if `publish.path` or `publish.repo` is set."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from specflow.base.errors import UserError
from specflow.base.files import copy_file, read_json
from specflow.base.hub import Repository
from specflow.data.same_prompt import TRAINED_PROMPTS
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import release_warning
from specflow.flow.manifest import read_metrics, replace_folder
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.stage import Context, Metrics, Stage
from specflow.formats.card import model_card
from specflow.publishing import anonymising, contents
from specflow.publishing.config import Publishing
from specflow.publishing.folder import check_destination, previous_of, replacing, weights_of
from specflow.publishing.measurements import reason_to_reject, result_lines
from specflow.publishing.upload import check_upload, upload
from specflow.stages.convert import ABOUT
from specflow.target.config import Target
from specflow.target.size import saved_bytes
from specflow.target.tokenizer import vllm_template_arguments

MERGED = "target"  # the subfolder for a target with its LoRA adapter merged in


@dataclass(kw_only=True)
class PublishResult(Result):
    published_to: list[str] = ABSENT
    commit: str = ABSENT  # on the hub
    serve_command: list[str] | None = ABSENT
    rejected_because: str = ABSENT

    def summary(self) -> str:
        return f"in {' and '.join(self.published_to)}" if self.published_to else "not published"


class Publish(Stage):
    """Copies `convert`'s draft out of the store, unless a measurement shows it to be of no use."""

    inputs = ("convert",)
    isolated = False
    result_type = PublishResult

    target: Target
    draft: Method
    publish: Publishing
    measurements: list[str]  # the inputs that measured this draft
    run_id: str  # a destination can change at any time, so no result is ever taken as cached

    unkeyed = {"draft", "target"}  # either may be the very folder that this stage replaces

    def materialise(self, store: Path, claims: ExitStack, note: Callable[[str], None]) -> Self:
        return self  # it needs an adapter's name too, which the merged target has lost

    def check(self, store: Path) -> None:
        anonymising.check_template_options(self.target.template_options)
        contents.license_files(self.target)  # so that a download fails now, if it does
        if folder := self.publish.folder():
            has_target = self.draft.in_target or self.target.adapter  # it is published too
            check_destination(folder, store, saved_bytes(self.target) if has_target else 0)
            target = Path(str(self.target.path))
            is_inside = target.is_relative_to(folder) or target.is_relative_to(previous_of(folder))
            if is_inside and not self.draft.in_target:
                raise UserError(
                    f"publish.path={folder} would replace the target, {target}. Name a new folder "
                    "or, if that is a merged LoRA target, give its adapter as target.path."
                )
        if self.publish.repo:
            check_upload(self.publish.repo, self.publish.private)

    def rejection(self, metrics: Metrics) -> str | None:
        return metrics.get("rejected_because")

    def run(self, context: Context) -> PublishResult:
        settings, folder = self.publish, self.publish.folder()
        for role in self.measurements:
            if reason := reason_to_reject(role, context.metrics_of(role), settings.allow_slower):
                return PublishResult(rejected_because=reason)
        about = read_json(context.inputs["convert"] / ABOUT)
        anonymising.check_template_options(about.get("template_options", {}))

        exported = context.inputs["convert"] / self.draft.trained().served_format
        command = self._serve_command(context, exported)
        result = PublishResult(published_to=[], warnings=self._warnings())
        with ExitStack() as stack:
            served = self.target.materialise(context.store, stack, context.note)
            if folder:
                staged = stack.enter_context(replacing(folder))
                old_weights = weights_of(folder)
            else:
                staged = Path(stack.enter_context(TemporaryDirectory(dir=context.folder)))
            self._copy_files(context, exported, served, staged)
            self._write_card(context, served, staged, command)
            digests = contents.write_file_list(staged)
            if settings.repo:
                context.note(f"Uploading to {settings.repo}.")
                files = {name: digests[name] for name in digests if _may_upload(name)}
                result.commit = upload(staged, files, settings.repo, settings.private)
                result.published_to.append(settings.repo)
        if folder:
            result.published_to.append(str(folder))
            if self._needs_merged_target():
                command = replace_folder(command, str(served.path), str(folder / MERGED))
            if old_weights and weights_of(previous_of(folder)) == old_weights != weights_of(folder):
                context.note(f"The draft that was in {folder} is now in {previous_of(folder)}.")
        command = replace_folder(command, str(exported), str(folder or settings.repo))
        result.serve_command = command
        return result

    def _needs_merged_target(self) -> bool:
        """An MTP head comes inside its target, which then has the adapter merged in already."""
        return bool(self.target.adapter) and not self.draft.in_target

    def _target_name(self) -> str:
        return self.publish.base_model or _public_name(self.target.adapter or self.target.path)

    def _license_fields(self) -> dict[str, str]:
        license = self.publish.license
        return {"license": license} if license else contents.target_license(self.target)

    def _warnings(self) -> list[str]:
        warnings = []
        is_local = Path(self.target.adapter or str(self.target.path)).is_absolute()
        if is_local and not self.publish.base_model:
            warnings.append(
                f"The published files call the target '{self._target_name()}', after its folder. "
                "If it has a hub name, set publish.base_model."
            )
        if self._license_fields()["license"] == contents.UNKNOWN_LICENSE:
            warnings.append("The target's model card names no licence. Set publish.license.")
        return warnings

    def _serve_command(self, context: Context, exported: Path) -> list[str] | None:
        """The last command that has vLLM serve this draft, which knows the most."""
        for role in reversed(["convert", *self.measurements]):
            command = read_metrics(context.inputs[role]).get("serve_command") or []
            # The key is matched, because JSON may escape the rest of the path.
            if command[:2] == ["vllm", "serve"] and exported.parent.name in str(command):
                return list(command)
        return None

    def _copy_files(self, context: Context, exported: Path, served: Target, staged: Path) -> None:
        anonymiser = anonymising.Anonymiser(self._target_name())
        contents.copy_export(exported, staged)
        anonymising.anonymise(staged, anonymiser, is_whole_model=self.draft.in_target)
        if self.publish.path and self._needs_merged_target():
            contents.copy_merged(Path(str(served.path)), staged / MERGED)
            anonymising.anonymise(staged / MERGED, anonymiser, is_whole_model=True)
        for name, file in contents.license_files(self.target).items():
            copy_file(file, staged / name)
        if anonymiser.left_out:
            keys = ", ".join(dict.fromkeys(anonymiser.left_out))
            context.note(f"The published configs leave out what may be private: {keys}.")

    def _write_card(
        self, context: Context, served: Target, staged: Path, command: list[str] | None
    ) -> None:
        algorithm = self.draft.trained()
        notes = [release_warning(algorithm.name)]
        if command:
            model, draft = self._target_name(), self.publish.repo or "."
            if self.draft.in_target:
                model = draft
            elif self._needs_merged_target():
                model, draft = f"./{MERGED}", "."
                notes.insert(0, self._merging_note())
            own_templates = vllm_template_arguments(served.repository()).values()
            command, withheld = anonymising.public_command(command, model, draft, own_templates)
            if withheld:
                flags = ", ".join(f"`{flag}`" for flag in withheld)
                notes.insert(0, f"The command leaves out values that may be private: {flags}.")
        results = result_lines((role, context.result_of(role)) for role in self.measurements)
        card = model_card(
            algorithm.header(served, Repository(str(staged))),
            algorithm.served_format,
            shlex.join(command or []),
            *notes,
            license_fields=self._license_fields(),
            results=results,
        )
        (staged / "README.md").write_text(card, encoding="utf-8")

    def _merging_note(self) -> str:
        note = f"Run it in this folder. `{MERGED}/` is the base model with the adapter merged in."
        if not self.publish.repo:
            return note
        settings = {
            "pipeline": "convert",
            "draft": self.draft.name,
            "draft.path": self.publish.repo,
            "target.path": _public_name(self.target.path),
            "target.revision": self.target.revision,
            "target.adapter": self._target_name(),
            "target.adapter_revision": self.target.adapter_revision,
            "publish.path": "draft",
        }
        command = shlex.join(f"{key}={value}" for key, value in settings.items() if value)
        return (
            f"{note} The hub has only the draft, so first make the whole folder from the two:\n\n"
            f"    specflow {command}\n    cd draft"
        )


def _public_name(model: str | None) -> str:
    """A hub name stays, and a folder's path is cut to its last part."""
    path = Path(str(model))
    return path.name if path.is_absolute() else str(model)


def _may_upload(name: str) -> bool:
    """Hashes of prompts would confirm a guessed one, and a merged target is the user's own."""
    return Path(name).parts[0] not in (TRAINED_PROMPTS, MERGED)
