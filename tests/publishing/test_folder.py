"""A published folder is whole at every instant, and loses nothing of the user's."""

import errno
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from specflow.base.errors import UserError
from specflow.publishing import folder as folders
from tests.publishing.killed import draft_in, publish
from tests.support import ROOT


@pytest.fixture
def live(tmp_path):
    for weights in ("older", "old"):
        publish(tmp_path / "live", weights)
    return tmp_path / "live"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("earlier", "new", "how"),
    [
        ("older old", "new", "SIGKILL"),
        pytest.param("older old", "old", "SIGKILL", marks=pytest.mark.full),
        pytest.param("old", "new", "SIGKILL", marks=pytest.mark.full),
        pytest.param("", "new", "SIGKILL", marks=pytest.mark.full),
        pytest.param("older old", "new", "SIGTERM", marks=pytest.mark.full),
    ],
)
def test_a_kill_at_any_step_loses_no_draft(tmp_path, earlier, new, how):
    command = [sys.executable, "-m", "tests.publishing.killed", tmp_path, earlier, new, how]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 10


@pytest.mark.parametrize("name", ["live", "live.previous"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: (folder / "README.md").write_text("My own."),
        lambda folder: (folder / "model.safetensors").write_text("new"),
        lambda folder: (folder / "published.json").write_text("{}"),
        lambda folder: (folder / ".notes").write_text("mine"),
        lambda folder: (folder / "results").mkdir(),
        lambda folder: (folder / "data").symlink_to(ROOT / "docs"),
        lambda folder: (folder / "README.md").unlink(),
    ],
)
def test_an_edited_folder_is_left_as_it_is(live, name, edit):
    edit(live.with_name(name))
    before = contents(live.parent)
    with pytest.raises(UserError, match=f"{name} .*Move it away"):
        publish(live, "new")
    assert contents(live.parent) == before


def test_an_edit_at_the_last_moment_is_not_deleted(live, monkeypatch):
    def edit_and_exchange(first, second, exchange=folders.exchange):
        if second == live:
            (live / "README.md").write_text("My own.")
        exchange(first, second)

    monkeypatch.setattr(folders, "exchange", edit_and_exchange)
    for _ in range(2):
        with pytest.raises(UserError, match=r"README\.md has changed"):
            publish(live, "old")
        assert b"My own." in contents(live.parent).values()


def test_permissions_are_kept_and_times_are_not(live):
    group = 12345 if os.geteuid() == 0 else os.getegid()
    os.chown(live, -1, group)
    live.chmod(0o2750)
    (live / "model.safetensors").chmod(0o600)
    os.utime(live / "model.safetensors", (0, 0))
    publish(live, "new")
    assert (live.stat().st_mode & 0o7777, live.stat().st_gid) == (0o2750, group)
    weights = (live / "model.safetensors").stat()
    assert (weights.st_mode & 0o777, weights.st_mtime > 0) == (0o600, True)

    (live.parent / "empty").mkdir(mode=0o700)
    publish(live.parent / "empty", "new")
    assert (live.parent / "empty").stat().st_mode & 0o777 == 0o700


def test_an_access_list_is_kept(live):
    entries = [(1, 7, -1), (2, 5, 12345), (4, 0, -1), (16, 5, -1), (32, 0, -1)]  # one more reader
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(live, "system.posix_acl_access", access)
    except (OSError, AttributeError):
        pytest.skip("this file system has no POSIX access lists")
    publish(live, "new")
    assert os.getxattr(live, "system.posix_acl_access") == access


def test_without_an_exchange_only_a_new_folder_is_taken(live, monkeypatch):
    def as_on_nfs(first, second):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(folders, "exchange", as_on_nfs)
    before = contents(live.parent)
    with pytest.raises(UserError, match="a new folder for each draft"):
        folders.check_destination(live, Path("/store"))
    assert contents(live.parent) == before
    publish(live.with_name("next"), "new")
    assert draft_in(live.with_name("next")) == "new"


def test_publishers_take_turns(live):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda weights: publish(live, weights), "abcd"))
    drafts = {draft_in(folder) for folder in live.parent.iterdir()}
    assert len(drafts) == 2 and drafts < set("abcd")
