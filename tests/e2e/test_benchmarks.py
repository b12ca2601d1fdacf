"""Each benchmark still runs, at a toy size. What it then measures means nothing."""

import os
import re
import runpy
import subprocess
import sys

import pytest

from specflow.base.images import open_image
from tests.images.targets import llava, picture
from tests.support import ROOT, questions, sample_of, write_lines

BENCHMARKS = ROOT / "benchmarks"
TOY_ARGUMENTS = {
    "algorithms": "",
    "decoder": "--prompts 2 --tokens 8",
    "decoding": "rows.jsonl --parts torch large --every 15 --tokens 8",
    "demo": "unseen --prompts prompts.jsonl",
    "forecast": "",
    "generation": "rows.jsonl --rows 4 --batches 2 --tokens 8",
    "grammars": "--prompts 2 --tokens 8",
    "images": "photographs long.jsonl data.max_samples=20 target.path=llava "
    "target.image_options=null generate.max_new_tokens=8 --images 2 --text-rows 20",
    "long_context": "{draft} rows.jsonl rows.jsonl --target builtin:tiny --lengths 0 200 "
    "--every 10 --tokens 16",
    "maintain": "recording {served} prompts.jsonl --target builtin:tiny --batches 2 --tokens 4",
    "recipe": "race",
    "scale": "--rows 30",
    "training": "",
}
NAMES = sorted({script.stem for script in BENCHMARKS.glob("*.py")} - {"common", "contests"})


@pytest.mark.parametrize("name", NAMES)
def test_it_imports_and_explains_itself(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
    assert f"benchmarks/{name}.py" in "".join(capsys.readouterr().out.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the benchmarks find each other's drafts in its store."""
    folder = tmp_path_factory.mktemp("benchmarks")
    write_lines(folder / "rows.jsonl", questions(30))
    rows = [{"prompt": f"{number}?", "category": "gsm8k"} for number in range(150)]
    write_lines(folder / "prompts.jsonl", rows)
    write_lines(folder / "long.jsonl", [{"prompt": f"{number} " * 150} for number in range(30)])
    llava(folder / "llava")
    (folder / "photographs").mkdir()
    for seed in range(2):
        open_image(picture(seed)).save(folder / "photographs" / f"{seed}.png")
    return folder


@pytest.mark.parametrize("name", sample_of(list(TOY_ARGUMENTS), in_full=["decoder"]))
def test_it_prints_a_ratio(name, folder, debug_run):
    draft, served = debug_run.path("train") / "draft", debug_run.path("convert") / "speculators"
    arguments = TOY_ARGUMENTS[name].format(draft=draft, served=served)
    command = [sys.executable, BENCHMARKS / f"{name}.py", *arguments.split()]
    environment = os.environ | {"SPECFLOW_BENCHMARK_TOY": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"\d\.\d+x", done.stdout), done.stdout


def test_every_table_has_a_place_and_every_place_a_table():
    tables = runpy.run_path(str(BENCHMARKS / "tables.py"))
    readme, performance = (page.read_text() for page in tables["PAGES"])
    names = {"machine", *tables["COMMANDS"]}
    assert {name for _, name, _ in tables["BLOCK"].findall(readme + performance)} == names
    stand_ins = {name: f"The table of {name}.\n" for name in names}
    for page in readme, performance:
        written = tables["with_tables"](page, stand_ins)
        assert "The table of vllm." in written
        assert tables["with_tables"](written, stand_ins) == written
        assert not re.search(r"\d\.\d\dx", written), "a measured ratio stands outside the tables"
