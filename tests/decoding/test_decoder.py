import pytest
import torch
from transformers import AutoModelForCausalLM

from specflow.base.acceptance import acceptance, expected_acceptance, greedy_steps
from specflow.base.decode_requests import Drafting, Reply, Request
from specflow.decoding.loop import Decoder
from specflow.decoding.sampling import Sampler
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.evaluation import verdict
from specflow.evaluation.measurement import repeated_ngrams
from tests.evaluation.results import evaluate_result


@pytest.fixture(scope="module")
def drafting(debug_run, tiny):
    speculation = Speculation(Eagle3(), debug_run.path("convert") / "speculators", Drafting(3))
    with Torch().open(tiny, speculation, EngineLoad(1, 64)) as session:
        yield session


def test_plain_decoding_equals_transformers(tiny, drafting):
    model = AutoModelForCausalLM.from_pretrained(tiny.path)
    prompts = [[1, 40, 41, 42], [1, 40, 50], [1, 40, 60, 61, 62, 63, 64]]
    replies = Decoder(drafting.decoder.runner, 2).decode([Request(p, 20) for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        assert prompt + reply.tokens == expected[0].tolist()


def test_sampling_follows_the_truncated_distribution():
    sampler = Sampler(torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log())
    for options, expected in [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.85}, [0, 0.526, 0.158, 0.316]),
    ]:
        request = Request([], 1, temperature=1.0, **options)
        tokens = [sampler(0, request, [0] * position) for position in range(3000)]
        shares = (torch.tensor(tokens).bincount(minlength=4) / 3000).tolist()
        assert shares == pytest.approx(expected, abs=0.03)


def test_the_walk_jumps_over_accepted_tokens():
    runs = [2, 9, 9, 0, 5, 9, 9, 9, 0, 0]
    assert expected_acceptance([greedy_steps(runs, 3)]) == acceptance([2, 0, 3, 0], 3)
    assert greedy_steps(runs, 3, max_new_tokens=5).counts == (2, 2)
    assert acceptance([2, 0, 3, 0], 3) == {
        "acceptance_length": 2.25,
        "acceptance_by_position": [0.5, 0.5, 0.25],
    }


def test_repeated_ngrams():
    assert repeated_ngrams([Reply([1, 2, 3, 4, 5, 6])]) == 0
    assert repeated_ngrams([Reply([1, 2] * 4)]) == 3 / 5


@pytest.mark.parametrize(
    ("metrics", "about", "word"),
    [
        ({"acceptance_length": 1.0}, {}, "vllm 9.9 accepted no"),
        ({"comparable": True, "predicted_acceptance_length": 2.4}, {}, "predicted 2.40"),
        ({"repeated_ngrams": 0.5}, {}, "Looping"),
        ({}, {"template_options": {"enable_thinking": False}}, "enable_thinking"),
        ({}, {"trained_length": 40}, "at most 40"),
    ],
)
def test_warnings(tiny, metrics, about, word):
    assert verdict.warnings(evaluate_result(), {}, tiny, 100) == []
    (warning,) = verdict.warnings(evaluate_result(**metrics), about, tiny, 100)
    assert word in warning
