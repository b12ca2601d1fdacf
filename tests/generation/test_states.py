import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Request, TargetInput
from specflow.chat.messages import Chat
from specflow.chat.replies import Replier
from specflow.chat.template import ChatTemplate
from specflow.generation import backends
from specflow.generation.config import Generation
from specflow.runtime import runner
from specflow.states import files
from specflow.states.corpus import Corpus
from specflow.states.sources import StoredStates
from specflow.target.head import load_head
from tests.support import (
    assert_same_training,
    chat,
    cli,
    in_process,
    questions,
    read_lines,
    write_lines,
)

LAYERS = [1, 5, 7]
SHORT = ["until=train", "train.epochs=2", "trainer.log_every=1", "logger=csv"]


def assert_states_are_the_targets(run, tiny, tolerance=1e-4):
    model, head = AutoModelForCausalLM.from_pretrained(tiny.path), load_head(tiny)
    corpus = Corpus(run.path("generate"), "train")
    stored = StoredStates(corpus)
    for index in range(len(corpus)):
        states = files.decode_states(stored.sample(index))
        with torch.no_grad():
            expected = model(corpus.sample(index)[0][None, :-1], output_hidden_states=True)
        inputs = torch.stack([expected.hidden_states[layer][0] for layer in LAYERS], dim=1)
        for got, wanted in [
            (states[:, :-1], inputs),
            (head.logits(states[:, -1]), expected.logits[0]),
        ]:
            assert (got - wanted).norm() / wanted.norm() < tolerance


def test_states_that_come_with_replies_are_the_targets(debug_run, tiny):
    assert_states_are_the_targets(debug_run, tiny)


@pytest.mark.parametrize(
    ("storage", "tolerance", "size"),
    [("auto", 1e-4, 4), ("bfloat16", 5e-3, 2), ("fp8", 5e-2, 1.07)],
)
@pytest.mark.full
def test_states_for_the_datas_replies_are_too(
    tmp_path, tiny, monkeypatch, storage, tolerance, size
):
    monkeypatch.setattr(files, "FILE_TOKENS", 150)
    data = write_lines(tmp_path / "chats.jsonl", questions(30))
    overrides = ["generate.replies=data", f"generate.storage={storage}", "generate.shard_rows=8"]
    run = in_process(tmp_path, "+experiment=debug", f"data.path={data}", *overrides).ok()
    assert_states_are_the_targets(run, tiny, tolerance)
    metrics = run.metrics("generate")
    assert metrics["bytes"] / metrics["tokens"] / (4 * 64) == pytest.approx(size, rel=0.05)


@pytest.mark.full
def test_vllm_writes_the_same_replies_and_states(debug_run, run, tiny):
    data = debug_run.path("prepare") / "train.jsonl"
    common = [f"data.path={data}", "data.max_samples=14", "until=generate"]
    ours, theirs = run(*common).ok(), run(*common, "generate.backend=vllm").ok()
    assert_states_are_the_targets(theirs, tiny)
    for name in ("tokens/train-000000.safetensors", "states/train-000000-0000.safetensors"):
        got, expected = (load_file(own.path("generate") / name) for own in (theirs, ours))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_vllm_starts_a_chats_next_turn_as_its_last_ends(tiny):
    template, answered = ChatTemplate(tiny), []
    chats = [Chat(**chat(f"{number}?", "old", "And?", "old")) for number in range(6)]
    chats.append(Chat(**chat("Only one turn?")))
    pattern = Request([], 6, template.stop_ids)
    with backends.Backends(tiny, Generation(backend="vllm", batch_size=2), 200) as made:
        writer = made.writer()

        def converse(requests, next_turn):
            def record(index, reply):
                answered.append(index)
                return next_turn(index, reply)

            writer.converse(requests, record, lambda: None)

        replier = Replier(template, lambda batch: writer.write(batch, lambda: None), pattern)
        in_rounds = replier.rewrite(chats, 200, None)
        replier.converse = converse
        assert replier.rewrite(chats, 200, None) == in_rounds
    assert sorted(answered) == [*sorted(2 * list(range(6))), 6]
    is_under_way = [sum(answered[:at].count(index) == 1 for index in range(6)) for at in range(14)]
    assert max(is_under_way) == 2


