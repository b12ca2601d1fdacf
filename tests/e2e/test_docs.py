"""The commands and links of the README and docs/.

Each specflow command in a code block has a dry run on the debug experiment. A placeholder in a
command is either a file that the `workspace` fixture makes, or is replaced through `SWAPS`.
"""

import json
import os
import re
import shlex
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from specflow.cli import main
from specflow.target.tiny import tiny_target
from tests.data.test_request_filter import log
from tests.evaluation.suite_copies import deepspec_copy, spec_bench_copy
from tests.support import ROOT, in_process, questions, write_lines
from tests.target.test_adapters import make_adapter

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXPERIMENTS = "|".join(file.stem for file in (ROOT / "conf" / "experiment").rglob("*.yaml"))
SUBCOMMANDS = ("status", "store", "stream", "swap", "dashboard")
RELEASE_GUIDE = ROOT / "docs/guides/releasing.md"  # test_release_guide.py runs it from end to end

# What cannot be a file in the workspace: large experiments, hub names and absolute paths.
SWAPS = {
    rf"^\+experiment=({EXPERIMENTS})$": "+experiment=debug",
    r"Qwen/Qwen3-8B": "my-model",
    r"HuggingFaceH4/ultrachat_200k|org/name": "chats.jsonl",
    r"=mt_bench$": "=mt_bench.jsonl",
    r"=LLAMA_SERVER$": "=bin/llama-server",
    r"=/shared/store$": "=shared-store",
}


@dataclass(frozen=True)
class Command:
    place: str  # the page and line
    text: str  # as the page has it
    folder: str  # where a `cd` earlier in its block leads
    arguments: tuple[str, ...]  # those after `specflow`, with `SWAPS` applied

    @property
    def is_subcommand(self):
        return self.arguments[0] in SUBCOMMANDS


def swapped(word):
    for pattern, replacement in SWAPS.items():
        word = re.sub(pattern, replacement, word)
    return word


def commands_in(page):
    text = page.read_text()
    for block in CODE_BLOCK.finditer(text):
        if block[1] != "bash":
            continue
        folder = "."
        # A line, with those that backslashes join to it.
        for line in re.finditer(r"(?:.*\\\n)*.+", block[2]):
            words = shlex.split(line[0].replace("\\\n", " "), comments=True)
            if words[:1] == ["cd"]:
                folder = words[1]
            elif "specflow" in words:
                number = text.count("\n", 0, block.start(2) + line.start()) + 1
                arguments = tuple(map(swapped, words[words.index("specflow") + 1 :]))
                yield Command(f"{page.relative_to(ROOT)}:{number}", line[0], folder, arguments)


def each(commands):
    """Parametrise a test, once for all the commands that are the same after the swaps."""
    distinct = {(command.folder, command.arguments): command for command in commands}
    return pytest.mark.parametrize("command", distinct.values(), ids=lambda command: command.place)


COMMANDS = [command for page in PAGES for command in commands_in(page)]
RUNS = [command for command in COMMANDS if not command.is_subcommand]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A working folder with every file that the commands name."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "my-model").symlink_to(tiny_target())
    make_adapter(tiny_target(), folder / "my-adapter", target_modules=["q_proj", "v_proj"])

    rows = questions(40)
    for name in (
        "chats.jsonl",
        "a.jsonl",
        "bench.jsonl",
        "monday.jsonl",
        "mt_bench.jsonl",
        "prompts.jsonl",
    ):
        write_lines(folder / name, rows)
    write_lines(folder / "requests.jsonl", log(["support-v1", "support-v2"] * 20))
    blocks = CODE_BLOCK.findall((ROOT / "docs/data-formats.md").read_text())
    (folder / "my_logs.py").write_text(next(code for _, code in blocks if "my_logs.py" in code))
    call = {"engine": "support", "heat": 0, "said": "Yes.", "at": "2026-01-13"}
    write_lines(folder / "calls.jsonl", [call | {"log": [["you", f"{n}?"]]} for n in range(40)])
    spec_bench_copy(folder / "Spec-Bench/data/spec_bench", 2)
    deepspec_copy(folder / "DeepSpec/eval_datasets", 2)
    (folder / "faq.csv").write_text("frage,antwort\n" + "".join(f"{n}?,Ja\n" for n in range(40)))
    (folder / "logs" / "monday").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "logs/monday/0.parquet")

    guide = (ROOT / "docs/guides/own-model-and-data.md").read_text()
    (experiment,) = [code for language, code in CODE_BLOCK.findall(guide) if language == "yaml"]
    (folder / "my-conf" / "experiment").mkdir(parents=True)
    (folder / "my-conf/experiment/mine.yaml").write_text(re.sub(EXPERIMENTS, "debug", experiment))

    # Enough of llama.cpp for a dry run, which only asks for its version.
    (folder / "bin").mkdir()
    for name in ("llama-server", "convert_hf_to_gguf.py"):
        (folder / "bin" / name).write_text("#!/bin/sh\necho 'version: 1'\n")
        (folder / "bin" / name).chmod(0o755)

    one_step = [f"data.path={folder / 'chats.jsonl'}", "train.max_steps=1", "until=train"]
    trained = in_process(folder / "outputs", "+experiment=debug", *one_step).ok()
    (folder / "DRAFT").symlink_to(trained.path("train") / "draft")
    for name in ("current", "first", "second"):
        publish = [f"draft.path={folder / 'DRAFT'}", f"publish.path={folder / 'drafts' / name}"]
        in_process(folder / "outputs", "+experiment=debug", "pipeline=convert", *publish).ok()
    return folder


