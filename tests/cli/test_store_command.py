import os
import subprocess
import sys

import pytest

from specflow.flow.store import in_use


@pytest.fixture
def command(store):
    def call(*arguments):
        program = [sys.executable, "-m", "specflow", "store", *arguments, f"store={store}"]
        done = subprocess.run(program, capture_output=True, text=True)
        return done.stdout + done.stderr

    return call


def kinds(store):
    return sorted(path.parent.parent.name for path in store.glob("*/*/manifest.json"))


def test_listing_gives_sizes_and_pruning_asks_first(command, store):
    (line,) = [line for line in command("list").splitlines() if line.startswith("generate")]
    assert "finished" in line and "11." in line and "MB" in line
    assert "Say what to prune" in command("prune", "--yes")
    assert "Did you mean 'generate'" in command("prune", "--kind=generat", "--yes")
    assert "Add --yes" in command("prune", "--kind=generate")
    assert kinds(store) == ["generate", "prepare", "replies"]


@pytest.mark.full
def test_pruned_states_are_not_missed_until_they_are_needed(command, run, store):
    run().ok()
    assert "Removed 1" in command("prune", "--kind=generate", "--yes")
    assert run("eval.num_draft_tokens=2").ok().ran == ["evaluate"]
    assert run("train.lr=0.02", "until=train").ok().ran == ["generate", "train"]


def test_pruning_spares_what_is_recent_in_use_or_not_ours(command, run, store):
    run("train.lr=1e30").refused("diverged")
    foreign = store / "notes" / ("0" * 20)
    foreign.mkdir(parents=True)
    assert "Removed 1" in command("prune", "--unfinished", "--yes")
    for path in [*store.glob("generate/*"), *store.glob("prepare/*")]:
        os.utime(path, (0, 0))
    (prepared,) = store.glob("prepare/*/")
    with in_use(prepared):
        os.utime(prepared.with_suffix(".used"), (0, 0))
        assert "Kept 1" in command("prune", "--unused-days=30", "--yes")
    assert kinds(store) == ["prepare", "replies"]
    assert foreign.exists()
