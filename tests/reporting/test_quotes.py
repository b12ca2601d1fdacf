"""The text of users' data reaches no output, result, report or logger unless they ask for it."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow import Stage
from specflow.base.quotes import quote, showing_text, shown
from specflow.chat.messages import BadRow
from specflow.data.readers import Source, read_chats
from tests.reporting.offline_runs import OfflineRun
from tests.support import chat, cli, in_process, write_lines

SECRET = "Zebra7"
GOOD = [chat(f"{SECRET} asks: what is {number} + 1?") for number in range(12)]
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hello there"}]}
CALL = {"function": {"name": SECRET, "arguments": [SECRET]}}
BAD = [
    {"messages": [{"role": SECRET, "content": "Hi"}]},
    {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
    {"messages": [{"role": "user", "content": {SECRET: SECRET}}]},
    {"messages": [[SECRET]]},
    {"messages": [*REQUEST["messages"], {"role": "assistant", "tool_calls": [CALL]}]},
    {"prompt": "Hello there", "grammar": [SECRET]},
    {"request": REQUEST, "error": f"it's {SECRET}"},
    {"request": REQUEST, "status": f"failed for {SECRET}"},
    {"request": REQUEST, "url": f"/v1/embeddings?user={SECRET}"},
    {"request": REQUEST, "response": {"verdict": "fine", SECRET: "x"}},
]


def leaks(folder, output):
    """The names of the places that have the secret, of all that a CI job would keep."""
    places = {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    places["output"] = output.encode()
    return {name for name, content in places.items() if SECRET.lower().encode() in content.lower()}


@pytest.mark.parametrize("row", BAD)
def test_a_bad_rows_values_are_in_the_store_and_hidden_in_messages(tmp_path, row):
    path = write_lines(tmp_path / "rows.jsonl", [GOOD[0], row])
    _, bad = read_chats([Source(path=str(path))], seed=0)
    assert SECRET.lower() in bad.reason.lower()
    assert SECRET.lower() not in shown(str(bad)).lower()
    with showing_text(True):
        assert shown(str(bad)) == f"{path}:2: {bad.reason}"


@given(before=st.text(max_size=8), after=st.text(max_size=8), limit=st.integers(1, 80))
def test_no_text_ends_its_own_quote(before, after, limit):
    text = f"{before}'\"⟫\n{SECRET}{after}"
    messages = [quote(text), quote(text)[:limit], str(BadRow("a:1", f"role {text!r:.{limit}}"))]
    messages.append(str(BadRow("a:1", f"it has {[text]!r:.{limit}}")))
    assert SECRET not in json.dumps(shown(messages))


@pytest.mark.parametrize(
    ("setting", "terminal", "ci", "printed", "saved"),
    [
        ("auto", True, "", True, False),
        ("auto", True, "true", False, False),
        ("auto", False, "", False, False),
        (True, False, "true", True, True),
        (False, True, "", False, False),
    ],
)
def test_where_a_quote_is_shown(monkeypatch, capsys, setting, terminal, ci, printed, saved):
    monkeypatch.setenv("CI", ci)
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: terminal)
    with showing_text(setting):
        assert (shown(quote(SECRET), printed=True) == SECRET) == printed
        assert (shown(quote(SECRET)) == SECRET) == saved


def test_a_run_on_the_users_prompts_shows_them_only_when_asked(run, tmp_path, capsys):
    prompts = write_lines(tmp_path / "prompts.jsonl", [*GOOD[:3], BAD[0]])
    options = [f"eval.prompts={prompts}", "eval.repeats=1", "train.max_steps=2"]
    default = run(*options).ok()
    assert leaks(default.folder, "".join(capsys.readouterr())) == set()
    asked = run(*options, "show_text=true").ok()
    assert asked.ran == []  # so the setting is in no key
    assert "report.html" in leaks(asked.folder, "")


def test_the_first_row_and_skipped_rows_are_printed_only_when_asked(tmp_path, capsys):
    data = write_lines(tmp_path / "rows.jsonl", [*GOOD, BAD[0]])
    options = ["+experiment=debug", f"data.path={data}", "until=prepare"]
    hidden = in_process(tmp_path, *options).ok()
    output = "".join(capsys.readouterr())
    assert "rows.jsonl:13: unknown role (hidden" in output
    assert leaks(hidden.folder, output) == set()
    in_process(tmp_path, *options, "show_text=true", "force=[prepare]").ok()
    output = capsys.readouterr().out
    assert f"user: {SECRET} asks" in output and f"unknown role '{SECRET.lower()}'" in output


def test_a_failed_sweep_quotes_no_row(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [*GOOD[:2], *BAD])
    sweep = cli(tmp_path, "-m", "+experiment=debug", f"data.path={data}", "until=prepare")
    sweep.refused("10 of 12 rows cannot be used", "unknown role (hidden without show_text=true)")
    assert leaks(sweep.folder, sweep.output) == set()


def test_a_file_without_a_header_does_not_show_its_first_row_as_columns(tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"n{n},{SECRET} asks {n}\n" for n in range(9)))
    options = [f"data.path={tmp_path / 'rows.csv'}", "until=prepare"]
    refused = in_process(tmp_path, "+experiment=debug", *options).refused("'n0', (hidden")
    assert leaks(refused.folder, refused.output) == set()


def test_a_warning_that_quotes_is_hidden_in_wandbs_manifest(tmp_path):
    import wandb

    stage = {"_target_": f"{__name__}.Warns"}
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": {"s": stage}}))
    done = in_process(tmp_path, f"pipeline={tmp_path / 'p.yaml'}", "logger=wandb").ok()
    wandb.teardown()
    assert SECRET in (done.path("s") / "manifest.json").read_text()
    (artifact,) = OfflineRun(done.folder).of("artifact")
    (entry,) = artifact["manifest"]["contents"]
    uploaded = Path(entry["local_path"]).read_text()
    assert "row 1 has (hidden" in uploaded and SECRET not in uploaded
    assert leaks(done.folder, "") == set()


class Warns(Stage):
    def run(self, context):
        return {"warnings": [f"row 1 has {quote(SECRET)}"]}
