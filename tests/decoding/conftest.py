import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specflow.chat.template import ChatTemplate
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.drafts.peagle.config import PEagle
from specflow.runtime.runner import TargetRunner
from tests.support import in_process


@pytest.fixture(scope="session")
def template(tiny):
    return ChatTemplate(tiny)


@pytest.fixture(scope="session")
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny.path).requires_grad_(False)


@pytest.fixture(scope="session")
def smaller(tiny, tmp_path_factory):
    """The tiny target without its last two layers, and with less padding in its vocabulary."""
    folder = tmp_path_factory.mktemp("smaller")
    model = AutoModelForCausalLM.from_pretrained(tiny.path, num_hidden_layers=6)
    with torch.no_grad():
        model.resize_token_embeddings(288)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny.path).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def runner(tiny):
    return TargetRunner(tiny)


@pytest.fixture(scope="session")
def proposers(runner, debug_run, smaller, tmp_path_factory):
    def trained(method):
        options = [f"store={debug_run.store}", f"draft={method.name}", "until=train"]
        run = in_process(tmp_path_factory.mktemp(method.name), "+experiment=debug", *options).ok()
        return method.proposer(run.path("train") / "draft", runner)

    return {
        "dflash": trained(DFlash()),
        "dflash2": trained(DFlash2()),
        "dspark": trained(DSpark()),
        "peagle": trained(PEagle()),
        "eagle3": Eagle3().proposer(debug_run.path("convert") / "speculators", runner),
        "model": Model(path=str(smaller)).proposer(None, runner),
        "none": None,
    }
