"""`data.own_images`: specflow draws charts and pages, and prompts ask about them."""

import matplotlib

from specflow.base.images import open_image
from specflow.chat.messages import image_urls
from specflow.data.own_images import IMAGE_SIZE, image_prompts
from specflow.runtime import runner
from tests.images.targets import llava
from tests.support import in_process, questions, write_lines


def drawn(count, seed):
    return [url for chat in image_prompts(count, seed) for url in image_urls(chat.messages)]


def test_each_prompt_has_an_image_of_its_own():
    urls = drawn(14, seed=0) + drawn(7, seed=1)
    assert len(set(urls)) == 21
    assert {open_image(url).size for url in urls} == {IMAGE_SIZE}


def test_the_seed_decides_the_prompts_whatever_the_users_style():
    with matplotlib.rc_context({"savefig.dpi": 50, "font.size": 20}):
        styled = list(image_prompts(7, seed=0))
        assert matplotlib.rcParams["font.size"] == 20
    assert styled == list(image_prompts(7, seed=0))


def test_a_target_that_takes_no_images_is_refused(run):
    assert run("data.own_images=0.5").refused("takes no images", "data.own_images").ran == []


def test_the_shares_cannot_exceed_the_whole(run):
    run("data.own_images=0.8", "data.own_documents=0.3").refused("add up to over 1")


def prepared(tmp_path, *overrides):
    target = tmp_path / "llava"
    options = [f"target.path={target if target.exists() else llava(target)}", "data.own_prompts=20"]
    return in_process(tmp_path, "+experiment=debug", "until=prepare", *options, *overrides)


def test_that_share_of_the_prompts_has_an_image(tmp_path):
    metrics = prepared(tmp_path, "data.own_images=0.25").ok().metrics("prepare")
    assert (metrics["rows"], metrics["image_rows"]) == (20, 5)
    prepared(tmp_path, "data.own_images=0.25", "data.images=skip").refused("data.own_images=null")


def test_with_images_alone_the_target_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "load_model", None)
    metrics = prepared(tmp_path, "data.own_images=1").ok().metrics("prepare")
    assert (metrics["image_rows"], metrics["duplicate_rows"]) == (20, 0)


def test_a_data_set_replaces_them(tmp_path):
    rows = f"data.path={write_lines(tmp_path / 'rows.jsonl', questions(30))}"
    assert prepared(tmp_path, rows).ok().ran == ["prepare"]
    assert prepared(tmp_path, rows, "data.own_images=1").ok().ran == []
