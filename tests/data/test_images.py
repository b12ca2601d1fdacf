"""Rows with images: their forms, the files that may be read, and their part in cache keys."""

import base64
import io
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import TypeAdapter

from specflow.api import _with_images
from specflow.base import files
from specflow.base.errors import UserError
from specflow.base.images import MAX_IMAGE_BYTES, data_url, open_image
from specflow.chat.messages import BadRow, Chat, content_parts, image_urls
from specflow.data import image_settings
from specflow.data.config import Data
from specflow.data.overview import Overview, show_chat
from specflow.data.same_prompt import Prompts, request_keys
from specflow.data.sample import sample_sources
from specflow.data.screening import check_first_rows
from specflow.data.split import chat_to_row, write_splits
from specflow.maintenance.refresh import _SNAPSHOT_DATA
from specflow.maintenance.traffic import NEW, take_snapshot
from specflow.stages import Evaluate
from specflow.target.config import Target
from tests.data.support import assistant, jsonl, seeded_examples, system, user, write
from tests.flow.planning import keys_of, plan_of
from tests.support import questions


def png(colour):
    Image.new("RGB", (4, 4), colour).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


RED, BLUE = png("red"), png("blue")
URL, BLUE_URL, BASE64 = data_url(RED), data_url(BLUE), base64.b64encode(RED).decode()
MARK = {"type": "image"}


def text(value):
    return {"type": "text", "text": value}


def image(place):
    return {"type": "image", "image": str(place)}


def asking(*parts):
    return {"messages": [user(list(parts))]}


def pictured(content, *offsets, role="user", urls=(URL, BLUE_URL)):
    images = [{"offset": offset, "url": url} for offset, url in zip(offsets, urls, strict=False)]
    return {"role": role, "content": content, "images": images}


def read(path, **settings):
    data = Data(path=str(path), images="use", **settings)
    return list(data.request_filter().read(data.sources(), seed=0))


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "data/red.png", RED)
    write(tmp_path / "data/more/blue.png", BLUE)
    write(tmp_path / "outside.png", BLUE)
    return tmp_path / "data"


@pytest.fixture
def one(folder):
    def one(row, **settings):
        (result,) = read(write(folder / "rows.jsonl", jsonl([row])), **settings)
        return result

    return one


@pytest.fixture
def vision_target(tiny, tmp_path):
    """It has what `takes_images` looks for, which is enough to plan with."""
    target = shutil.copytree(tiny.path, tmp_path / "target")
    config = json.loads((target / "config.json").read_text()) | {"vision_config": {"depth": 1}}
    write(target / "config.json", json.dumps(config))
    write(target / "preprocessor_config.json", "{}")
    return target


OPENAI = {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
RESPONSES = {"type": "input_image", "image_url": URL, "detail": "auto"}
ANTHROPIC = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": BASE64},
    "cache_control": {"type": "ephemeral"},
}
IN_A_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here"), ANTHROPIC]}
PARTS = [
    image("red.png"),
    image(URL),
    {"type": "image", "path": "./more/../red.png"},
    {"type": "image", "image": {"bytes": None, "path": "more\\..\\red.png"}},
    {"type": "image_url", "image_url": URL.replace("png", "jpeg", 1).rstrip("=")},
    OPENAI,
    RESPONSES,
    ANTHROPIC,
    {"type": "image", "source_type": "base64", "mime_type": "image/png", "data": BASE64},
    {"type": "image", "mime_type": "image/png", "base64": BASE64},  # these two are LangChain's
    {"type": "blob", "modality": "image", "mime_type": "image/png", "content": BASE64},
    {"type": "uri", "modality": "image", "uri": "red.png"},  # and these OpenTelemetry's
    {"image": {"format": "png", "source": {"bytes": BASE64}}},  # Bedrock's
]


@pytest.mark.parametrize("part", PARTS)
def test_an_image_part_keeps_its_place(one, part):
    chat = one(asking(text("a"), text("b"), part, text("c")))
    assert chat.messages == [pictured("a\nbc", 3)]


