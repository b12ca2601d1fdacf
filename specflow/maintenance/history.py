"""Keeps the drafts that `maintain` has published, and what it has to remember between runs.

    DIR                     a link to the newest draft that a server has confirmed
    DIR.history/NAME/       a draft, named by when its refresh began. It never changes
    DIR.history/NAME.seen   hashes of the prompts that the logs had then
    DIR.history/state.json  which of those count

Replacing state.json is the only step that decides anything, and `tidy` makes the rest follow it. So
a run may be killed at any point.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.formats.checkpoint import weights_id
from specflow.publishing.folder import check_unedited, exchange, make_like

_NAME = re.compile(r"\d{8}T\d{12}")
_STATE = "state.json"
_MAX_REPLACED = 100


class Refresh(BaseModel):
    """One that has begun, and has not been decided."""

    name: str
    baseline_id: str  # of the draft that was in service
    baseline_folder: str


class State(BaseModel):
    drafts: dict[str, str] = {}  # each one's `weights_id` by its name, the newest last
    replaced_ids: list[str] = []  # of the drafts that a newer one took over from
    seen: str | None = None  # the name of the last refresh that was decided
    refresh: Refresh | None = None


def new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}"


def history_of(link: Path) -> Path:
    return link.with_name(f"{link.name}.history")


class History:
    """The drafts of one `publish.path`."""

    def __init__(self, link: Path) -> None:
        self.link, self.folder = link, history_of(link)
        self.state = State()

    def check(self) -> None:
        """Refuse a `publish.path` that holds anything but a draft that specflow has published."""
        if self.link.is_symlink():
            if self.link.resolve().parent != self.folder.resolve():
                raise UserError(
                    f"publish.path={self.link} is a link of your own. Name a new folder."
                )
        elif self.link.exists():
            check_unedited(self.link)

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Yield whether this run has the history to itself. If so, `state` has been read."""
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            make_like(self.link, self.folder)
        try:
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            yield False
            return
        with lock:
            self._read_state()
            self.tidy()
            yield True

    def _read_state(self) -> None:
        file = self.folder / _STATE
        try:
            if file.exists() or self.link.is_symlink():
                self.state = State.model_validate_json(file.read_bytes())
        except (FileNotFoundError, ValidationError):
            raise UserError(
                f"{file} is missing or damaged. To start afresh, copy the draft out of "
                f"{self.folder}, delete that folder, and put the copy in the place of {self.link}."
            ) from None

    def seen_file(self, name: str | None) -> Path | None:
        return self.folder / f"{name}.seen" if name else None

    def newest(self) -> tuple[str, str] | None:
        """The name and the id of the draft that the link is to."""
        return next(reversed(self.state.drafts.items()), None)

    def begin(self, refresh: Refresh | None) -> None:
        """Note a refresh. With None, give the present one up, so that its traffic is still new."""
        self.state.refresh = refresh
        self._save()

    def decide(self, is_confirmed: bool, keep: int) -> None:
        """End the refresh. If its draft is confirmed, that becomes the newest."""
        state, refresh = self.state, self.state.refresh
        assert refresh
        if is_confirmed:
            self._take_in_users_draft()
            state.drafts[refresh.name] = weights_id(self.folder / refresh.name)
            state.drafts = dict(list(state.drafts.items())[-keep - 1 :])
            state.replaced_ids = [*state.replaced_ids, refresh.baseline_id][-_MAX_REPLACED:]
        state.seen, state.refresh = refresh.name, None
        self._save()

    def make_newest(self, name: str) -> None:
        self.state.drafts[name] = self.state.drafts.pop(name)
        self._save()

    def _take_in_users_draft(self) -> None:
        """Keep a copy of a draft that was published to the link's place by hand."""
        if self._holds_a_folder() and weights_id(self.link) not in self.state.drafts.values():
            self.check()
            name = new_name()
            shutil.copytree(self.link, self.folder / name)
            self.state.drafts[name] = weights_id(self.link)

    def _holds_a_folder(self) -> bool:
        return not self.link.is_symlink() and self.link.exists() and any(self.link.iterdir())

    def _save(self) -> None:
        write_json(self.folder / _STATE, self.state.model_dump())
        self.tidy()

    def tidy(self) -> None:
        """Point the link at the newest draft, and delete what the state does not name."""
        state = self.state
        is_users = self._holds_a_folder() and weights_id(self.link) not in state.drafts.values()
        if (newest := self.newest()) and not is_users:
            self._point_at(newest[0])
        named = {*state.drafts, f"{state.seen}.seen"}
        for entry in self.folder.iterdir():
            found = _NAME.search(entry.name)
            is_in_work = found and state.refresh and found[0] == state.refresh.name
            if found and entry.name not in named and not is_in_work:
                _delete(entry)

    def _point_at(self, name: str) -> None:
        if self.link.is_symlink() and self.link.resolve().name == name:
            return
        spare = self.folder / f".{new_name()}.link"  # `tidy` deletes whatever ends up here
        spare.symlink_to(Path(self.folder.name) / name)  # relative, to hold under any mount point
        if self.link.is_symlink() or not self.link.exists():
            spare.replace(self.link)
            return
        try:
            exchange(spare, self.link)
        except OSError:  # as on NFS, where this one change takes two steps
            self.link.rename(spare.with_suffix(".old"))
            spare.rename(self.link)


def _delete(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry)
    else:
        entry.unlink()
