"""Whatever happens to a stored file, the same command, at most twice, gives the same draft."""

import random
import shutil
import zlib
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from specflow.base import checksums
from specflow.flow.store import build_once
from tests.flow.test_runner import diamond
from tests.support import in_process, questions, sample_of, write_lines

KINDS = ["prepare", "replies", "generate", "train", "convert", "evaluate"]
# The kinds to remove so that a run reads a folder of this kind, and does not only check it.
READERS = {"prepare": KINDS[1:], "replies": KINDS[2:], "generate": KINDS[3:], "train": KINDS[4:]}


def delete(file, rng):
    file.unlink()


def cut(file, rng):
    content = file.read_bytes()
    file.write_bytes(content[: rng.randrange(max(len(content) - 1, 1))])


def flip(file, rng):
    """Flip one bit of the first 4 kB, which hold a header or the text that is parsed."""
    content = bytearray(file.read_bytes() or b"\0")
    content[rng.randrange(min(len(content), 4096))] ^= 1 << rng.randrange(8)
    file.write_bytes(content)


def change_digit(file, rng):
    """Flip a digit's lowest bit, anywhere. The size stays, and JSON mostly stays valid."""
    content = bytearray(file.read_bytes())
    if digits := [place for place, byte in enumerate(content) if byte in b"23456789"]:
        content[rng.choice(digits)] ^= 1
    file.write_bytes(content)


DAMAGES = [delete, cut, flip, change_digit]


class FinishedStore:
    """A store in which `train` was forced once, so that it has every kind of side file."""

    def __init__(self, folder):
        self.folder, self.store, self.backup = folder, folder / "store", folder / "backup"
        rows = write_lines(folder / "rows.jsonl", questions(12))
        self.command = ["+experiment=debug", f"data.path={rows}", "generate.max_new_tokens=6"]
        self.command += ["data.held_out=2", "data.validation=2", "train.epochs=2"]
        in_process(folder, *self.command, "force=[train]").ok()
        self.reference = self.run().ok()
        shutil.copytree(self.store, self.backup)
        self.draft = self.read_draft(self.reference)
        self.files = sorted(
            file.relative_to(self.store) for file in self.store.rglob("*") if file.is_file()
        )
        self.files_with_content = [name for name in self.files if (self.store / name).read_bytes()]

    def run(self):
        return in_process(self.folder, *self.command)

    def restore(self):
        shutil.rmtree(self.store)
        shutil.copytree(self.backup, self.store)

    def read_draft(self, run):
        files = sorted((run.path("convert") / "speculators").iterdir())
        key = run.path("convert").name.encode()  # which changes if the forced `train` is deleted
        texts = {
            file.name: file.read_bytes().replace(key, b"KEY")
            for file in files
            if file.suffix != ".safetensors"
        }
        return texts, load_file(run.path("convert") / "speculators" / "model.safetensors")

    def check_recovery(self, name, damage, is_read=False):
        self.restore()
        # The keys differ between machines, and so stay out of the seed.
        seed = f"{name.parts[0]} {name.parts[2:] or name.suffix} {damage.__name__}"
        damage(self.store / name, random.Random(zlib.crc32(seed.encode())))
        for kind in READERS.get(name.parts[0], []) if is_read else []:
            shutil.rmtree(self.store / kind)
        case = f"{damage.__name__} {name}"
        run = self.run()
        if run.code:
            assert "Run the same command again" in run.output, f"{case}: {run.output}"
            run = self.run()
        assert run.code == 0, f"{case}: {run.output}"
        texts, weights = self.read_draft(run)
        assert texts == self.draft[0], case
        # States that are extracted from stored replies differ in their last bits.
        tolerance = 2e-3 if is_read else 0
        torch.testing.assert_close(weights, self.draft[1], atol=tolerance, rtol=0, msg=case)
        measured, expected = (one.metrics("evaluate") for one in (run, self.reference))
        assert measured["acceptance_length"] == expected["acceptance_length"], case
        folders = [str(one.path("convert")) for one in (self.reference, run)]
        assert measured["serve_command"] == expected["serve_command"].replace(*folders), case
        return run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return FinishedStore(tmp_path_factory.mktemp("damage"))


@pytest.mark.pipeline
def test_a_sample_of_damaged_files(finished):
    cases = [(name, damage) for name in finished.files for damage in DAMAGES]
    for name, damage in random.Random(0).sample(cases, 5):
        finished.check_recovery(name, damage)


