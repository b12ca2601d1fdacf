"""`data.own_documents`: the target writes documents, and prompts ask for work on them."""

from specflow.base.decode_requests import Reply
from specflow.chat.template import ChatTemplate
from specflow.data.own_prompts import document_prompts
from specflow.data.split import SPLITS, read_split


def test_that_share_of_the_prompts_holds_a_document(run):
    options = ["until=prepare", "data.own_prompts=40", "data.own_documents=0.25"]
    folder = run(*options).ok().path("prepare")
    rows = [row for split in folder.glob("*.jsonl") for row in split.read_text().splitlines()]
    assert len(rows) == 40
    assert sum("\\n\\n" in row and len(row) > 150 for row in rows) == 10


def test_own_prompts_start_with_each_opening_in_turn(run):
    options = ["until=prepare", "data.own_prompts=40", "data.own_openings=['Why?','Write a']"]
    folder = run(*options).ok().path("prepare")
    texts = [chat.messages[0]["content"] for split in SPLITS for chat in read_split(folder, split)]
    counts = [sum(text.startswith(opening) for text in texts) for opening in ("Why?", "Write a")]
    assert sum(counts) == len(set(texts)) == 40 and min(counts) >= 15


def test_a_short_document_is_written_again_and_braces_stay_text(tiny):
    template, text = ChatTemplate(tiny), "A long {document} about {name}. " * 4
    texts = iter(["Too short.", *[text] * 8])

    def write(requests):
        return [Reply(template.encode(next(texts))) for _ in requests]

    prompts = [chat.messages[0]["content"] for chat in document_prompts(template, write, 8, seed=0)]
    assert len(prompts) == 8 and all(text.strip() in prompt for prompt in prompts)
    assert sum(prompt.count("```") for prompt in prompts) == 2
