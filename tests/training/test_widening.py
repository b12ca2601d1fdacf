"""`draft.vocab_size=auto`: the served vocabulary is as wide as is forecast to pay."""

import pytest
import torch
from safetensors.torch import load_file

from specflow.drafts.eagle3.config import Eagle3
from specflow.stages import Train

AUTO = ["draft.vocab_size=auto", "draft.trained_vocab_size=16"]


def forecast(monkeypatch, step_cost):
    """Give the tiny target the economics of a real one: `step_cost` is by the vocabulary's size."""
    monkeypatch.setattr(Train, "forecast_speedup", lambda _, size, length: length / step_cost(size))


def saved_weights(run):
    return load_file(run.path("train") / "draft" / "model.safetensors")


def test_the_wider_draft_is_the_one_that_is_predicted_served_and_refreshed(run, monkeypatch):
    narrow = run("draft.vocab_size=16").ok()
    forecast(monkeypatch, lambda size: 1 / size if size <= 64 else 1)
    wide = run(*AUTO).ok()
    assert (narrow.metrics("train")["vocab_size"], wide.metrics("train")["vocab_size"]) == (16, 64)

    predicted, served = (wide.metrics(name)["acceptance_length"] for name in ("train", "evaluate"))
    assert predicted == pytest.approx(served, abs=1e-6)
    outside = [each.metrics("evaluate")["outside_vocabulary"] for each in (wide, narrow)]
    assert outside[0] < outside[1]
    trained, widened = saved_weights(narrow), saved_weights(wide)
    for name in trained.keys() - {"lm_head.weight", "d2t"}:
        assert torch.equal(trained[name], widened[name]), name

    source = f"draft.path={wide.path('train') / 'draft'}"
    tuned = run(*AUTO, source, "until=train", "train.max_steps=2").ok()
    assert tuned.metrics("train")["vocab_size"] == 64


@pytest.mark.parametrize(
    ("draft", "step_cost", "size"),
    [
        ("eagle3", lambda size: size, 16),
        ("dspark", lambda size: 1 / size, 16),
        ("dflash", lambda size: 1 / size, None),
    ],
    ids=["too slow", "weights for each token", "all of it"],
)
def test_it_stops_where_it_does_not_pay_or_cannot_grow(
    run, tiny, monkeypatch, draft, step_cost, size
):
    forecast(monkeypatch, step_cost)
    trained = run(f"draft={draft}", *AUTO, "until=convert", "train.max_steps=2").ok()
    assert len(saved_weights(trained)["d2t"]) == (size or tiny.shape().vocab_size)


def test_the_forecast_rises_with_acceptance_and_falls_with_the_vocabulary(tiny):
    stage = Train.model_construct(target=tiny, draft=Eagle3())
    assert stage.forecast_speedup(32, 2.0) < stage.forecast_speedup(16, 2.0)
    assert stage.forecast_speedup(16, 2.0) < stage.forecast_speedup(16, 2.1)


def test_the_trained_size_is_in_the_key_only_where_it_counts():
    assert Eagle3().identity() != Eagle3(trained_vocab_size=16).identity()
    assert Eagle3(vocab_size=8).identity() == Eagle3(vocab_size=8, trained_vocab_size=16).identity()
