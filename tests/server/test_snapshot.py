"""What `maintain` takes from the logs, and how its refresh splits that."""

from specflow.chat.messages import Chat
from specflow.data.config import Data
from specflow.data.same_prompt import Prompts
from specflow.data.split import read_split, write_splits
from specflow.maintenance.traffic import EARLIER, NEW, OLDER_PROMPTS, take_snapshot
from tests.data.support import read
from tests.support import chat, write_lines


def numbers(chats):
    return [int(each.messages[0]["content"]) for each in chats]


def test_the_latest_new_prompts_are_taken_and_only_the_very_latest_held_out(tmp_path):
    rows = [chat(f"{number}") for number in range(150)]
    data = Data(path=str(write_lines(tmp_path / "log.jsonl", rows + rows[-5:])), max_samples=100)
    seen, learned = (Prompts.of(Chat(**row) for row in part) for part in (rows[:30], rows[:15]))
    folder = tmp_path / "snapshot"
    assert take_snapshot(data, None, seen, learned, folder).new_prompts == 120
    new, earlier = (
        read(folder / name, format="specflow.data.readers.rows.stored_chat")
        for name in (NEW, EARLIER)
    )
    assert (numbers(new), numbers(earlier)) == (list(range(50, 150)), list(range(30)))
    write_splits(new, tmp_path, 20, 10, seed=0, trained=Prompts.read(folder / OLDER_PROMPTS))
    held_out = numbers(read_split(tmp_path, "held_out"))
    assert len(held_out) == 20 and min(held_out) >= 100
