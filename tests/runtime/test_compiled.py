"""The target's compiled parts, as Dynamo traces them. tests/gpu runs their kernels."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specflow.base import compiling
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])  # with tokens or heads first in norms
def test_rope_and_head_norms_are_compiled_once_for_any_pack(family, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(
        tiny.path, tmp_path / "target", ignore=shutil.ignore_patterns("model*")
    )
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    sizes = {"hidden_size": 48, "intermediate_size": 80, "head_dim": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=vocab_size, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    monkeypatch.setattr("specflow.runtime.runner.pack_linears", lambda model: None)
    runner = TargetRunner(Target(path=str(folder), device="cpu").resolve(), [1])

    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    monkeypatch.setattr(
        compiling, "_compiled", lambda work: torch.compile(work, dynamic=False, backend=record)
    )
    packs = [(torch.randint(vocab_size, [sum(sizes)]), sizes) for sizes in ([5, 6], [9, 3, 11])]
    expected = [runner.packed_states(*pack) for pack in packs]
    runner.compile_parts()
    counts = []
    for pack, states in zip(packs, expected, strict=True):
        torch.testing.assert_close(runner.packed_states(*pack), states)
        counts.append(len(graphs))
    # The MLP, RoPE, and the norms of a token and of a head.
    assert counts == [4, 4]
    assert sum("cos" in graph for graph in graphs) == 1
