"""Picks the requests that `eval.turns` asks for, and says what that leaves out."""

from dataclasses import dataclass, field

from specflow.base.files import digest
from specflow.chat.messages import (
    Answerer,
    BadRow,
    Chat,
    Turns,
    fill_replies,
    measured_points,
    reply_points,
    request_at,
    shared_turns,
)


@dataclass
class Selection:
    """The requests to measure, each as a chat that ends where the reply would start."""

    requests: list[Chat] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # the chat that each request is a turn of
    ignored_turns: int = 0  # later ones, which only the default of `eval.turns` leaves out
    branched_chats: int = 0  # whose first turns are passed over
    skipped: list[BadRow] = field(default_factory=list)

    def skip(self, request: Chat, reason: str) -> None:
        self.skipped.append(BadRow(request.origin, reason))

    def warnings(self) -> list[str]:
        messages = []
        if self.ignored_turns:
            messages.append(
                f"Only the first turn of each chat is measured, and {self.ignored_turns} later "
                "turns are ignored. eval.turns=last or eval.turns=all measures them."
            )
        if self.branched_chats:
            messages.append(
                f"{self.branched_chats} held-out chats open as other chats do, which may have been "
                "trained on. They are measured from the first turn that is their own."
            )
        if self.skipped:
            messages.append(
                f"{len(self.skipped)} requests cannot be measured, such as {self.skipped[0]}."
            )
        return messages


def select_requests(
    chats: list[Chat], turns: Turns | None, limit: int | None, answer: Answerer
) -> Selection:
    """Select up to `limit` requests. `answer` writes the earlier replies that the chats lack."""
    selection = Selection()
    places: list[tuple[int, int]] = []  # of each request: the chat's index, and the reply's in it
    ends: list[int] = []  # the last measured point of each chat
    logged: set[str] = set()
    for index, chat in enumerate(chats):
        points = measured_points(chat, turns)
        if turns == "all" and chat.is_logged:  # a log has a conversation's earlier turns many times
            keys = {digest([chat.messages[:point], chat.tools]): point for point in points}
            points = [point for key, point in keys.items() if key not in logged]
            logged.update(keys)
        points = points[: limit and limit - len(places)]
        places += [(index, point) for point in points]
        ends.append(max(points, default=0))
        if points and not turns:
            later = [point for point in reply_points(chat.messages) if point > points[-1]]
            selection.ignored_turns += len(later)
        wants_first = turns in ("first", "all") or not (turns or chat.is_logged)
        if points and wants_first and shared_turns(chat):
            selection.branched_chats += 1
    chats = fill_replies(chats, ends, answer)
    selection.requests = [request_at(chats[index], point) for index, point in places]
    selection.rows = [index for index, _ in places]
    return selection
