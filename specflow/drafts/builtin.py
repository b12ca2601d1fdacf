"""The drafting methods that ship with specflow, and which of them a checkpoint is for."""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import find_repository
from specflow.drafts.config import Method
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.drafts.mtp.config import Mtp
from specflow.drafts.ngram.config import Ngram
from specflow.drafts.peagle.config import PEagle
from specflow.formats import NotADraft, read_header

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Eagle3, DFlash, DFlash2, DSpark, PEagle, Mtp, Model, Ngram)
}


def identify_draft(
    path: str, setting: str, revision: str | None = None, plugin: type[Method] | None = None
) -> tuple[Method, dict[str, Any]]:
    """Return default settings for a draft, and what its checkpoint records about its training.

    `path` is a trained draft, a smaller LLM or "ngram". Errors name it as `setting`. `plugin` is a
    class to consider beside the built-in ones.
    """
    if path == "ngram":
        return METHODS["ngram"](), {}
    try:
        header = read_header(find_repository(path, revision, setting))
    except NotADraft:  # any other checkpoint is taken to be a smaller LLM
        return METHODS["model"](path=path, revision=revision), {}
    methods = METHODS | ({plugin.name: plugin} if plugin else {})
    if header.algorithm not in methods:
        raise UserError(f"{path} is a {header.algorithm} draft, which is not built in.")
    return methods[header.algorithm](path=path, revision=revision), header.about