def test_the_parts_are_those_of_the_sdks():
    from anthropic.types import ImageBlockParam, ToolResultBlockParam
    from openai.types.chat import ChatCompletionContentPartImageParam
    from openai.types.responses import ResponseInputImageParam

    for kind, part in [
        (ChatCompletionContentPartImageParam, OPENAI),
        (ResponseInputImageParam, RESPONSES),
        (ImageBlockParam, ANTHROPIC),
        (ToolResultBlockParam, IN_A_RESULT),
    ]:
        assert TypeAdapter(kind).validate_python(part).keys() == part.keys()


def span(*parts):
    return {"attributes": {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": parts}])}}


def gemini(kind, data):
    return {
        "contents": [{"parts": [{"inlineData": {"mimeType": kind, "data": data}}, {"text": "q"}]}]
    }


SAFE_BASE64 = base64.urlsafe_b64encode(RED).decode()
REQUEST = asking(OPENAI, text("q")) | {"model": "m", "temperature": 0}


@pytest.mark.parametrize(
    "row",
    [
        REQUEST,
        {"request": json.dumps(REQUEST)},
        {"specflow_record": 1, "request": REQUEST, "prompt_key": "k", "reply_tokens": [1]},
        {"call_type": "completion", "messages": REQUEST["messages"]},
        {"custom_id": "1", "params": asking(ANTHROPIC, text("q")) | {"max_tokens": 9}},
        {"body": {"model": "m", "input": [user([RESPONSES, text("q") | {"type": "input_text"}])]}},
        gemini("image/png", SAFE_BASE64),
        {"modelId": "m", "messages": [user([PARTS[-1], {"text": "q"}])]},
        span(PARTS[-3], {"type": "text", "content": "q"}),
        {"messages": [{"type": "human", "data": {"content": [OPENAI, text("q")]}}]},
        {"prompt": [image("red.png"), text("q")]},
        {"turns": [[image("red.png"), text("q")]]},
        {"prompt": "q", "Image": "red.png", "image_url": "https://example.com/where-it-was.png"},
        {"prompt": "q", "images": '["red.png"]', "audio": None},
        {"conversations": [{"from": "human", "value": "<image>\nq"}], "image": "red.png"},
        asking(MARK | {"index": 0, "text": None}, text("q")) | {"images": ["red.png"]},
        {"messages": [user("q") | {"images": [BASE64]}]},  # Ollama's
        {"conversation_id": 1, "role": "user", "content": "q", "image": "red.png"},
    ],
)
def test_each_form_of_row_gives_its_image(one, row):
    assert one(row).messages == [pictured("q", 0)]


def test_listed_images_go_to_their_marks_or_else_before_the_first_question(one):
    both = {"images": ["red.png", "more/blue.png"]}
    turns = [system("<image>"), user("a\n<image>"), assistant("b"), user("c <image> d")]
    assert one({"messages": turns} | both).messages[1::2] == [
        pictured("a", 1),
        pictured("c  d", 2, urls=[BLUE_URL]),
    ]
    cauldron = {"texts": [{"user": "a", "assistant": "b", "source": "x"}, {"user": "c"}]}
    assert one(cauldron | both).messages[:3] == [pictured("a", 0, 0), assistant("b"), user("c")]
    assert one({"prompt": "", "image": "red.png"}).messages == [pictured("", 0)]
    assert one({"prompt": "What is <image>?", "images": []}).messages == [user("What is <image>?")]


def test_a_tools_result_may_have_an_image(one):
    call = assistant([{"type": "tool_use", "id": "1", "name": "look", "input": {}}])
    result = one({"messages": [user("q"), call, user([IN_A_RESULT])]}).messages[-1]
    assert result == pictured("Here", 4, role="tool") | {"tool_call_id": "1", "name": "look"}


@pytest.mark.parametrize(
    "row",
    [
        {"images": [{"bytes": RED, "path": "gone.png"}], "prompt": "q"},
        {"image": RED, "prompt": "q"},
        {"image": {"bytes": None, "path": "red.png"}, "prompt": "q"},
        asking({"type": "image", "image": {"bytes": RED}}, text("q")),
    ],
)
def test_parquet_has_bytes_or_paths(folder, row):
    pq.write_table(pa.Table.from_pylist([row]), folder / "rows.parquet")
    assert read(folder / "rows.parquet") == [Chat([pictured("q", 0)])]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [system([image("gone.png")]), user("q")]},
        {"messages": [user("q"), assistant([image("gone.png")])]},
        {"messages": [user("q"), assistant("a", images=["gone.png"])]},
        asking(image("gone.png"), {"type": "input_audio", "input_audio": {}}),
        {"prompt": "q", "image": "gone.png", "video": "a.mp4"},
        {"prompt": "<image 1> or <image 2>?", "image_1": "red.png", "image_2": "red.png"},
        gemini("application/pdf", "AAAA"),
    ],
)
def test_other_media_are_left_out(one, row):
    with pytest.raises(UserError, match="Left out 1 row with images or other media"):
        one(row)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (asking(image("gone.png")), "'gone.png' is missing"),
        (asking(image("more")), "no regular file"),
        (asking(image("pipe.png")), "no regular file"),
        (asking(image("huge.png")), "more than 20 MB"),
        (asking(image("cut.png")), "is damaged"),
        (asking(image("rows.jsonl")), "is damaged"),
        (asking(image(URL[:60])), "its image 1 is damaged"),
        (asking(image("data:image/png;base64,é")), "not valid base64"),
        (asking(image("A" * 5000)), "its image 1 "),
        (asking(image("loop.png")), "'loop.png'"),
        (asking(image("a\0.png")), "null"),
        (asking(image("../outside.png")), "is outside"),
        (asking(image("link.png")), "is outside"),
        (asking(image("https://example.com/a.png")), "none is ever fetched"),
        (asking({"type": "input_image", "file_id": "file-1"}), "kept by the provider"),
        (asking(image("red.png") | {"caption": "lost"}), "unknown key caption"),
        (asking({"type": "text", "text": [[URL]]}), "expected text"),
        (asking(MARK, text("q")), "places for 1 images, and 0"),
        (asking(MARK | {"index": 1}, MARK) | {"images": [URL, URL]}, "not in order"),
        ({"prompt": "<image><image>", "image": "red.png"}, "places for 2 images, and 1"),
        (asking(OPENAI) | {"image": "red.png"}, "places for 0 images, and 1"),
        ({"prompt": "q", "image": "red.png", "images": [URL]}, "both image and images"),
        ({"messages": [pictured("q", 2)]}, "do not fit its text"),
        (REQUEST | {"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs"),
    ],
)
def test_an_image_that_cannot_be_used_skips_its_row(one, folder, row, reason):
    os.mkfifo(folder / "pipe.png")
    os.truncate(write(folder / "huge.png", RED), MAX_IMAGE_BYTES + 1)
    write(folder / "cut.png", RED[:45])
    (folder / "link.png").symlink_to("../outside.png")
    (folder / "loop.png").symlink_to("loop.png")
    bad = one(row)
    assert isinstance(bad, BadRow) and reason in bad.reason
    assert len(bad.reason) < 200 and BASE64[:5] not in bad.reason


