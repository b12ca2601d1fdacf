"""Drafts between formats, checked against speculators' and SpecForge's own classes."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from specflow import UserError
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.eagle3.config import Eagle3
from specflow.target.head import load_embedding, load_head
from tests.drafts.support import pack
from tests.support import copy_with, sample_of, served_by_vllm, steps_of

GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 259, (12,), generator=GENERATOR)
STATES = torch.randn(11, 4, 64, generator=GENERATOR)
AUX = STATES[None, :10, :3].flatten(2)
IDS = torch.arange(3, 203, 2)
MAPS = {"d2t": IDS - torch.arange(100), "t2d": torch.isin(torch.arange(320), IDS)}


def our_logits(folder, tiny):
    algorithm = Eagle3(path=str(folder), norm_output=False)
    header, weights = algorithm.read(tiny)
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    draft.share_embedding(load_embedding(tiny))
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
    shape = Eagle3(path=str(tmp_path), norm_output=True).header(tiny).architecture
    assert shape["layer_ids"] == ([1, 3, 6] if "eagle_config" in config else [2, 4, 5])
    assert shape["norm_output"] == ("norm_output" in config)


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
    assert config.dtype == torch.float32  # the target's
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
        ({"hidden_size": 32, "target_hidden_size": 64}, {"embed_tokens.weight": None}, "its own"),
        ({"target_hidden_size": 96}, {}, "another target: its hidden_size is 96"),
        ({"architectures": ["DominoDraftModel"]}, {}, "is a Domino draft"),
        ({"hidden_act": "gelu"}, {}, "activation gelu"),
        ({"hidden_size": None}, {}, "lacks 'hidden_size'"),
        ({"num_attention_heads": "two"}, {}, "num_attention_heads"),
    ],
    ids=range(17),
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


def test_the_sglang_export_names_the_targets_dtype(run, debug_run, tiny, tmp_path):
    target = copy_with(tiny.path, tmp_path / "target", {"dtype": "bfloat16"})
    source = f"draft.path={debug_run.path('convert') / 'speculators'}"
    done = run("pipeline=convert", f"target.path={target}", source, "convert.formats=[sglang]").ok()
    config = json.loads((done.path("convert") / "sglang/config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


def test_both_generations_of_transformers_read_an_exports_rope(specforge, run, tmp_path):
    specforge(rope_parameters=LLAMA3).save_pretrained(tmp_path / "theirs")
    done = run("pipeline=convert", f"draft.path={tmp_path / 'theirs'}").ok()
    config = json.loads((done.path("convert") / "speculators/config.json").read_text())
    layer = config["transformer_layer_config"]
    assert layer["rope_scaling"] | {"rope_theta": layer["rope_theta"]} == LLAMA3  # version 4's keys
    assert LlamaConfig(**layer).rope_parameters == LLAMA3


def test_an_ambiguous_norm_output_stops_the_run_until_it_is_settled(specforge, run, tmp_path):
    specforge(norm_output=True).save_pretrained(tmp_path / "theirs")
    source = f"draft.path={tmp_path / 'theirs'}"
    assert run("pipeline=convert", source).refused("draft.norm_output=false").ran == []
    for expected in (True, False):
        done = run("pipeline=convert", source, f"draft.norm_output={expected}").ok()
        config = json.loads((done.path("convert") / "speculators/config.json").read_text())
        assert config["norm_output"] is expected


def test_an_eagle3_1_draft_is_exported_with_the_keys_that_sglang_reads(run, tiny):
    options = ["draft=eagle3_1", "train.max_steps=1", "convert.formats=[sglang]", "until=convert"]
    folder = run(*options).ok().path("convert") / "sglang"
    config = json.loads((folder / "config.json").read_text())
    assert config["fc_norm"] is config["norm_output"] is True
    assert Eagle3(path=str(folder)).header(tiny).architecture["norm_output"]  # ours is not in doubt


FOREIGN = {
    "last_layer": {"eagle_aux_hidden_state_layer_ids": [3, 6, 8]},
    "final_state": {"eagle_config": {"use_aux_hidden_state": False}},
    "narrow": {"hidden_size": 48, "target_hidden_size": 64, "head_dim": 32},
    "norm_output": {"norm_output": True},
}


@pytest.fixture
def foreign(tiny, tmp_path):
    """A random draft of a kind that specflow does not make, as SpecForge's class saves it."""
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    def save(kind):
        config = LlamaConfig.from_pretrained(tiny.path, num_hidden_layers=1)
        config.update({"draft_vocab_size": 320, "tie_word_embeddings": False, **FOREIGN[kind]})
        model = randomised(LlamaForCausalLMEagle3(config))
        if kind != "narrow":
            model.embed_tokens.weight.data = load_embedding(tiny)
        model.save_pretrained(tmp_path / kind)
        return model, tmp_path / kind

    return save


