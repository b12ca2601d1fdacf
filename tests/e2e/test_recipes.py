"""The GPU experiments' recipe for long runs."""

from collections import Counter

import pytest
from omegaconf import OmegaConf

from tests.support import chat, compose, in_process, read_lines, write_lines

EAGLE3 = ["llama3_eagle3", "llama3_70b_eagle3", "qwen3_eagle3", "qwen3_vl_eagle3"]
DSPARK = ["llama3_dspark", "qwen3_dspark"]


@pytest.mark.parametrize("experiment", [*EAGLE3, *DSPARK, "qwen3_dflash"])
def test_a_full_experiment_has_the_recipe_for_long_runs(experiment):
    config = compose(f"+experiment={experiment}")
    assert (config.train.momentum, config.train.weight_decay) == (0.95, 0.1)
    data = "llava_instruct" if experiment == "qwen3_vl_eagle3" else "chat_code_maths"
    assert config.data.path == compose(f"data={data}").data.path
    assert config.draft.get("norm_output", False) == (experiment in EAGLE3)
    assert (config.draft.vocab_size is None) == (experiment in DSPARK)


def test_the_quick_one_keeps_the_defaults():
    quick, default = compose("+experiment=llama3_eagle3_quick"), compose("data=ultrachat")
    assert (quick.draft, quick.data.path) == (default.draft, default.data.path)
    for name in ("momentum", "weight_decay"):
        assert quick.train[name] == default.train[name]


def test_the_mix_reads_each_sources_columns_in_its_share(tmp_path):
    row_makers = [
        lambda n: chat(f"chat {n}", "Yes.", prompt=f"chat {n}", prompt_id=str(n)),
        lambda n: {"instruction": f"code {n}", "response": "pass"},
        lambda n: {"question": f"maths {n}", "answer": "Seven."},
    ]
    sources = OmegaConf.to_object(compose("data=chat_code_maths").data.path)
    entries = []
    for index, (source, make_row) in enumerate(zip(sources, row_makers, strict=True)):
        file = write_lines(tmp_path / f"{index}.jsonl", map(make_row, range(400)))
        entries.append(f"{{path:{file},weight:{source['weight']}}}")
    mix = [f"data.path=[{','.join(entries)}]", "data.max_samples=400", "until=prepare"]
    rows = read_lines(
        in_process(tmp_path, "+experiment=debug", *mix).ok().path("prepare") / "train.jsonl"
    )
    kinds = Counter(row["messages"][0]["content"].split()[0] for row in rows)
    shares = {kind: count / len(rows) for kind, count in kinds.items()}
    assert shares == pytest.approx({"chat": 0.5, "code": 0.25, "maths": 0.25}, abs=0.06)
