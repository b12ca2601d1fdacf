import pytest
import torch

from specflow.training import losses
from specflow.training.config import LOSSES, Training

THEIRS = {"kl": "kl_div", "ce": "ce", "tv": "tv", "lk": "nla", "lk_hybrid": "lk_hybrid"}
LOGITS = 2 * torch.randn(2, 1, 5, 9, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "weights", [*({name: 1} for name in THEIRS), {"ce": 0.1, "tv": 0.9}], ids=str
)
def test_values_and_gradients_equal_speculators(weights):
    from speculators.losses import resolve_loss_config

    draft, teacher = LOGITS[0].clone().requires_grad_(), LOGITS[1]
    loss = losses.mixed(Training(loss=weights).loss_terms())
    ours = loss(draft[0].log_softmax(-1), teacher[0].log_softmax(-1))
    theirs = sum(
        weight * resolve_loss_config(THEIRS[name], "eager")[THEIRS[name]][0](draft, teacher)[0]
        for name, weight in weights.items()
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), draft) for loss in (ours, theirs)))


def test_soft_cross_entropy_differs_from_kl_by_the_teachers_entropy():
    draft, teacher = LOGITS[:, 0].log_softmax(-1)
    entropy = torch.distributions.Categorical(logits=teacher).entropy()
    torch.testing.assert_close(losses.soft_ce(draft, teacher), losses.kl(draft, teacher) + entropy)


@pytest.mark.parametrize("name", LOSSES)
def test_a_token_that_a_grammar_bans_leaves_the_gradient_finite(name):
    draft = torch.tensor([[200.0, 0.0]], requires_grad=True)
    getattr(losses, name)(draft.log_softmax(-1), torch.tensor([[-1e4, 0.0]])).backward()
    assert draft.grad.isfinite().all()


def test_mixes_and_a_users_own_loss_train(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_loss.py").write_text("def half(q, p): return (p.exp() * (p - q)).sum(-1) / 2")
    short = ["until=train", "train.max_steps=1"]
    first = {
        loss: run(*short, f"train.loss={loss}").ok().curve("loss")[0]
        for loss in ("kl", "tv", "{kl:0.1,tv:2}", "my_loss.half")
    }
    assert first["{kl:0.1,tv:2}"] == pytest.approx(0.1 * first["kl"] + 2 * first["tv"], rel=1e-4)
    assert first["my_loss.half"] == pytest.approx(first["kl"] / 2, rel=1e-4)
    (tmp_path / "my_loss.py").write_text("def half(q, p): return (p.exp() * (p - q)).sum(-1) * 0.5")
    assert run(*short, "train.loss=my_loss.half").ran == ["train"]


@pytest.mark.parametrize("loss", ["lk_hybird", "{tv:1,kk:1}", "{tv:-1}", "{}", "no.such"])
def test_a_wrong_loss_is_refused_before_any_work(run, loss):
    done = run(f"train.loss={loss}").refused("no.such" if loss == "no.such" else "train.loss")
    assert done.ran == []


def test_the_serving_temperature_divides_the_logits_of_both_models(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cooled.py").write_text(
        "def kl(q, p): return (p.exp() * (p - (q / 0.7).log_softmax(-1))).sum(-1)"
    )
    short = ["until=train", "train.max_steps=1"]
    served = run(*short, "train.serving_temperature=0.7").ok()
    by_hand = run(*short, "train.teacher_temperature=0.7", "train.loss=cooled.kl").ok()
    assert served.curve("loss")[0] == pytest.approx(by_hand.curve("loss")[0], rel=1e-5)