def test_a_narrower_draft_gives_specforges_logits(foreign, tiny):
    theirs, folder = foreign("narrow")
    expected = theirs.lm_head(theirs(AUX, theirs.embed_tokens(TOKENS[None, 1:11])))[0]
    torch.testing.assert_close(our_logits(folder, tiny), expected, atol=1e-4, rtol=1e-4)


def test_a_draft_of_the_final_state_reads_the_targets_output(foreign, tiny):
    algorithm = Eagle3(path=str(foreign("final_state")[1]))
    header, weights = algorithm.read(tiny)
    draft, head, last = algorithm.build(header.architecture), load_head(tiny), STATES[:, -1]
    draft.restore(weights)
    assert algorithm.layers(tiny) == [8]
    torch.testing.assert_close(draft.first_state(last, last) @ head.head.T, head.logits(last))


@pytest.mark.parametrize("kind", ["last_layer", "final_state", "narrow"])
def test_drafts_of_other_shapes_are_fine_tuned_and_measured_as_predicted(foreign, run, kind):
    done = run(f"draft.path={foreign(kind)[1]}", "train.lr=0.01", "eval.concurrency=12").ok()
    metrics = done.metrics("evaluate")
    assert 1.3 < metrics["acceptance_length"] == metrics["predicted_acceptance_length"]


@pytest.mark.parametrize("kind", sample_of(FOREIGN))
def test_vllm_reads_such_a_draft_and_our_export_of_it_as_we_do(foreign, run, tiny, tmp_path, kind):
    """The draft is trained first, so that its steps tell the readings apart."""
    folder = foreign(kind)[1]
    meaning = f"draft.norm_output={kind == 'norm_output'}"
    trained = run(f"draft.path={folder}", meaning, "train.lr=0.01", "until=convert").ok()
    exported = trained.path("convert") / "speculators"
    weights = load_file(exported / "model.safetensors")
    tensors = {name.replace("layers.0.", "midlayer."): weight for name, weight in weights.items()}
    tensors = {name: tensors.get(name) for name in load_file(folder / "model.safetensors")}
    as_theirs = copy_with(folder, tmp_path / "trained", tensors=tensors)
    ours = run(
        "pipeline=evaluate", f"draft.path={as_theirs}", meaning, "eval.max_new_tokens=24"
    ).ok()
    assert ours.metrics("evaluate")["acceptance_length"] > 1.1
    for served in (as_theirs, ours.path("convert") / "speculators"):
        replies = served_by_vllm(ours, tiny, served)
        assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(ours)


@pytest.fixture
def zlab_config(tiny):
    config = LlamaConfig.from_pretrained(tiny.path, num_hidden_layers=2).to_dict()
    return config | {"architectures": ["DFlashDraftModel"], "block_size": 8}


def dflash_header(config, tiny, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return DFlash(path=str(folder)).header(tiny)


def test_dflash_keys_may_stand_at_the_top_level(zlab_config, tiny, tmp_path):
    config = zlab_config | {"mask_token_id": 7, "dflash_config": {"target_layer_ids": [1, 7]}}
    shape = dflash_header(config, tiny, tmp_path).architecture
    assert (shape["mask_token_id"], shape["layer_ids"]) == (7, [2, 8])


@pytest.mark.parametrize(
    ("top", "nested", "name"),
    [
        ({"architectures": ["DominoDraftModel"]}, {}, "Domino"),
        ({}, {"projector_type": "domino"}, "Domino"),
        ({}, {"markov_rank": 256}, "dspark"),
        ({"architectures": ["DSpineDraftModel"]}, {"markov_rank": 256}, "DSpine"),
        ({}, {"markov_rank": 256, "projector_type": "newest"}, "newest"),
        ({}, {"projector_type": "newest"}, "newest"),
    ],
)
def test_relatives_of_dflash_do_not_pass_for_it(zlab_config, tiny, tmp_path, top, nested, name):
    nested = {"target_layer_ids": [1, 5], "mask_token_id": 7} | nested
    with pytest.raises(UserError, match=f"is a {name} draft"):
        dflash_header(zlab_config | top | {"dflash_config": nested}, tiny, tmp_path)