def test_a_rows_images_have_a_limit_together(one, folder):
    os.truncate(write(folder / "large.png", RED), MAX_IMAGE_BYTES)
    assert "more than 60 MB" in one({"prompt": "q", "images": ["large.png"] * 9}).reason


def test_another_folder_is_read_only_if_it_is_named(one, folder):
    outside = folder.parent / "outside.png"
    for name in (outside, outside.as_uri()):
        assert "is outside" in one(asking(image(name))).reason
    for name in (outside, outside.as_uri(), "outside.png"):
        chat = one(asking(image(name)), image_folder=str(folder.parent))
        assert image_urls(chat.messages) == [BLUE_URL]
    with pytest.raises(UserError, match=r"image_folder .* is no folder"):
        one(asking(image("red.png")), image_folder=str(outside))


def test_a_copy_in_the_hubs_cache_is_read_through_its_links(tmp_path):
    cache, rows = tmp_path / "datasets--org--set", [asking(image(x)) for x in ("a.png", "b.png")]
    (cache / "snapshots/1").mkdir(parents=True)
    (cache / "snapshots/1/rows.jsonl").symlink_to(write(cache / "blobs/1", jsonl(rows)))
    (cache / "snapshots/1/a.png").symlink_to(write(cache / "blobs/2", RED))
    (cache / "snapshots/1/b.png").symlink_to(write(tmp_path / "datasets--other/blobs/2", RED))
    own, foreign = read(cache / "snapshots/1")
    assert own == Chat([pictured("", 0)]) and "is outside" in foreign.reason


