"""Choosing a log's requests by their model and time, and leaving out rows with images."""

import json
from datetime import UTC, datetime

import pytest

from specflow.base.errors import UserError
from specflow.base.quotes import shown
from specflow.base.settings import parse
from specflow.chat.messages import BadRow, Chat
from specflow.cli.config import packaged_folder
from specflow.data.config import Data
from specflow.data.readers import Source
from specflow.data.sample import sample_sources
from specflow.data.split import SPLITS, read_split
from specflow.evaluation.config import Evaluation
from specflow.flow.graph import build_graph, read_pipeline
from tests.data.support import user
from tests.data.test_split import prepare
from tests.flow.planning import plan_of
from tests.support import chat, compose, in_process, questions, write_lines

MARCH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def request(model=None, hours=None, **fields):
    time = None if hours is None else MARCH + 3600 * hours
    return Chat([user("Hi")], origin=f"{model} at {hours}", model=model, time=time, **fields)


def choose(rows, **settings):
    request_filter = parse(Data, {"path": "log.jsonl", **settings}).request_filter()
    return [row.origin for row in request_filter.chosen(rows)], request_filter.left_out


def log(models):
    """A gateway's log, with a request an hour."""
    return [
        {
            "timestamp": datetime.fromtimestamp(MARCH + 3600 * hour, UTC).isoformat(),
            "request": {"model": model, "messages": [user(f"Question {hour} to {model}?")]},
        }
        for hour, model in enumerate(models)
    ]


def with_image(number):
    return chat([IMAGE, {"type": "text", "text": f"Transcribe page {number}."}])


def test_several_models_are_listed_with_all_their_requests():
    rows = [request("a"), request("b"), BadRow("x", "broken"), *[request("org/c")] * 3]
    with pytest.raises(UserError, match=r"(?s)  org/c: 3\n  a: 1\n  b: 1\n.*data.model=NAME"):
        choose(rows)
    with pytest.raises(UserError, match=r"(?s)names the model 'c'.*  org/c: 3"):
        choose([*rows, request()], model="c")
    with pytest.raises(UserError) as refusal:
        choose([request("a"), request("my secret plan")])
    assert "secret" not in shown(str(refusal.value))


def test_the_chosen_models_are_taken_with_the_rows_that_name_none():
    rows = [request("a"), request("b"), request("c"), request(), BadRow("bad", "broken")]
    kept = ["None at None", "bad"]
    assert choose(rows, model="b") == (["b at None", *kept], {"rows_of_other_models": 2})
    assert choose(rows, model=["a", "c"])[0] == ["a at None", "c at None", *kept]


@pytest.mark.parametrize(
    ("period", "hours"),
    [
        ({"since": "2026-03-01"}, [0, 2, 24]),
        ({"until": "2026-03-01"}, [-1]),
        ({"since": "2026-03-01", "until": "2026-03-02"}, [0, 2]),
        ({"since": "2026-03-01T02:00"}, [2, 24]),
        ({"since": "2026-03-01T02:00+02:00", "until": "2026-03-01 02:00:01Z"}, [0, 2]),
    ],
)
def test_a_period_has_its_start_and_not_its_end(period, hours):
    chosen, left_out = choose([request("a", hour) for hour in (-1, 0, 2, 24)], **period)
    assert chosen == [f"a at {hour}" for hour in hours]
    assert left_out == {"rows_outside_period": 4 - len(hours)}


def test_only_the_models_of_the_period_count():
    assert choose([request("old", -5), request("new", 5)], since="2026-03-01")[0] == ["new at 5"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([request("a", 1), request("a")], {"since": "2026-03-01"}, "a at None has no time"),
        ([request("a", 1), request("a", 3)], {"until": "2026-01-01"}, "from 2026-03-01T01:00:00"),
        ([request(had_media=True)] * 2, {}, "Left out 2 rows with images"),
        ([], {"since": "2026-03-01", "path": None}, "data.path, which is not set"),
        ([], {"since": "01/03/2026"}, "data.since='01/03/2026' is not an ISO date"),
        ([], {"since": "2026-03-01", "until": "2026-03-01"}, "must be later than data.since"),
    ],
)
def test_a_choice_that_cannot_be_made_says_why(rows, settings, message):
    with pytest.raises(UserError, match=message):
        choose(rows, **settings)


@pytest.mark.parametrize("period", [{"since": "2026-01-01"}, {"until": "2027-01-01"}])
def test_a_period_stops_at_an_ambiguous_date_and_says_so(tmp_path, period):
    def times(*dates, **settings):
        rows = [row | {"timestamp": date} for date in dates for row in log("a")]
        data = Data(path=str(write_lines(tmp_path / "log.jsonl", rows)), **settings)
        return [row.time for row in data.request_filter().read(data.sources(), seed=0)]

    day = 24 * 3600
    assert times("13/03/2026", "03/03/2026", **period) == [MARCH + 12 * day, MARCH + 2 * day]
    assert times("03/04/2026") == [None]
    with pytest.raises(UserError, match=r"log\.jsonl:2: the date .*03/04/2026.* is ambiguous"):
        times("13/03/2026", "03/04/2026", **period)
    with pytest.raises(UserError, match="has no time"):
        times("03/04", **period)