@pytest.mark.parametrize("backend", ["transformers", pytest.param("vllm", marks=pytest.mark.full)])
def test_states_are_equal_alone_batched_repeated_and_with_a_shared_prefix(
    tiny, monkeypatch, backend
):
    monkeypatch.setattr(runner, "PASS_TOKENS", 64)
    tokens = torch.randint(3, 259, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    small_passes = tiny.model_copy(update={"vllm_args": {"max_num_batched_tokens": 160}})
    with backends.Backends(small_passes, Generation(backend=backend), 500) as made:
        extractor = made.extractor(LAYERS)
        (alone,) = (stored["states"] for stored in extractor.states([TargetInput(tokens)]))
        sequences = [tokens[:300], tokens, [9, 8], tokens, [*tokens[:260], 7, 7]]
        batch = [stored["states"] for stored in extractor.states([*map(TargetInput, sequences)])]
    for states, length in zip(batch, [300, 400, 0, 400, 260], strict=True):
        torch.testing.assert_close(states[:length], alone[:length], atol=1e-4, rtol=1e-4)
    with backends.Backends(tiny, Generation(batch_size=2), 500) as made:
        requests = [Request(tokens[:length], 1) for length in (400, 90, 333)]
        for reply in made.writer(LAYERS).write(requests, lambda: None):
            torch.testing.assert_close(
                reply.states, alone[: len(reply.states)], atol=1e-4, rtol=1e-4
            )


def test_a_length_mismatch_is_refused(run, monkeypatch):
    real = runner.TargetRunner.states
    monkeypatch.setattr(runner.TargetRunner, "states", lambda *arguments: real(*arguments)[1:])
    run("draft.layer_ids=[1,2,3]").refused("differ in length")


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ("draft: {_target_: specflow.drafts.eagle3.config.Eagle3, layer_ids: [1, 2, 3]}", "layers"),
        ("target: {path: OTHER}", "target"),
    ],
)
def test_states_of_another_target_or_other_layers_are_refused(run, tiny, tmp_path, settings, word):
    other = shutil.copytree(tiny.path, tmp_path / "other")
    (other / "generation_config.json").write_text("{}")
    text = f"extends: train\nstages: {{train: {{settings: {{{settings}}}}}}}"
    (tmp_path / "mixed.yaml").write_text(text.replace("OTHER", str(other)))
    run(f"pipeline={tmp_path / 'mixed.yaml'}").refused(f"hidden states are for {word}")


def test_stored_online_and_hybrid_training_give_the_same_losses(run, store, tmp_path):
    long_folder = tmp_path / ("long" * 30)  # too long for the path of a state server's socket
    long_folder.mkdir()

    def elsewhere(*overrides):
        options = ["+experiment=debug", f"store={store}", *SHORT, *overrides]
        return cli(tmp_path, *options, env={"TMPDIR": str(long_folder)}).ok()

    stored = run(*SHORT).ok()
    assert_same_training(run(*SHORT, "generate.mode=online").ok(), stored)
    online = elsewhere("generate.mode=online", "generate.online_devices=2", "force=[train]")
    assert_same_training(online, stored)
    assert not list(online.path("generate").glob("states/*"))
    assert not (store / "cache").exists()

    hybrid = elsewhere("generate.mode=hybrid", "generate.cache_gb=0.004")
    assert hybrid.weights() == online.weights()
    cached = sorted((store / "cache").rglob("*.safetensors"))
    assert 3.7e6 < sum(file.stat().st_size for file in cached) <= 4e6

    cached[0].unlink()
    cached[1].write_bytes(cached[1].read_bytes()[:999])
    written = cached[2].stat().st_mtime_ns
    again = elsewhere("generate.mode=hybrid", "generate.cache_gb=0.004", "force=[train]")
    assert (again.ran, again.weights()) == (["train"], online.weights())
    assert cached[0].exists() and cached[1].stat().st_size > 999
    assert cached[2].stat().st_mtime_ns == written


@pytest.mark.full
def test_several_processes_generate_what_one_does(store, run, tmp_path):
    common = ["generate.shard_rows=10", "generate.temperature=0.9", "until=generate"]
    other = shutil.copytree(store, tmp_path / "other")
    two = cli(tmp_path, "+experiment=debug", f"store={other}", "generate.devices=2", *common).ok()
    one = run(*common).ok()
    assert two.metrics("generate") == one.metrics("generate")
    stored = list(one.path("generate").glob("*/*.safetensors"))
    assert stored
    for file in stored:
        same = two.path("generate") / file.relative_to(one.path("generate"))
        torch.testing.assert_close(load_file(same), load_file(file), atol=1e-4, rtol=1e-4)


def test_only_training_replies_are_sampled_and_all_can_be_read_back(debug_run, run):
    sampled = run("generate.temperature=1.5", "until=generate").ok().path("generate") / "chats"
    greedy = debug_run.path("generate") / "chats"
    for name, same in [("train", False), ("validation", True), ("held_out", True)]:
        file = f"{name}-000000.jsonl"
        assert (read_lines(sampled / file) == read_lines(greedy / file)) == same
    reread = run(f"data.path={sampled}", "generate.replies=data", "until=generate").ok()
    assert reread.metrics("prepare")["rows_with_replies"] == 120


def test_a_state_server_that_does_not_answer_is_given_up(run):
    servers = ["generate.online_devices=1", "generate.timeout=0.5"]
    with mock.patch("specflow.states.servers.worker_command", return_value=["sleep", "600"]):
        run(*SHORT, "generate.mode=online", *servers).refused("no answer", "generate.timeout")
