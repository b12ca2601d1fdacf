"""The drafting methods that ship with specflow."""

from specflow.drafts.config import Method
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.drafts.mtp.config import Mtp
from specflow.drafts.ngram.config import Ngram
from specflow.drafts.peagle.config import PEagle

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Eagle3, DFlash, DFlash2, DSpark, PEagle, Mtp, Model, Ngram)
}
