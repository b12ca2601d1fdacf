"""The settings of a smaller LLM that drafts, and the check that it fits the target."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.target.checks import check_machine, check_weights
from specflow.target.config import Target
from specflow.target.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from specflow.decoding.proposer import MakeProposer
    from specflow.runtime.runner import TargetRunner


class Model(Method):
    """The settings of `draft=model`: a smaller LLM, used as it is, with the target's tokenizer."""

    name = "model"

    def language_model(self, target: Target) -> Target:
        """Return the draft as a `Target`, so that it loads with the target's dtype and device."""
        if not self.path:
            raise UserError("draft=model needs a smaller LLM. Set draft.path=HUB_NAME_OR_FOLDER.")
        changes: dict[str, Any] = {
            "path": self.path,
            "revision": self.revision,
            "adapter": None,
            "adapter_revision": None,
            "vllm_args": {},
            "device_map": None,
            "openvino_path": None,
        }
        return target.model_copy(update=changes)

    def check(self, target: Target) -> None:
        language_model = self.language_model(target)
        try:
            check_machine(language_model)
        except UserError as error:
            raise UserError(str(error).replace("target.path", "draft.path")) from None
        differing = _vocabulary(language_model).items() ^ _vocabulary(target).items()
        if differing:
            token_id, token = min((token_id, token) for token, token_id in differing)
            raise UserError(
                f"{self.path} and {target.path} have different tokenizers: they differ from id "
                f"{token_id} ({token!r}) on. Use a smaller model of the target's family, or "
                "train a draft with draft=eagle3."
            )
        check_weights(language_model)  # `check_machine` downloads none from the hub

    def check_images(self) -> None:
        raise UserError("draft=model would not see images. Use draft=eagle3, or data.images=skip.")

    def proposer(self, folder: Path | None, runner: "TargetRunner") -> "MakeProposer":
        from specflow.drafts.model.model import ModelProposer
        from specflow.runtime.runner import TargetRunner

        draft_runner = TargetRunner(self.language_model(runner.target))
        return lambda limits: ModelProposer(draft_runner, len(runner.embedding), limits)


def _vocabulary(model: Target) -> dict[str, int]:
    """Return the id of each token that the model's tokenizer has.

    Added tokens are left out: they differ within a family, and only cost the draft a guess.
    """
    tokenizer = load_tokenizer(model)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend:
        return dict(backend.get_vocab(with_added_tokens=False))
    return dict(tokenizer.get_vocab())
