"""Drafts between formats, checked against speculators' and SpecForge's own classes."""

import json

import pytest
import torch
from drafts import pack
from safetensors.torch import load_file
from support import copy_with, steps_of
from transformers import LlamaConfig

from specflow import UserError
from specflow.drafts.eagle3.config import Eagle3
from specflow.target.head import load_embedding

GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 259, (12,), generator=GENERATOR)
STATES = torch.randn(11, 4, 64, generator=GENERATOR)
AUX = STATES[None, :10, :3].flatten(2)
IDS = torch.arange(3, 203, 2)
MAPS = {"d2t": IDS - torch.arange(100), "t2d": torch.isin(torch.arange(320), IDS)}


def our_logits(folder, tiny):
    algorithm = Eagle3(path=str(folder))
    header, weights = algorithm.read(tiny)
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    draft.embedding = load_embedding(tiny)
    guesses = draft(pack([(0, TOKENS, torch.ones(12, dtype=torch.bool), STATES)], (4, 64)), 1)
    return draft.lm_head(guesses.features)


def specforge_logits(model, tiny):
    return model.lm_head(model(AUX, load_embedding(tiny)[TOKENS[None, 1:11]]))[0]


def randomised(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "embed_tokens" not in name:
            weight.data = torch.randn_like(weight) / 8 + (weight.ndim == 1)
    return model.eval()


@pytest.fixture
def specforge(tiny):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    def make(**more):
        config = LlamaConfig.from_pretrained(tiny.path, num_hidden_layers=1)
        config.update({"draft_vocab_size": 100, **more})
        model = randomised(LlamaForCausalLMEagle3(config))
        model.load_state_dict(MAPS | {"embed_tokens.weight": load_embedding(tiny)}, strict=False)
        return model

    return make


LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"fc_norm": True, "norm_output": True},
        {
            "rope_parameters": LLAMA3,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
        },
    ],
    ids=["plain", "fc_norm", "llama3"],
)
@pytest.mark.parametrize("saved_as", ["safetensors", "shards", "pickle"])
def test_specforge_checkpoints_give_equal_logits(specforge, tiny, tmp_path, config, saved_as):
    theirs = specforge(**config)
    theirs.save_pretrained(tmp_path, max_shard_size="100KB" if saved_as == "shards" else "1GB")
    if saved_as == "pickle":  # as the original EAGLE code leaves it
        (tmp_path / "model.safetensors").unlink()
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
        written = json.loads((tmp_path / "config.json").read_text())
        written["architectures"] = ["LlamaForCausalLM"]
        (tmp_path / "config.json").write_text(json.dumps(written))
    expected = specforge_logits(theirs, tiny)
    torch.testing.assert_close(our_logits(tmp_path, tiny), expected, atol=1e-4, rtol=1e-4)
    shape = Eagle3(path=str(tmp_path)).header(tiny).architecture
    assert shape["layer_ids"] == ([1, 3, 6] if "eagle_config" in config else [2, 4, 5])
    assert not shape["norm_output"]


@pytest.mark.parametrize("residual", [False, True])
def test_speculators_checkpoints_give_equal_logits(tiny, tmp_path, residual):
    from speculators.losses import resolve_loss_config
    from speculators.models.eagle3 import Eagle3DraftModel

    theirs = Eagle3DraftModel.from_training_args(
        LlamaConfig.from_pretrained(tiny.path, num_hidden_layers=1),
        **MAPS,
        draft_vocab_size=100,
        verifier_name_or_path=tiny.path,
        target_layer_ids=[1, 3, 6],
        ttt_steps=1,
        norm_before_residual=residual,
        draft_attn_impl="sdpa",
    )
    randomised(theirs).save_pretrained(tmp_path)
    seen = []
    theirs.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(output[0]))
    theirs(
        hidden_states=AUX,
        input_ids=TOKENS[None, 1:11],
        document_ids=torch.zeros(1, 10, dtype=torch.long),
        loss_mask=torch.ones(1, 10),
        verifier_last_hidden_states=STATES[None, 1:, 3],
        ttt_steps=1,
        loss_config=resolve_loss_config("kl_div", "eager"),
    )
    torch.testing.assert_close(our_logits(tmp_path, tiny), seen[0], atol=1e-4, rtol=1e-4)
    assert Eagle3(path=str(tmp_path)).layers(tiny) == [1, 3, 6]