def test_prepare_and_the_plan_take_the_chosen_rows_and_none_is_bad(tmp_path):
    rows = log(["a", "b", "b"] * 20)
    prepare(tmp_path, rows, "data.max_samples=1").refused("b: 40", "a: 20", "data.model=NAME")
    assert not list(tmp_path.glob("store/prepare/*"))
    choice = ["data.model=a", "data.since=2026-03-02", "data.max_skipped=0"]
    run = prepare(tmp_path, rows, *choice).ok()
    counts = {"rows": 12, "rows_outside_period": 24, "rows_of_other_models": 24, "skipped_rows": 0}
    assert counts.items() <= run.metrics("prepare").items()
    data = Data(path=str(tmp_path / "chats.jsonl"), model="a", since="2026-03-02")
    assert sample_sources(data, None).rows == 12


def test_the_weights_of_a_mix_hold_for_the_chosen_rows(tmp_path):
    rows = log(["a", "b", "b", "b"] * 30)
    plain = str(write_lines(tmp_path / "plain.jsonl", questions(30)))

    def mixed(logged):
        data = Data(path=[str(write_lines(tmp_path / "log.jsonl", logged)), plain], model="a")
        return list(data.request_filter().read(data.sources(), seed=0))

    assert mixed(rows) == mixed(rows[::4])


def test_rows_with_images_are_counted_and_in_no_split(tmp_path):
    rows = [*map(with_image, range(20)), chat([IMAGE]), *questions(6)]
    run = prepare(tmp_path, rows, "data.max_skipped=0").ok()
    counts = {"rows": 6, "rows_with_images": 21, "skipped_rows": 0, "warnings": []}
    assert counts.items() <= run.metrics("prepare").items()
    chats = [row for split in SPLITS for row in read_split(run.path("prepare"), split)]
    assert len(chats) == 6 and "Transcribe" not in json.dumps([row.messages for row in chats])
    prepare(tmp_path, rows[:20]).refused("No row of data.path is left", "20 rows with images")


def test_the_earlier_data_is_read_as_the_new_data_is_but_without_its_period():
    settings = {"format": "prompt", "columns": {"prompt": "frage"}, "encoding": "cp1252"}
    overrides = ["data.format=prompt", "+data.columns.prompt=frage", "data.encoding=cp1252"]
    overrides += ["data.path=new.csv", "data.model=a", "data.since=2026-03-01", "draft.path=old"]
    overrides += ["++gate.baseline_draft=${draft}"]  # as the command line sets it
    config = compose("+experiment=debug", "refresh.earlier=old.csv", *overrides)
    pipelines = packaged_folder("pipelines")
    graph = build_graph(read_pipeline(pipelines / "refresh.yaml", pipelines), config)
    earlier = graph["prepare_earlier"].stage.data
    assert earlier.sources() == [Source(path="old.csv", **settings)]
    assert (earlier.model, earlier.since) == ("a", None)


def test_measured_prompts_are_chosen_by_the_same_rule(tmp_path):
    rows = [with_image(0), *log(["a"] * 3 + ["b"])]
    path = str(write_lines(tmp_path / "log.jsonl", rows))
    with pytest.raises(UserError, match=r"eval.prompts has .* several models"):
        Evaluation(prompts=path).check()
    with pytest.raises(UserError, match=r"No row of eval\.prompts is left"):
        Evaluation(prompts=str(write_lines(tmp_path / "scans.jsonl", rows[:1]))).check()
    plans = [plan_of(tmp_path, f"eval.prompts={path}", f"data.model={name}") for name in "ab"]
    of_a, of_b = (plan["evaluate"].stage.eval for plan in plans)
    assert [len(list(settings.given_chats(0))) for settings in (of_a, of_b)] == [3, 1]
    assert of_a.identity() != of_b.identity()


def test_rows_that_are_left_out_are_neither_measured_nor_skipped(tmp_path):
    rows = [*map(with_image, range(9)), *log(["b", "a", "a", "a"])]
    prompts = write_lines(tmp_path / "log.jsonl", rows)
    overrides = ["pipeline=evaluate", "draft=ngram", f"eval.prompts={prompts}", "data.model=a"]
    overrides += ["eval.max_prompts=2", "eval.max_new_tokens=4", "eval.repeats=1"]
    run = in_process(tmp_path, "+experiment=debug", *overrides).ok()
    counts = {"prompts": 2, "skipped_prompts": 0, "rows_with_images": 9, "rows_of_other_models": 1}
    assert counts.items() <= run.metrics("evaluate").items()
