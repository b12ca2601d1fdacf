"""Block drafts with the options that vLLM has: they accept the same before and after an import.

A trained draft is restated in z-lab's layout with an option, and with weights that make up for it.
"""

import json

import pytest
import torch
from safetensors.torch import load_file

from specflow import UserError
from specflow.drafts.builtin import METHODS
from specflow.evaluation.measurement import acceptance_metrics
from specflow.formats import FORMATS
from specflow.formats.checkpoint import save_weights
from specflow.target.head import load_embedding
from tests.drafts.support import pack
from tests.support import in_process, served_by_vllm, steps_of

COMMON = ["mask_embedding.pt", "is_neox_style", "attention_value_scale"]
EXACT = [*COMMON, "input_embedding_scale", "output_multiplier"]
# No weights make up for these two, so they change the guesses.
CAP, MIXED = "final_logit_softcapping", "layer_types"


@pytest.fixture(scope="module")
def trained(debug_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")

    def train(algorithm):
        options = ["draft.vocab_size=null", "draft.block_size=4", "draft.anchor_share=1"]
        options += [f"store={debug_run.store}", "train.max_steps=30", "until=convert"]
        return in_process(folder, "+experiment=debug", f"draft={algorithm}", *options).ok()

    return train


def restated(run, options, folder):
    source = run.path("convert") / "speculators"
    ours = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")
    embedding = weights.pop("embed_tokens.weight")
    nested = {key: ours[key] for key in ours if key.startswith(("conv_", "selector_", "mask_"))}
    nested["target_layer_ids"] = [layer - 1 for layer in ours["aux_hidden_state_layer_ids"]]
    config = ours["transformer_layer_config"] | {"dflash_config": nested}
    config |= {key: ours[key] for key in ("architectures", "block_size")}

    def change(modules, function):
        for name in weights:
            if name.removesuffix(".weight").rpartition(".")[2] in modules.split():
                weights[name] = function(weights[name])

    def interleave(weight):
        return weight.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)

    folder.mkdir()
    if "mask_embedding.pt" in options:
        vector = embedding[nested["mask_token_id"]].clone()
        nested["mask_token_id"] -= 1
        saved = {"embedding": vector, "mask_token_id": nested["mask_token_id"]}
        torch.save(saved, folder / "mask_embedding.pt")
    if "is_neox_style" in options:
        config["is_neox_style"] = False
        change("q_proj k_proj q_norm k_norm", interleave)
    if "attention_value_scale" in options:
        nested["attention_value_scale"] = 0.25
        change("v_proj", lambda weight: weight * 4)
    if "input_embedding_scale" in options:
        nested["input_embedding_scale"] = 8.0
        config["rms_norm_eps"] *= 64
        change("q_proj k_proj o_proj down_proj fc", lambda weight: weight * 8)
    if "output_multiplier" in options:
        nested["output_multiplier"] = 0.125
        change("lm_head", lambda weight: weight * 8)
    if CAP in options:
        nested[CAP] = 0.5
    if MIXED in options:
        config |= {MIXED: ["sliding_attention", "full_attention"], "sliding_window": 8}
        config["use_sliding_window"] = True
    save_weights(folder, weights)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scores(folder, tiny):
    algorithm = METHODS["dflash2"](path=str(folder))
    header, weights = algorithm.read(tiny)
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    draft.share_embedding(load_embedding(tiny))
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 259, (12,), generator=generator)
    states = torch.randn(11, 4, 64, generator=generator)
    guesses = draft(pack([(0, tokens, torch.ones(12, dtype=torch.bool), states)], (4, 64)), 3)
    logits = draft.lm_head(guesses.features)
    return draft.adjust_logits(logits, guesses.features, tokens[guesses.token - 1])


def test_the_options_change_no_score_on_import_or_on_export(trained, run, tiny, tmp_path):
    original = trained("dflash2")
    folder = restated(original, EXACT, tmp_path / "theirs")
    expected = scores(original.path("convert") / "speculators", tiny)
    options = ["draft=dflash2", f"draft.path={folder}", "convert.formats=[speculators,specflow]"]
    converted = run("pipeline=convert", *options).ok().path("convert")
    for each in (folder, converted / "speculators", converted / "specflow"):
        torch.testing.assert_close(scores(each, tiny), expected, atol=1e-4, rtol=1e-4)


def test_fine_tuning_keeps_the_mask_and_the_cap(trained, run, tmp_path):
    folder = restated(trained("dflash2"), ["mask_embedding.pt", CAP], tmp_path / "theirs")
    options = ["train.max_steps=2", "eval.repeats=1", "eval.concurrency=12"]
    done = run("draft=dflash2", f"draft.path={folder}", *options).ok()
    exported, metrics = done.path("convert") / "speculators", done.metrics("evaluate")
    assert json.loads((exported / "config.json").read_text())["dflash_config"][CAP] == 0.5
    before, after = (torch.load(each / "mask_embedding.pt") for each in (folder, exported))
    assert after.equal(before["embedding"])
    assert metrics["acceptance_length"] == metrics["predicted_acceptance_length"]


def test_a_format_without_them_refuses_the_mask_and_the_cap(trained, tiny, tmp_path):
    folder = restated(trained("dflash2"), ["mask_embedding.pt", CAP], tmp_path / "theirs")
    header = METHODS["dflash2"](path=str(folder)).header(tiny)
    assert {"mask_embedding.pt", CAP} <= set(FORMATS["gguf"].obstacles(header, tiny))


@pytest.mark.parametrize(
    "saved", [{"embedding": torch.ones(64), "mask_token_id": 5}, torch.ones(3), "text"]
)
def test_a_faulty_mask_file_is_refused(trained, tiny, tmp_path, saved):
    folder = restated(trained("dflash2"), [], tmp_path / "theirs")
    torch.save(saved, folder / "mask_embedding.pt")
    with pytest.raises(UserError, match="mask_embedding"):
        METHODS["dflash2"](path=str(folder)).read(tiny)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        pytest.param("dflash2", [*EXACT, CAP], id="dflash2-all"),
        *(
            pytest.param(algorithm, [option], id=f"{algorithm}-{option}", marks=pytest.mark.full)
            for algorithm, options in [("dflash", [*COMMON, MIXED]), ("dflash2", [*EXACT[3:], CAP])]
            for option in options
        ),
    ],
)
def test_vllm_takes_the_same_steps_before_and_after(
    trained, run, tiny, tmp_path, algorithm, options
):
    original = trained(algorithm)
    folder = restated(original, options, tmp_path / "theirs")
    settings = [f"draft={algorithm}", "eval.max_new_tokens=24", "eval.repeats=1"]
    ours = run("pipeline=evaluate", f"draft.path={folder}", *settings).ok()
    lengths = [ours.metrics("evaluate")["acceptance_length"]]
    # The case with all the options covers their export, but for that of mixed layers.
    exported = [ours.path("convert") / "speculators"] * (len(options) > 1 or MIXED in options)
    for served in (folder, *exported):
        replies = served_by_vllm(original, tiny, served, METHODS[algorithm]())
        assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(ours)
        lengths.append(acceptance_metrics(replies, 3)["acceptance_length"])
    print("Built-in decoder, vLLM before, vLLM after:", lengths)
    assert lengths[0] > 1.2
    if CAP in options or MIXED in options:  # otherwise, dropping them would pass too
        plain = f"draft.path={original.path('convert') / 'speculators'}"
        assert steps_of(run("pipeline=evaluate", plain, *settings).ok()) != steps_of(ours)