@pytest.fixture
def exported(run, debug_run):
    source = f"draft.path={debug_run.path('convert') / 'speculators'}"
    return run("pipeline=convert", source, "convert.formats=[sglang,specflow]").ok().path("convert")


def test_specforge_loads_our_export(exported, tiny):
    from specforge.algorithms.model_providers import resolve_eagle_capture_layers
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = LlamaConfig.from_pretrained(exported / "sglang")
    theirs = LlamaForCausalLMEagle3(config)
    report = theirs.load_state_dict(load_file(exported / "sglang/model.safetensors"), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["embed_tokens.weight"], [])
    expected = our_logits(exported / "speculators", tiny)
    torch.testing.assert_close(specforge_logits(theirs, tiny), expected, atol=1e-3, rtol=1e-4)
    assert theirs.t2d.nonzero()[:, 0].equal(theirs.d2t + torch.arange(128))

    # SpecForge numbers layers one lower: ours are [1, 5, 7], and its default is [2, 4, 5].
    unset = type("Run", (), {"model": type("Model", (), {"aux_hidden_state_layer_ids": None})})
    target = tiny.text_config()
    layers = [resolve_eagle_capture_layers(unset, own, target) for own in (config, {})]
    assert layers == [[0, 4, 6], [1, 3, 4]]


@pytest.mark.parametrize("name", ["speculators", "sglang", "specflow"])
def test_export_and_import_change_nothing(exported, run, debug_run, name):
    again = run("pipeline=evaluate", f"draft.path={exported / name}").ok()
    for file in ("model.safetensors", "config.json"):
        ours, theirs = (r.path("convert") / "speculators" / file for r in (again, debug_run))
        assert ours.read_bytes() == theirs.read_bytes()
    assert steps_of(again) == steps_of(debug_run)


def test_fine_tuning_keeps_the_vocabulary(specforge, run, tmp_path):
    specforge().save_pretrained(tmp_path / "theirs")
    done = run(f"draft.path={tmp_path / 'theirs'}", "until=convert").ok()
    assert load_file(done.path("convert") / "speculators/model.safetensors")["d2t"].equal(
        MAPS["d2t"]
    )
    assert done.curve("loss")[-1] < done.curve("loss")[0]


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({}, {"midlayer.mlp.up_proj.weight": None}, "layers.0.mlp.up_proj.weight is missing"),
        ({}, {"midlayer.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias is not expected"),
        ({}, {"fc.weight": torch.ones(64, 128)}, "fc.weight is [64, 128], not [64, 192]"),
        ({}, {"d2t": None}, "d2t is missing"),
        ({}, {"d2t": IDS}, "not absolute ids"),
        ({}, {"embed_tokens.weight": torch.ones(320, 64)}, "another target"),
        ({"vocab_size": 999}, {}, "another target: its vocab_size is 999"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, {}, "another target"),
        (
            {"draft_vocab_size": None, "architectures": ["LlamaForCausalLM"]},
            {},
            "EAGLE-1 or EAGLE-2",
        ),
        ({"speculators_model_type": "eagle"}, {}, "EAGLE-1 or EAGLE-2"),
        ({"norm_output": False}, {}, "norm_output=false"),
        ({"hidden_act": "gelu"}, {}, "activation gelu"),
        ({"hidden_size": None}, {}, "lacks 'hidden_size'"),
        ({"num_attention_heads": "two"}, {}, "num_attention_heads"),
    ],
    ids=range(14),
)
def test_a_faulty_checkpoint_is_refused_by_name(specforge, run, tmp_path, config, tensors, words):
    specforge().save_pretrained(tmp_path / "sound")
    folder = copy_with(tmp_path / "sound", tmp_path / "faulty", config, tensors)
    assert run(f"draft.path={folder}").refused(words).ran == []


def test_a_pickle_with_code_is_not_opened(specforge, tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    specforge().config.save_pretrained(tmp_path)
    torch.save({"fc.weight": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="plain tensors"):
        Eagle3(path=str(tmp_path)).read(tiny)
    assert not (tmp_path / "opened").exists()


def test_sglang_refuses_flags_that_it_lacks(run):
    refused = run("convert.formats=[sglang]", "draft.norm_before_residual=true")
    assert refused.refused("sglang", "norm_before_residual").ran == []