@pytest.mark.parametrize("damage", sample_of(DAMAGES, in_full=[cut]))
def test_every_damaged_file(finished, damage):
    for name in finished.files:
        if damage in (delete, flip) or name in finished.files_with_content:
            finished.check_recovery(name, damage)


@pytest.mark.parametrize("kind", sample_of(READERS, in_full=["train"]))
def test_every_damaged_file_that_a_stage_then_reads(finished, kind):
    names = [name for name in finished.files_with_content if name.parts[0] == kind]
    for name, damage in zip(names, cycle(reversed(DAMAGES))):
        finished.check_recovery(name, damage, is_read=True)


def named(finished, kind, ending):
    return next(n for n in finished.files if n.parts[0] == kind and str(n).endswith(ending))


@pytest.mark.pipeline
@pytest.mark.parametrize(
    ("kind", "ending", "damage"),
    [
        ("train", "/manifest.json", cut),
        ("train", "history.jsonl", flip),
        ("train", ".forced", cut),
        ("train", ".ckpt", delete),
    ],
)
def test_damage_beside_the_draft_costs_no_training(finished, kind, ending, damage):
    run = finished.check_recovery(named(finished, kind, ending), damage)
    assert set(run.statuses.values()) == {"cached"}
    assert len(run.results["warnings"]) == ending.endswith((".json", ".jsonl"))


@pytest.mark.pipeline
def test_a_changed_weight_is_noticed(finished):
    run = finished.check_recovery(named(finished, "convert", "model.safetensors"), change_digit)
    assert run.ran == ["convert"]


@pytest.mark.pipeline
def test_a_draft_without_its_checkpoints_is_still_converted(finished):
    finished.restore()
    shutil.rmtree(finished.reference.path("train") / "checkpoints")
    shutil.rmtree(finished.reference.path("convert"))
    assert finished.run().ok().ran == ["convert"]


@pytest.mark.full
def test_changed_replies_are_written_again(finished):
    name = named(finished, "replies", "chats/train-000000.jsonl")
    finished.check_recovery(name, change_digit, is_read=True)
    assert (finished.store / name).read_bytes() == (finished.backup / name).read_bytes()


def test_a_changed_checkpoint_gives_way_to_the_one_before(tmp_path):
    from specflow.training.checkpoints import latest_checkpoint, save_checkpoint

    for step in (1, 2):
        save_checkpoint(tmp_path, {"weight": torch.ones(4)}, {"step": step})
    earlier, latest = sorted(tmp_path.glob("*.ckpt"))
    latest.write_bytes(latest.read_bytes()[:-1] + b"\x7f")
    assert latest_checkpoint(tmp_path) == (earlier, [latest])


def test_a_changed_metric_is_not_reported(go):
    manifest = go(diamond()).path("bottom") / "manifest.json"
    original = manifest.read_text()
    manifest.write_text(original.replace('"total": 112', '"total": 113'))
    assert go(diamond()).ok().metrics("bottom")["total"] == 112
    assert manifest.read_text() == original


def test_an_artifact_of_a_newer_format_is_refused(go):
    for manifest in go(diamond()).path("bottom").glob("*manifest.json"):
        manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3'))
    go(diamond()).refused("newer specflow")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_export_is_built_again(tmp_path, damage):
    def build():
        with build_once(tmp_path, "exports", 1, lambda to: (to / "a").write_text("42")) as folder:
            return folder / "a"

    damage(build(), random.Random(0))
    assert build().read_text() == "42"


def test_only_a_quick_check_stops_at_the_headers_of_a_huge_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MAX_FOLDER_BYTES", 100_000)
    (tmp_path / "states").mkdir()
    for name in ("states/header", "states/tail", "draft"):
        (tmp_path / name).write_bytes(bytes(70_000))
    description = checksums.describe_files(tmp_path)
    (tmp_path / "states/header").write_bytes(b"x" + bytes(69_999))
    for name in ("states/tail", "draft"):
        (tmp_path / name).write_bytes(bytes(69_999) + b"x")
    assert checksums.changed_files(tmp_path, description, quick=True) == ["draft", "states/header"]
    assert checksums.changed_files(tmp_path, description) == sorted(description["files"])
