"""The commands of docs/guides/releasing.md, in their order, with a real vLLM server."""

import json
import re
import shlex
import shutil

import pytest

from specflow.target.tiny import tiny_target
from tests.e2e.test_docs import CODE_BLOCK, RELEASE_GUIDE, commands_in
from tests.server.support import TOKEN, ask_all, status, swap, words
from tests.support import (
    ROOT,
    VllmServer,
    chat,
    cli,
    questions,
    sample_of,
    serve_locally,
    write_lines,
)

DOCKERFILE = (ROOT / "examples/container/Dockerfile").read_text().replace("\\\n", "")


def plain_server(folder, monkeypatch):
    blocks = [code for _, code in CODE_BLOCK.findall(RELEASE_GUIDE.read_text())]
    (lines,) = [code for code in blocks if "vllm serve" in code]
    parts = shlex.split(lines.replace("\\\n", " ").removeprefix("export "))
    for variable in parts[: parts.index("vllm")]:
        monkeypatch.setenv(*variable.split("="))
    return parts[parts.index("vllm") :]


def container_server(folder, monkeypatch):
    """Do what the Dockerfile and the CronJob say, with `folder` as the image's root."""
    for name, value in re.findall(r"^ENV (\w+)=(\S+)", DOCKERFILE, re.MULTILINE):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SPECFLOW_TOKEN", TOKEN)
    monkeypatch.setenv("SPECFLOW_RECORD", str(folder / "logs"))
    entrypoint = DOCKERFILE.partition("ENTRYPOINT")[2]
    return json.loads(entrypoint.replace('"/', f'"{folder}/'))


@pytest.mark.parametrize(
    "server_command", sample_of([plain_server, container_server], in_full=[plain_server])
)
def test_from_logs_to_a_refreshed_draft_in_service(server_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_target(), "my-model")
    write_lines(tmp_path / "chats.jsonl", questions(40))
    letters = [
        chat(f"Dear {name * 3}, please reply to letter {i}.")
        for i, name in enumerate("abcdefgh" * 12)
    ]
    write_lines(tmp_path / "monday.jsonl", letters[:80])
    write_lines(tmp_path / "bench.jsonl", letters[80:])
    commands = [command.arguments for command in commands_in(RELEASE_GUIDE)]
    train, _, maintain, refresh, gate, *swaps = commands

    # A target this small is often faster without a draft.
    cli(tmp_path, *train, "publish.allow_slower=true").ok()
    shutil.rmtree("outputs")
    command = serve_locally(server_command(tmp_path, monkeypatch))
    with VllmServer(command, tmp_path / "server.log") as server:
        ask_all(server.url, words(seed=0, count=200), max_tokens=5)
        assert status(server.url)["records"]["written"] == 200
        maintained = cli(
            tmp_path, *maintain, f"maintain.url={server.url}", "maintain.seconds=0"
        ).ok()
        assert maintained.metrics("maintain")["action"] == "swapped"

        refreshed = cli(tmp_path, *refresh).ok()
        assert refreshed.metrics("gate")["verdict"] == "better"
        assert refreshed.statuses["forgetting"] == "ran"
        judged = cli(tmp_path, *gate, "gate.by=prediction").ok()  # as where vLLM is missing
        assert judged.metrics("gate")["verdict"] == "better"
        for (_, _, _, *flags), outcome in zip(
            swaps, ["now drafts with", "Rolled back"], strict=True
        ):
            done = swap(server.url, *flags, "--seconds", 0)
            assert done.code == 0 and outcome in done.output