def test_a_file_without_a_usable_image_is_refused_before_any_work(folder):
    rows = write(folder / "rows.jsonl", jsonl([asking(image("gone.png"))]))
    data = Data(path=str(rows), images="use")
    with pytest.raises(UserError, match=r"no usable rows.* is missing"):
        check_first_rows(data.sources(), data.request_filter())


@seeded_examples
@given(st.lists(st.sampled_from([None, "a", " b\n", " ", "é😀", "<image>"]), max_size=6))
def test_offsets_are_true_and_stored_chats_read_back(one, texts):
    texts = [*texts, None]
    chat = one(asking(*(OPENAI if value is None else text(value) for value in texts)))
    runs = "|".join(value or "#" for value in texts).split("#")
    expected = [[value for value in run.split("|") if value] for run in runs]
    joined = ["\n".join(filter(str.strip, run)) or "".join(run) for run in expected]
    parts = content_parts(chat.messages[0])
    assert "".join(part.get("text", "#") for part in parts) == "#".join(joined)
    assert one(chat_to_row(chat)) == chat


def test_the_sample_and_a_snapshot_of_logs_have_the_images_themselves(folder, tmp_path):
    rows = [asking(image(name)) for name in ("red.png", "gone.png", "more/blue.png")]
    data = Data(path=str(write(folder / "rows.jsonl", jsonl(rows))), images="use")
    chats = [Chat([pictured("", 0, urls=[url])]) for url in (URL, BLUE_URL)]
    assert sample_sources(data, None).chats == chats
    take_snapshot(data, None, Prompts(), Prompts(), tmp_path / "snapshot")
    assert read(tmp_path / "snapshot" / NEW, **_SNAPSHOT_DATA) == chats


def test_an_image_is_part_of_the_prompt(tmp_path):
    def key(message):
        return request_keys(Chat([message]))[1]

    messages = [user("Why"), pictured("Why", 0), pictured("Why", 3), pictured("Why", 0, 0)]
    assert len({key(message) for message in messages}) == 4
    assert key(pictured(" why ", 1)) == key(pictured("Why", 0))

    chats = [Chat([pictured("", 0, urls=[data_url(png((n, 0, 0)))])]) for n in range(10)]
    counts = write_splits(chats * 2, tmp_path, held_out=2, validation=0, seed=0)
    assert (counts["held_out"], counts["duplicate"], counts["train"]) == (2, 2, 16)


def test_an_image_is_shown_as_a_word_and_makes_no_prompt_tiny():
    chat, overview = Chat([pictured("Is it?", 2)], form="messages"), Overview(distinct_rows=5)
    assert show_chat(chat) == "  user: Is [image] it?"
    for _ in range(5):
        overview.add(chat)
    assert overview.warnings() == []


