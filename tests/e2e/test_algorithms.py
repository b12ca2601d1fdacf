"""Each algorithm through the pipeline, and in each engine that runs it."""

import json
import shutil

import pytest
from omegaconf import OmegaConf

from specflow.base.settings import parse
from specflow.drafts.builtin import METHODS
from specflow.drafts.config import Method
from specflow.target.head import load_embedding
from tests.support import (
    ROOT,
    USERS_TORCH_ENV,
    assert_same_training,
    cli,
    compose,
    copy_with,
    in_process,
    questions,
    served_by_vllm,
    steps_of,
    write_lines,
)

DRAFTS = {
    "dflash": ["draft=dflash"],
    "peagle": ["draft=peagle"],
    "eagle3_window": ["draft=eagle3", "draft.num_layers=2", "draft.sliding_window=8"],
    "dflash_window": ["draft=dflash", "draft.sliding_window=8", "draft.slot_weights=dpace"],
    "dflash_both_ways": [
        *("draft=dflash", "draft.sliding_window=8", "draft.sliding_window_non_causal=true"),
        *("draft.vocab_size=null", "draft.layer_ids=[1,6]"),
    ],
    "dspark": ["draft=dspark", "draft.markov_rank=32"],
    "dspark_copying": ["draft=dspark_copying"],
    "dspark_both_ways": [
        *("draft=dspark", "draft.sliding_window=8", "draft.sliding_window_non_causal=true"),
        "draft.confidence_weight=0",
    ],
    "dflash2": ["draft=dflash2", "draft.selector_rank=32"],
    "peagle_window": ["draft=peagle", "draft.num_layers=2", "draft.sliding_window=8"],
    "eagle3_1": ["draft=eagle3_1", "train.loss=lk_hybrid"],
}


def drafts(by_default, in_full):
    return [
        pytest.param(DRAFTS[name], id=name, marks=pytest.mark.full if name in in_full else [])
        for name in [*by_default, *in_full]
    ]


def assert_as_predicted(metrics):
    assert metrics["comparable"] and metrics["identical_outputs"] == 1
    assert 1.15 < metrics["acceptance_length"] == metrics["predicted_acceptance_length"]


@pytest.mark.parametrize(
    "options",
    drafts(
        ["peagle", "eagle3_window", "dflash2"],
        ["dflash_window", "dspark_copying", "dspark_both_ways", "peagle_window"],
    ),
)
def test_the_built_in_decoder_measures_what_training_predicted(run, options):
    done = run(*options, "eval.concurrency=5").ok()
    assert_as_predicted(done.metrics("evaluate"))
    assert (
        done.metrics("train")["acceptance_length"] == done.metrics("evaluate")["acceptance_length"]
    )
    assert "generate" not in done.ran


@pytest.mark.parametrize(
    "options", drafts(["dflash", "dspark"], ["peagle", "eagle3_1", "dflash_both_ways"])
)
def test_vllm_takes_the_built_in_decoders_steps(run, tiny, options, request):
    """tests/formats/test_block_options.py serves DFlash2."""
    if options[0] == "draft=peagle":
        request.getfixturevalue("vllm_v1")
    done = run(*options, "eval.repeats=1", "eval.concurrency=12").ok()
    assert_as_predicted(done.metrics("evaluate"))
    method = METHODS[options[0].removeprefix("draft=").partition("_")[0]]()
    replies = served_by_vllm(done, tiny, method=method)
    assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(done)


@pytest.mark.parametrize(
    "experiment", sorted((ROOT / "conf/experiment").rglob("*.yaml")), ids=lambda f: f.stem
)
@pytest.mark.full
def test_the_drafts_fit_on_every_experiment(experiment):
    """Every draft is tried on `debug`, and three that differ widely on the other experiments."""
    every_file = [file.stem for file in (ROOT / "conf/draft").iterdir()]
    for draft in every_file if experiment.stem == "debug" else ["eagle3", "dflash2", "ngram"]:
        config = compose(f"+experiment={experiment.stem}", f"draft={draft}")
        assert parse(Method, OmegaConf.to_object(config.draft)).name == draft.split("_")[0]


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (["draft=dflash", "draft.block_size=12"], 11),
        pytest.param(["draft=dspark", "draft.block_size=5"], 5, marks=pytest.mark.full),
    ],
)
def test_a_block_draft_is_validated_measured_and_served_at_its_own_length(run, options, tokens):
    done = run(*options, "eval.repeats=1", "eval.concurrency=12").ok()
    trained, measured = done.metrics("train"), done.metrics("evaluate")
    assert trained["num_draft_tokens"] == measured["num_draft_tokens"] == tokens
    assert trained["acceptance_length"] == measured["acceptance_length"]
    assert_as_predicted(measured)
    assert f'"num_speculative_tokens": {tokens}' in measured["serve_command"]
    config = json.loads((done.path("convert") / "speculators" / "config.json").read_text())
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == tokens


