"""Real llama.cpp: conda-forge's build, and with SPECFLOW_TEST_EAGLE3_SERVER one from source."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

from specflow.base.decode_requests import Drafting
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.llamacpp.server import _add_steps
from specflow.evaluation.measurement import acceptance_metrics
from specflow.formats import gguf
from tests.evaluation.test_agreement import assert_same_logits
from tests.support import chat, held_out_requests, read_lines, steps_of, write_lines


@pytest.fixture(scope="module")
def conda_server():
    path = Path(sys.prefix, "llama.cpp/bin/llama-server")
    if not path.is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs llama.cpp")
    return path


def options(server, tiny_gguf):
    exact = "+engine.args={cache_type_k:f32,cache_type_v:f32,flash_attn:'off',threads:1}"
    return ["engine=llamacpp", f"engine.server={server}", f"engine.target_gguf={tiny_gguf}", exact]


@pytest.fixture
def classic(run, conda_server, tiny_gguf, tiny):
    own = ["draft=model", f"draft.path={tiny.path}", f"engine.draft_gguf={tiny_gguf}"]
    return lambda *more: run(
        *options(conda_server, tiny_gguf), *own, "eval.max_new_tokens=24", *more
    )


def test_the_gguf_reads_back(run, debug_run):
    saved = debug_run.path("convert") / "speculators"
    done = run("pipeline=convert", f"draft.path={saved}", "convert.formats=[gguf]").ok()
    reader, ours = (
        GGUFReader(done.path("convert") / "gguf/draft.gguf"),
        load_file(saved / "model.safetensors"),
    )
    keys = {name: field.contents() for name, field in reader.fields.items()}
    assert (keys["general.architecture"], keys["eagle3.target_layers"]) == ("eagle3", [1, 5, 7])
    assert (keys["eagle3.block_count"], keys["eagle3.rope.freq_base"]) == (1, 50000)
    assert len(keys["tokenizer.ggml.tokens"]) == keys["eagle3.vocab_size"] == 320
    tensors = {tensor.name: torch.tensor(np.array(tensor.data)) for tensor in reader.tensors}
    assert len(tensors) == len(ours) - 2  # no t2d, and the target's embedding
    assert tensors["d2t"].equal(ours["t2d"].nonzero()[:, 0])
    assert tensors["blk.0.attn_norm_2.weight"].equal(ours["layers.0.hidden_norm.weight"])
    assert tensors["output.weight"].equal(ours["lm_head.weight"])
    second_head = ours["layers.0.self_attn.q_proj.weight"][[32, 48, 33, 49]]
    assert tensors["blk.0.attn_q.weight"][32:36].equal(second_head)


def test_a_classic_draft(classic, debug_run):
    done = classic("eval.concurrency=3").ok()
    metrics = done.metrics("evaluate")
    assert metrics["engine"] == "llamacpp" and metrics["identical_outputs"] == 1
    assert steps_of(done) == [(tokens, [3] * 5) for tokens, _ in steps_of(debug_run)]
    assert "--spec-type draft-simple" in metrics["serve_command"]


def test_grammars_and_characters_that_span_tokens(classic, tmp_path):
    rows = [chat("a", grammar='root ::= "größe €" [0-9]'), chat("b", json_schema={"enum": [7, 8]})]
    done = classic(f"eval.prompts={write_lines(tmp_path / 'rows.jsonl', rows)}").ok()
    texts = [
        r["messages"][-1]["content"] for r in read_lines(done.path("evaluate") / "outputs.jsonl")
    ]
    assert texts[0][:-1] == "größe €" and json.loads(texts[1]) in (7, 8)
    assert done.metrics("evaluate")["identical_outputs"] == 1


def test_its_logits_are_the_built_in_decoders(conda_server, tiny_gguf, tiny, tmp_path):
    engine = LlamaCpp(server=str(conda_server), target_gguf=str(tiny_gguf))
    with Torch().open(tiny, None, EngineLoad(1, 64)) as reference:
        assert_same_logits(engine, tiny, reference, tmp_path)


def test_steps_are_counted_across_events_that_never_came():
    steps = []
    for tokens, accepted in [(1, 0), (2, 2), (3, 2), (4, 2), (7, 3), (8, 3), (9, 3)]:
        _add_steps(steps, tokens, accepted)
    assert steps == [2, 0, 1, 0, 0]


def test_a_stub_is_refused_before_training(run, conda_server, tiny_gguf):
    assert run(*options(conda_server, tiny_gguf)).refused("stub", "engine.server").ran == []


def test_wrong_files_are_refused(classic, run, tmp_path, conda_server):
    (tmp_path / "text.gguf").write_text("not a model, whatever its name")
    classic(f"engine.draft_gguf={tmp_path / 'text.gguf'}").refused(
        "engine.draft_gguf", "not a model"
    )
    classic("engine.target_gguf=null").refused("engine.target_gguf=FILE", "engine.converter")
    classic("engine.server=no-such-program").refused("engine.server")
    classic("+engine.args.no_such_option=1").refused("ended abruptly", "--no-such-option")


@pytest.mark.full
@pytest.mark.parametrize(
    "flags", [[], ["draft.norm_before_fc=true", "draft.norm_before_residual=true"]]
)
def test_eagle3_takes_the_built_in_decoders_steps(run, eagle3_server, tiny_gguf, flags):
    served = run(*options(eagle3_server, tiny_gguf), *flags).ok()
    metrics = served.metrics("evaluate")
    assert metrics["identical_outputs"] == 1 and metrics["acceptance_length"] > 1.8
    assert metrics["acceptance_length"] == pytest.approx(metrics["predicted_acceptance_length"])
    assert steps_of(served) == steps_of(run(*flags).ok())


@pytest.mark.full
@pytest.mark.parametrize("mistake", ["layers", "offsets"])
def test_a_mistake_in_the_gguf_would_show(run, eagle3_server, tiny_gguf, tiny, tmp_path, mistake):
    served = run(*options(eagle3_server, tiny_gguf)).ok()
    folder = shutil.copytree(served.path("convert") / "gguf", tmp_path / "copy")
    reader = GGUFReader(folder / gguf.FILE, "r+")
    if mistake == "layers":
        field = reader.fields["eagle3.target_layers"]
        for index in field.data:
            field.parts[index] -= 1
    else:
        (ids,) = (tensor.data for tensor in reader.tensors if tensor.name == "d2t")
        ids -= np.arange(len(ids))
    reader.data.flush()
    engine = LlamaCpp(server=eagle3_server, target_gguf=str(tiny_gguf))
    with engine.open(
        tiny, Speculation(Eagle3(), folder, Drafting(3)), EngineLoad(1, 256)
    ) as session:
        got = acceptance_metrics(session.generate(held_out_requests(served, tiny)), 3)
    assert got["acceptance_length"] < served.metrics("evaluate")["acceptance_length"] - 0.03


@pytest.mark.parametrize(
    "draft",
    [
        "draft=dflash",
        "draft=dflash draft.sliding_window=8",
        "draft=dspark",
        "draft=dflash2 draft.selector_top_k=7",
    ],
)
def test_a_block_draft_accepts_what_training_predicted(run, eagle3_server, tiny_gguf, draft):
    done = run(*options(eagle3_server, tiny_gguf), *draft.split()).ok()
    metrics = done.metrics("evaluate")
    assert metrics["comparable"] and metrics["identical_outputs"] == 1
    predicted = metrics["predicted_acceptance_length"]
    assert 1.3 < metrics["acceptance_length"] == pytest.approx(predicted, abs=0.05)
