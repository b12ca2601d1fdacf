"""Traffic with images on a real vLLM server: it is recorded, learned, and measured."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from specflow.chat.messages import openai_messages
from specflow.engines.endpoint import Endpoint, ServerSettings
from tests.images import targets
from tests.server.support import use_plugin
from tests.server.test_maintain import Site
from tests.support import Run, in_process


@pytest.mark.full
def test_a_draft_is_maintained_on_recorded_images(tmp_path, monkeypatch):
    target = f"target.path={targets.llava(tmp_path / 'llava')}"
    common = [
        "+experiment=debug",
        target,
        f"data.path={targets.write_rows(tmp_path / 'a.jsonl', 20)}",
    ]
    started = in_process(tmp_path, *common, "train.max_steps=1", "until=train").ok().path("train")
    publish = [f"draft.path={started / 'draft'}", f"publish.path={tmp_path / 'draft'}"]
    published = in_process(tmp_path, *common, "pipeline=convert", *publish).ok().metrics("publish")
    site = Site(tmp_path, shlex.split(published["serve_command"]))
    use_plugin(monkeypatch, SPECFLOW_RECORD=tmp_path / "logs", **targets.TORCHVISION_ENV)

    with site.start() as server:
        endpoint = Endpoint(ServerSettings(url=server.url))
        body = {"model": endpoint.model("model", retries=0), "max_tokens": 8}

        def ask(seed):
            messages = openai_messages([targets.question("Is this like that?", (7, seed), (17, 0))])
            endpoint.ask("chat/completions", body | {"messages": messages}, retries=0)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ask, range(100, 196)))
        site.records(96)
        more = [target, "maintain.min_requests=90", "train.epochs=8", "train.batch_tokens=256"]
        run = in_process(tmp_path, *site.overrides(server.url, *more)).ok()

    assert run.metrics("maintain")["action"] == "swapped"
    generated = Run(0, "", run.folder / "logs" / "maintain").metrics("generate")
    assert generated["image_samples"] == generated["samples"] == 96
    assert "rows_with_unused_records" not in generated  # so the server read the same tokens
