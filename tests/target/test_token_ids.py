"""A draft fits only a target that gives tokens the ids that it was trained on."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import specflow
from specflow.base.errors import UserError
from specflow.drafts.eagle3.config import Eagle3
from specflow.target.config import Target
from specflow.target.token_ids import Vocabulary
from tests.support import copy_with

EMBEDDING = "model.embed_tokens.weight"
TOKENS = ["<s>", "<turn>", "a", "<unused0>", "b", "<0x0A>", "<0x0B>", "<|reserved_1|>", "c"]


def vocabulary(tokens, added=(0, 1, 7)):
    return Vocabulary({token: id_ for id_, token in enumerate(tokens)}, set(added))


def replaced(**changes):
    return [changes.get(f"_{id_}", token) for id_, token in enumerate(TOKENS)]


@pytest.mark.parametrize(
    ("other", "fits"),
    [
        (vocabulary([*TOKENS, "<tool>"], added=(0, 1, 7, 9)), True),
        (vocabulary([*TOKENS, "new"]), True),
        (vocabulary(replaced(_1="<user>", _3="<think>", _7="<tool>")), True),
        (vocabulary(replaced(_3="<|reserved_1|>", _7="<|reserved_2|>")), True),
        (vocabulary(TOKENS, added=(0, 2, 3)), True),
        (vocabulary(replaced(_2="b", _4="a")), False),
        (vocabulary(replaced(_5="<0x0B>", _6="<0x0A>")), False),
        (vocabulary(replaced(_0="<turn>", _1="<s>")), False),
        (vocabulary(replaced(_8="d")), False),
        (vocabulary(TOKENS[:-1]), False),
    ],
)
def test_tokens_may_be_added_or_renamed_but_not_moved(other, fits):
    recorded = json.dumps(vocabulary(TOKENS).fingerprint())
    assert "turn" not in recorded
    assert other.keeps(json.loads(recorded)) == fits


def edit_json(path, edit):
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def retokenised(tiny, folder, with_rows):
    """The tiny target, in which three tokens have changed places."""
    moves = {40: 50, 50: 60, 60: 40}
    order = [moves.get(id_, id_) for id_ in range(320)]
    weights = load_file(f"{tiny.path}/model.safetensors")
    rows = {name: weights[name][order] for name in (EMBEDDING, "lm_head.weight")}
    copy_with(tiny.path, folder, tensors=rows if with_rows else None)

    def move(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids.update({token: order.index(id_) for token, id_ in ids.items()})

    edit_json(folder / "tokenizer.json", move)
    return folder


def without_record(debug_run, folder, **about):
    """The debug experiment's draft, as an earlier release or another tool would have saved it."""
    shutil.copytree(debug_run.path("convert") / "speculators", folder)
    edit_json(folder / "specflow.json", lambda file: file["about"].pop("token_ids"))
    edit_json(folder / "specflow.json", lambda file: file["about"].update(about))
    return folder


@pytest.mark.parametrize("with_rows", [False, True])
def test_other_token_ids_are_refused(debug_run, run, tiny, tmp_path, with_rows):
    target = retokenised(tiny, tmp_path / "target", with_rows)
    converted = debug_run.path("convert") / "speculators"
    refused = run("pipeline=convert", f"draft.path={converted}", f"target.path={target}")
    refused.refused("other token ids", "that it has recorded")
    with pytest.raises(UserError, match="that it has recorded"):
        specflow.load(target, debug_run.path("train") / "draft")
    with pytest.raises(UserError, match=f"those of {tiny.path}"):
        specflow.load(target, without_record(debug_run, tmp_path / "old"))


def test_moved_rows_give_away_a_draft_whose_target_is_gone(debug_run, tiny, tmp_path):
    draft = Eagle3(path=str(without_record(debug_run, tmp_path / "old", target="gone")))
    draft.check(tiny)
    target = retokenised(tiny, tmp_path / "target", with_rows=True)
    with pytest.raises(UserError, match=r"embedding of its token \d0 is now that of \d0"):
        draft.check(Target(path=str(target)))


def test_a_fine_tune_that_adds_a_token_is_accepted(debug_run, run, tiny, tmp_path):
    embedding = load_file(f"{tiny.path}/model.safetensors")[EMBEDDING]
    embedding += 0.6 * torch.randn(embedding.shape, generator=torch.Generator().manual_seed(0))
    embedding[259] = embedding[40]
    target = copy_with(tiny.path, tmp_path / "target", tensors={EMBEDDING: embedding})

    def add(tokenizer):
        added = tokenizer["added_tokens"]
        added.append(added[0] | {"id": 259, "content": "<tool>"})

    edit_json(target / "tokenizer.json", add)
    Eagle3(path=str(debug_run.path("train") / "draft")).check(Target(path=str(target)))
    old = without_record(debug_run, tmp_path / "old")
    done = run("pipeline=convert", f"draft.path={old}", f"target.path={target}").ok()
    about = json.loads((done.path("convert") / "speculators" / "specflow.json").read_text())
    assert 259 in about["about"]["token_ids"]["special"].values()


def test_an_untrained_embedding_can_be_deleted(debug_run, tiny, tmp_path):
    source = debug_run.path("convert") / "speculators"
    untrained = torch.randn(320, 64, generator=torch.Generator().manual_seed(0))
    stray = copy_with(source, tmp_path / "stray", tensors={"embed_tokens.weight": untrained})
    with pytest.raises(UserError, match=r"check target\.path.*untrained.*delete that tensor"):
        Eagle3(path=str(stray)).check(tiny)
    mended = copy_with(source, tmp_path / "mended", tensors={"embed_tokens.weight": None})
    Eagle3(path=str(mended)).check(tiny)