class IdleVllm(BaseHTTPRequestHandler):
    """Answers what a dry run asks of the server at `eval.url`."""

    def do_GET(self):
        models = json.dumps({"data": [{"id": "my-model"}]})
        counters = "vllm:spec_decode_num_drafts_total 0\n"
        self.send_response(200)
        self.end_headers()
        self.wfile.write((counters if self.path == "/metrics" else models).encode())


@pytest.fixture(scope="module")
def server_url():
    with HTTPServer(("127.0.0.1", 0), IdleVllm) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def overrides_of(command, server_url):
    """The command's arguments as overrides: without Hydra's flags, and with a local server."""
    words = iter(command.arguments)
    for word in words:
        if word == "--config-dir":
            yield f"hydra.searchpath=['file://{os.path.realpath(next(words))}']"
        elif word == "--cfg":
            next(words)
        elif word != "-m":
            yield re.sub(r"https?://[^/]+", server_url, word)


def jobs_of(overrides):
    """Enough jobs of a sweep to try each of its values once."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [override.input_line]
        for override in OverridesParser.create().parse_overrides(overrides)
    ]
    count = max(map(len, choices))
    return [[values[job % len(values)] for values in choices] for job in range(count)]


def needs_older_vllm(overrides):
    return "engine=vllm" in overrides and "draft=peagle" in overrides


def test_every_command_is_found():
    """So that a block which `commands_in` cannot read does not go untested."""
    start = re.compile(r"^(?:specflow|.*-m specflow) ", re.MULTILINE)
    blocks = [code for page in PAGES for _, code in CODE_BLOCK.findall(page.read_text())]
    assert len(COMMANDS) == sum(len(start.findall(code)) for code in blocks) > 0


@each(RUNS)
def test_a_command_passes_a_dry_run(command, workspace, server_url, tmp_path, monkeypatch):
    monkeypatch.chdir(workspace / command.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a run adds its working folder
    monkeypatch.setenv("PATH", str(workspace / "bin"), prepend=os.pathsep)
    jobs = jobs_of(list(overrides_of(command, server_url)))
    assert len(jobs) == 1 or "-m" in command.arguments, "a sweep needs -m"
    for overrides in jobs:
        run = in_process(tmp_path, *overrides, "dry_run=true")
        if needs_older_vllm(overrides):
            run.refused("vllm<0.34")
        else:
            run.ok()


@each(command for command in COMMANDS if command.is_subcommand and "--url" not in command.text)
def test_a_subcommand_runs(command, workspace, monkeypatch):
    harmless = {"dashboard": ["--dry-run"], "stream": ["--max-new-tokens", "4"]}
    arguments = [*command.arguments, *harmless.get(command.arguments[0], [])]
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "argv", ["specflow", *arguments])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """GitHub's anchor for a heading drops its punctuation, and has hyphens for its spaces."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_of(PAGES[0])}
    assert [page for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_files_that_the_docs_name_exist():
    path = re.compile(r"`(?:python )?((?:specflow|tests|benchmarks|examples)/[\w./]*)")
    named = {name for page in PAGES for name in path.findall(prose_of(page))}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_pages_that_the_code_names_exist():
    files = [*(ROOT / "specflow").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_cron_jobs_pass_a_dry_run(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "path", list(sys.path))
    job = yaml.safe_load((ROOT / "examples/container/cronjob.yaml").read_text())
    (container,) = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    in_crontab = re.search(r"^0 \* .*/specflow (.*)", RELEASE_GUIDE.read_text(), re.MULTILINE)[1]
    for arguments in (container["args"], in_crontab.split()):
        overrides = [swapped(word).replace("=/", "=") for word in arguments]
        run = in_process(tmp_path, *overrides, "dry_run=true").ok()
        assert list(run.statuses) == ["maintain"]
