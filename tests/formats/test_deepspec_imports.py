"""DeepSpec's EAGLE-3 and DFlash: trained tiny drafts, saved with the keys and tensors of theirs."""

import json

import pytest
import torch
from safetensors.torch import load_file

from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.formats.checkpoint import save_weights
from specflow.target.head import load_head
from tests.support import served_by_vllm, steps_of

pytestmark = [pytest.mark.full, pytest.mark.pipeline]
TRAINING = ["draft.vocab_size=null", "train.max_steps=12", "until=convert"]


def as_deepspec(trained, folder, tiny, keys, change_tensors):
    """Their config is the target's, with the draft's own keys at its top."""
    exported = trained.path("convert") / "speculators"
    ours = json.loads((exported / "config.json").read_text())
    (ids,) = [ids for key, ids in ours.items() if key.endswith("aux_hidden_state_layer_ids")]
    keys |= {"model_type": "qwen3", "target_layer_ids": [layer - 1 for layer in ids]}
    keys |= {key: ours[key] for key in ("block_size", "mask_token_id") if key in ours}
    tensors = {"lm_head.weight": load_head(tiny).head} | load_file(exported / "model.safetensors")
    save_weights(folder, change_tensors(tensors))
    (folder / "config.json").write_text(json.dumps(ours["transformer_layer_config"] | keys))
    return folder


def assert_vllm_takes_the_same_steps(run, tiny, method, folder):
    options = [f"draft={method.name}", f"draft.path={folder}", "eval.max_new_tokens=24"]
    ours = run("pipeline=evaluate", *options, "eval.repeats=1").ok()
    assert ours.metrics("evaluate")["acceptance_length"] > 1
    replies = served_by_vllm(ours, tiny, ours.path("convert") / "speculators", method)
    assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(ours)


def test_its_eagle3_has_norms_on_queries_and_keys(run, tiny, tmp_path):
    def with_head_norms(tensors):
        torch.manual_seed(0)
        size = tiny.text_config().head_dim
        return tensors | {f"layers.0.self_attn.{x}_norm.weight": 1 + torch.rand(size) for x in "qk"}

    trained = run(*TRAINING, "draft.layer_ids=[1,2,4,6,7]").ok()
    keys = {"architectures": ["Qwen3Eagle3Model"], "ttt_length": 7}
    folder = as_deepspec(trained, tmp_path / "theirs", tiny, keys, with_head_norms)
    assert_vllm_takes_the_same_steps(run, tiny, Eagle3(), folder)


def test_its_dflash_is_a_dspark_without_heads(run, tiny, tmp_path):
    def without_heads(tensors):
        heads = ("markov_head", "confidence_head")
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(heads)}

    trained = run("draft=dspark", *TRAINING).ok()
    keys = {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": 0,
        "enable_confidence_head": False,
    }
    folder = as_deepspec(trained, tmp_path / "theirs", tiny, keys, without_heads)
    assert_vllm_takes_the_same_steps(run, tiny, DSpark(), folder)