def test_held_out_replies_that_are_shorter_than_a_block_are_refused(run):
    refused = run("draft=dflash", "draft.block_size=32").refused("generate.held_out_tokens")
    assert refused.ran == []


@pytest.mark.parametrize("experiment", ["llama3_dspark", "qwen3_dspark", "qwen3_dflash"])
def test_the_block_experiments_measure_the_length_that_they_train(experiment, tiny):
    config = compose(f"+experiment={experiment}")
    method = parse(Method, OmegaConf.to_object(config.draft))
    assert config.eval.num_draft_tokens == method.draft_tokens(tiny)


@pytest.mark.parametrize("draft", ["dspark", pytest.param("peagle", marks=pytest.mark.full)])
def test_the_mask_is_the_last_token_with_an_ordinary_embedding(tiny, tmp_path, draft):
    """Llama 3's reserved tokens, which come last, have an embedding of zero."""
    embedding = load_embedding(tiny).clone()
    embedding[-3:], embedding[-4] = 0, embedding[-4] * 0.05
    llama = copy_with(tiny.path, tmp_path / "llama", {}, {"model.embed_tokens.weight": embedding})
    data = write_lines(tmp_path / "chats.jsonl", questions(20))
    options = ["+experiment=debug", f"target.path={llama}", f"data.path={data}", f"draft={draft}"]
    refused = in_process(tmp_path, *options, "draft.mask_token_id=319")
    assert refused.refused("embedding of zero").ran == []
    done = in_process(tmp_path, *options, "until=convert", "train.max_steps=1").ok()
    config = json.loads((done.path("convert") / "speculators" / "config.json").read_text())
    assert config["mask_token_id"] == 315


@pytest.mark.full
def test_a_block_draft_is_predicted_only_for_the_lengths_that_were_run(run):
    assert_as_predicted(run("draft=dflash", "eval.num_draft_tokens=7").ok().metrics("evaluate"))
    other = run("draft=dflash", "eval.num_draft_tokens=2").ok().metrics("evaluate")
    assert other["not_comparable_because"] == "another block length"


@pytest.fixture
def on_two_ranks_and_one(run, store, tmp_path):
    def train(strategy, *overrides):
        shared = [*overrides, "until=train", "trainer.log_every=1", "train.batch_tokens=230"]
        shared.append("trainer.accelerator=cpu")
        other = shutil.copytree(store, tmp_path / "other")
        ranks = [f"trainer={strategy}", "trainer.devices=2", "trainer.accumulate=2"]
        ranks += ["logger=csv", f"store={other}"]
        two = cli(tmp_path, "+experiment=debug", *shared, *ranks, env=USERS_TORCH_ENV)
        return two.ok(), run(*shared).ok()

    return train


@pytest.mark.full
def test_two_ranks_train_as_one_device_does(on_two_ranks_and_one):
    """It stops at step 4, since on some CPUs the runs drift past the tolerance by step 8."""
    assert_same_training(*on_two_ranks_and_one("ddp", *DRAFTS["dflash2"], "train.max_steps=4"))


@pytest.mark.full
def test_two_ranks_start_dspark_from_the_same_fitted_weights(on_two_ranks_and_one):
    """Only two steps compare, as from these weights each step magnifies rounding about tenfold."""
    two, one = on_two_ranks_and_one("fsdp", *DRAFTS["dspark"], "train.max_steps=2")
    for name in ("loss", "grad_norm"):
        assert two.curve(name) == pytest.approx(one.curve(name), rel=2e-3), name


@pytest.mark.parametrize("name", ["dspark", "dflash2", "peagle"])
@pytest.mark.full
def test_bf16_and_fine_tuning(run, name):
    half = run(f"draft={name}", "train.precision=bfloat16", "until=convert").ok()
    path = f"draft.path={half.path('convert') / 'speculators'}"
    same = run(f"draft={name}", path, "train.lr=1e-9", "train.max_steps=1", "until=train").ok()
    lengths = [done.metrics("train")["acceptance_length"] for done in (half, same)]
    assert 1.15 < lengths[0] == pytest.approx(lengths[1], abs=0.1)
    run(path).refused(f"Use draft={name}")


@pytest.mark.parametrize("name", ["dflash", "peagle"])
def test_a_mask_token_past_the_vocabulary_is_refused(run, name):
    assert run(f"draft={name}", "draft.mask_token_id=320").refused("draft.mask_token_id").ran == []


@pytest.mark.full
def test_the_example_algorithm_plugs_in_from_its_own_folder(store, tmp_path):
    folder = shutil.copytree(ROOT / "examples/own_draft", tmp_path / "mine")
    options = ["--config-dir", "conf", "+experiment=debug", "draft=medusa", f"store={store}"]
    done = cli(folder, *options, "logger=csv").ok()
    assert done.ran == ["train", "convert", "evaluate"]
    assert_as_predicted(done.metrics("evaluate"))
    cli(folder, *options, "logger=csv", "engine=vllm").refused("vLLM cannot run draft=medusa")
