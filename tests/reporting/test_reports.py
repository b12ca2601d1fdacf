"""The reports, in a real browser that has no network."""

import base64
import os
import shutil
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.base.decode_requests import Reply
from specflow.base.intervals import speedup_with_range
from specflow.chat.template import ChatTemplate
from specflow.decoding.pieces import pieces
from tests.support import STAGES, cli, in_process, read_lines, write_lines
from tests.target_configs import write_config

MARKUP = (
    '<img src="http://127.0.0.1:9/x" onerror="document.title=1"></p><script>1</script> $x^{$ 世界'
)


@pytest.fixture(scope="module")
def visit():
    from playwright.sync_api import sync_playwright

    program = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"],
        )

        def visit(folder):
            # Without its content policy, the page has only its escaping to rely on.
            page, fetched = browser.new_page(offline=True, bypass_csp=True), []
            page.on("request", lambda request: fetched.append(request.url))
            page.goto((folder / "report.html").as_uri())
            assert [url for url in fetched if not url.startswith("data:")] == [page.url]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert page.locator("script").count() == 0
            return page

        yield visit
        browser.close()


def chart_text(page, description):
    source = page.locator(f'img[alt*="{description}"]').first.get_attribute("src")
    return " ".join(ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).itertext())


def test_a_runs_report(visit, debug_run, tiny):
    page, metrics = visit(debug_run.folder), debug_run.metrics("evaluate")
    assert all(f"{stage}\tran in" in page.locator("table").first.inner_text() for stage in STAGES)
    assert "step" in chart_text(page, "Loss")
    assert f"{metrics['acceptance_by_position'][1]:.2f}" in chart_text(page, "each draft token")
    assert page.locator('img[alt*="by category"]').count() == 0  # it would have one bar
    facts, (low, high) = page.locator("dl").last.inner_text(), metrics["acceptance_interval"]
    assert f"{metrics['acceptance_length']:.3f} (95%: {low:.2f} to {high:.2f})" in facts
    assert speedup_with_range(metrics["speedup"], metrics["speedup_range"]) in facts
    first, reply = (
        read_lines(debug_run.path("evaluate") / "outputs.jsonl")[0],
        page.locator(".reply").first,
    )
    assert reply.text_content() == ChatTemplate(tiny).decode(first["tokens"])
    marked = len("".join(reply.locator("mark").all_text_contents()))  # a token is a letter here
    assert marked == len(first["tokens"]) - 1 - len(first["accepted"]) + (
        1 + len(first["accepted"]) + sum(first["accepted"]) > len(first["tokens"])
    )
    assert reply.locator("mark").first.evaluate("e => getComputedStyle(e).backgroundColor") == (
        "rgb(183, 235, 194)"
    )


def test_the_report_shows_the_diagnosis_and_the_advice(visit, debug_run):
    page, metrics = visit(debug_run.folder), debug_run.metrics("evaluate")
    unsure = metrics["diagnosis"]["by_cause"]["target_unsure"]
    assert "the target is unsure" in chart_text(page, "by cause")
    assert f"{unsure:.2f}" in chart_text(page, "by cause")
    assert f"{metrics['diagnosis']['by_position']['1']:.2f}" in chart_text(page, "first wrong")
    best = page.locator("table").last.locator("tr").nth(1).locator("td").all_text_contents()
    assert best[1:] == [
        " ".join(metrics["advice"][0]["overrides"]),
        metrics["advice"][0]["because"],
    ]


def test_a_dry_runs_report_plots_the_forecast(visit, tmp_path):
    target = write_config(tmp_path / "target", "llama3_8b")
    planned = [f"target.path={target}", "dry_run=true", "plan.gpu=h100", "plan.price=2"]
    page = visit(in_process(tmp_path, *planned, "plan.concurrency=[1,8,300]").ok().folder)
    assert all(word in chart_text(page, "load: forecast") for word in ("requests at once", "300"))
    assert all(name in chart_text(page, "load: algorithms") for name in ("eagle3", "dspark"))
    assert all(words in page.inner_text("body") for words in ("may not help", "repays the run"))


def test_prompts_and_categories_stay_text(visit, debug_run, tmp_path):
    rows = [{"prompt": MARKUP, "category": f"$^{{$\x01{MARKUP}"}, {"prompt": "Hi"}]
    prompts = write_lines(tmp_path / "p.jsonl", rows)
    overrides = ["+experiment=debug", f"store={debug_run.store}", f"eval.prompts={prompts}"]
    page = visit(in_process(tmp_path, *overrides, "show_text=true").ok().folder)
    assert page.locator(".prompt").first.text_content() == MARKUP
    assert page.title() == "specflow run: ok"
    assert "$^{$ <img" in chart_text(page, "by category")
    assert chart_text(page, "by prompt length").count(" (1)") == 2
    assert "train\tcached (took" in page.locator("table").first.inner_text()


def test_a_failed_runs_report_says_why(visit, run):
    assert "diverged" in visit(run("train.lr=1e30").folder).locator(".warning").text_content()


@pytest.mark.full
def test_a_sweeps_report(visit, debug_run, tmp_path):
    overrides = ["+experiment=debug", f"store={debug_run.store}", "logger=csv"]
    varied = ["eval.num_draft_tokens=3,5,0", "+extra.note='<b>bold</b>'"]
    page = visit(cli(tmp_path, "-m", *overrides, *varied).refused().folder)
    rows = [
        row.locator("th, td").all_text_contents()
        for row in page.locator("table").first.locator("tr").all()
    ]
    assert rows[0][:4] == ["rank", "job", "eval.num_draft_tokens", "evaluate.acceptance_length"]
    assert [row[:3] for row in rows[1:]] == [["1", "1", "5"], ["2", "0", "3"], ["", "2", "0"]]
    assert '"num_speculative_tokens": 5' in page.locator("pre").text_content()
    assert "eval.num_draft_tokens=3" in chart_text(page, "evaluate.acceptance_length")
    assert "eval.num_draft_tokens=3" not in chart_text(page, "Loss by job")  # one shared training
    assert "predicted" in chart_text(page, "Served against predicted")
    assert page.locator("b").count() == 0
    page.get_by_role("link", name="0", exact=True).click()
    assert page.title() == "specflow run: ok"


@pytest.fixture(scope="module")
def template(tiny):
    return ChatTemplate(tiny)


@given(text=st.text(min_size=1, max_size=12), accepted=st.lists(st.integers(0, 3), max_size=20))
def test_pieces_never_split_a_character(template, text, accepted):
    tokens = template.encode(text)
    assert "".join(part for part, _ in pieces(Reply(tokens, accepted), template)) == text
