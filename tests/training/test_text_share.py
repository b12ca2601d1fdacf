"""`train.text_share`: the prompts' text first, and only the replies last."""

from types import SimpleNamespace

import pytest

from specflow.base.decode_requests import PromptImage
from specflow.chat.template import ChatTemplate
from specflow.states.corpus import Corpus
from specflow.states.sources import StoredStates
from specflow.training.config import Training
from specflow.training.data_module import DraftDataModule, Split


@pytest.fixture
def corpus(debug_run):
    return Corpus(debug_run.path("generate"), "train")


def test_the_text_is_all_but_the_shared_start_and_the_images(corpus, tiny, monkeypatch):
    opening = len(ChatTemplate(tiny).user_prefix())
    for index in range(len(corpus)):
        _, mask = corpus.sample_as_text(index)
        assert not mask[:opening].any() and mask[opening + 4 :].all()
    monkeypatch.setattr(corpus, "images", lambda _: [PromptImage("", opening + 4, opening + 6)])
    assert (~corpus.sample_as_text(0)[1][opening + 4 :]).nonzero()[:, 0].tolist() == [0, 1]
    monkeypatch.setattr(corpus, "grammar", lambda _: "{}")
    assert corpus.sample_as_text(0)[1].equal(corpus.sample(0)[1])


@pytest.mark.parametrize("first_step", [0, 3])
def test_only_the_first_steps_have_it(corpus, first_step):
    settings = Training(epochs=2, batch_tokens=1024, text_share=0.5)
    splits = {"train": Split(corpus, StoredStates(corpus), width=(4, 64))}
    rank = SimpleNamespace(index=0, world_size=1)
    module = DraftDataModule(splits, settings, seed=0, rank=rank, passes=1)
    module.first_step = first_step
    has_text = []
    for read in module.training_reads():
        pack = read().pack
        reply_tokens = sum(corpus.sample(index)[1].sum() for index in pack.indices)
        has_text.append(bool(pack.mask.sum() > reply_tokens))
    expected = [step < round(module.steps / 2) for step in range(first_step, module.steps)]
    assert has_text == expected and any(expected)


@pytest.mark.pipeline
@pytest.mark.parametrize("draft", ["eagle3", "dflash"])
def test_a_new_draft_learns_from_it_and_a_trained_one_does_not(run, draft):
    options = [f"draft={draft}", "until=train", "train.max_steps=2"]
    plain, with_text = run(*options).ok(), run(*options, "train.text_share=0.5").ok()
    assert plain.weights() != with_text.weights()
    options += [f"draft.path={plain.path('train') / 'draft'}"]
    assert run(*options).ok().ran == ["train"]
    assert run(*options, "train.text_share=0.5").ok().ran == []