@pytest.mark.parametrize(
    ("setting", "stage"), [("data.path", "prepare"), ("eval.prompts", "evaluate")]
)
def test_a_key_has_the_image_files_that_rows_name(folder, tmp_path, vision_target, setting, stage):
    def key(*overrides, data=folder):
        overrides = (f"target.path={vision_target}", f"{setting}={data}", *overrides)
        return keys_of(tmp_path, *overrides)[stage]

    write(folder / "rows.jsonl", jsonl([asking(image("red.png")), asking(image("later.png"))]))
    keys, skipping = [key()], key("data.images=skip")
    write(folder / "more/blue.png", RED)
    write(folder / "unnamed.tiff", RED)
    assert keys == [key(data=shutil.copytree(folder, tmp_path / "moved"))]
    assert keys == [key("data.images=use")]
    write(folder / "red.png", BLUE)
    keys.append(key())
    write(folder / "later.png", BLUE)
    keys.append(key())
    (folder / "red.png").unlink()
    assert len({*keys, key(), skipping}) == 5 and key("data.images=skip") == skipping


def test_images_are_used_by_the_target_and_text_keeps_its_keys(folder, tmp_path, vision_target):
    rows = write(folder / "rows.jsonl", jsonl([*questions(3), REQUEST, REQUEST | {"model": "b"}]))
    plain = write(folder / "plain.jsonl", jsonl(questions(3)))
    vision = f"target.path={vision_target}"

    def have_images(*overrides):
        plan = plan_of(tmp_path, f"data.path={rows}", f"eval.prompts={rows}", *overrides)
        settings = [plan[name].stage.data for name in ("prepare", "generate", "train")]
        return {each.has_images() for each in [*settings, plan["evaluate"].stage.eval]}

    assert have_images(vision) == {True}
    assert have_images() == have_images(vision, "data.images=skip") == {False}
    assert have_images(vision, "data.model=other") == {False}
    assert plan_of(tmp_path, vision, "data.own_images=1")["train"].stage.data.has_images()
    with pytest.raises(UserError, match=r"data\.images=use needs a target that takes images"):
        have_images("data.images=use")
    on_text = [vision, f"data.path={plain}", f"eval.prompts={plain}"]
    assert keys_of(tmp_path, *on_text) == keys_of(tmp_path, *on_text, "data.images=skip")


def test_a_server_gets_images_by_the_setting_or_else_by_the_target(folder, tmp_path, vision_target):
    stage = plan_of(tmp_path)["evaluate"].stage
    prompts = str(write(folder / "rows.jsonl", jsonl([REQUEST])))

    def has_images(target, images=None):
        settings = {"url": "http://localhost:1", "prompts": prompts, "images": images}
        changed = dict(stage) | {"target": Target(path=target), "eval": settings}
        return Evaluate(**changed).resolve().eval.has_images()

    assert has_images(str(vision_target)) and has_images(None, "use")
    assert not has_images(None) and not has_images(str(tmp_path / "not/here"))


def test_a_large_set_is_read_once_for_its_key(folder, monkeypatch):
    for name in "ab":
        os.truncate(write(folder / f"{name}.png", RED), MAX_IMAGE_BYTES)
    rows = write(folder / "rows.jsonl", jsonl([{"prompt": "q", "images": ["a.png", "b.png"]}]))
    data = Data(path=str(rows), images="use")
    before, hashed, hash_file = data.identity(), [], files._hash_file
    monkeypatch.delattr(image_settings, "read_chats")
    monkeypatch.setattr(files, "_hash_file", lambda path: hashed.append(path) or hash_file(path))
    assert data.identity() == before and set(hashed) == {rows}
    os.truncate(write(folder / "a.png", BLUE), MAX_IMAGE_BYTES)
    assert data.identity() != before


def test_the_python_api_takes_paths_data_urls_and_pil_images(folder, monkeypatch):
    monkeypatch.chdir(folder / "more")
    for given_image in ("../red.png", folder / "red.png", URL, Image.open(folder / "red.png")):
        message = _with_images(user([text("q"), {"type": "image", "image": given_image}]))
        (entry,) = message["images"]
        assert (message["content"], entry["offset"]) == ("q", 1)
        assert open_image(entry["url"]).tobytes() == open_image(URL).tobytes()
    assert _with_images(user([OPENAI])) == pictured("", 0)
    for message in (user([image("https://example.com/a.png")]), user([MARK]), system([OPENAI])):
        with pytest.raises(UserError, match="The prompt cannot be used"):
            _with_images(message)
