"""The plan counts image tokens, the vision tower and the images' bytes."""

import io
import json
import shutil
from importlib.util import find_spec

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from specflow.base.devices import GPUS
from specflow.base.images import data_url
from specflow.drafts.eagle3.config import Eagle3
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.planning.workload import TokenCounter
from specflow.target.config import Target
from specflow.target.shape import read_tower
from specflow.target.size import loaded_bytes, saved_bytes, tower_bytes
from tests.images.targets import TORCHVISION_ENV, llava, qwen3_vl, write_rows
from tests.planning.test_plan import size_of
from tests.support import chat, cli, in_process, write_lines
from tests.target_configs import write_config

ON_AN_H100 = ["+experiment=qwen3_vl_eagle3", "dry_run=true", "plan.gpu=h100", "plan.rows=200000"]


def png(size):
    content = io.BytesIO()
    Image.new("RGB", size).save(content, "PNG")
    return content.getvalue()


def plan_of(run):
    return json.loads((run.ok().folder / "plan.json").read_text())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen3-VL-8B's config, with a tiny model's tokenizer and processor, and no weights."""
    folder = write_config(tmp_path_factory.mktemp("large") / "target", "qwen3_vl_8b")
    ignored = shutil.ignore_patterns("config.json", "*.safetensors")
    shutil.copytree(qwen3_vl(folder.parent / "tiny"), folder, ignore=ignored, dirs_exist_ok=True)
    return folder


@pytest.fixture
def photographs(tmp_path):
    """Rows with the columns of the experiment's data set, and images beyond its cap."""
    image = {"type": "image", "index": 0, "text": None}
    rows = [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": f"Why {n}?"}, image]},
                {"role": "assistant", "content": [{"type": "text", "text": "So."}]},
            ],
            "images": [{"bytes": png((2000, 2000)), "path": None}],
        }
        for n in range(4)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def test_the_towers_flops_are_those_that_torch_counts(tmp_path):
    sizes = {"hidden_size": 768, "image_size": 512, "patch_size": 16}  # SmolVLM-256M's
    folder = write_config(tmp_path / "target", "small", vision_config=sizes)
    config = hf.Idefics3VisionConfig(**sizes, num_attention_heads=12, attn_implementation="eager")
    model = hf.Idefics3VisionTransformer._from_config(config).to("meta")
    with FlopCounterMode(display=False) as counted:
        model.encoder(torch.empty(5, 32 * 32, 768, device="meta"))  # five tiles
    planned = read_tower(Target(path=str(folder))).flops(pixel_values=5 * 3 * 512 * 512)
    assert planned == pytest.approx(counted.get_total_flops(), rel=0.01)


def test_the_towers_weights_are_those_of_the_real_model(large):
    target = Target(path=str(large), dtype="bfloat16")
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(target.full_config())
    tower, whole = 2 * model.model.visual.num_parameters(), 2 * model.num_parameters()
    assert tower_bytes(target) == pytest.approx(tower, rel=0.02)
    assert saved_bytes(target) == pytest.approx(whole, rel=0.002)
    assert loaded_bytes(target, in_vllm=True) == pytest.approx(whole - tower, rel=0.002)


def test_the_forecast_has_the_tower_only_for_images(large):
    text, images = (
        Roofline(Target(path=str(large)), Eagle3(), GPUS["h100"], Traffic(tower_flops=flops))
        for flops in (0, 5e12)
    )
    assert images.capacity(has_draft=True) < text.capacity(has_draft=True)
    assert images.speedup(16, 3, 2.5) < text.speedup(16, 3, 2.5)


def test_images_of_any_number_of_sizes_are_counted(small):
    counter = TokenCounter(Target(path=str(small)))
    costs = [counter.count_image(data_url(png((40 + n, 40)))) for n in range(50)]
    assert {cost.tokens for cost in costs} == {16}
    assert len({cost.tower_flops for cost in costs}) == 1


def test_the_gpu_experiment_counts_its_capped_images(tmp_path, large, photographs):
    text = write_lines(tmp_path / "text.jsonl", [chat(f"Why {n}?", "So.") for n in range(4)])
    options = [*ON_AN_H100, f"target.path={large}"]
    plain = plan_of(in_process(tmp_path, *options, f"data.path={text}"))
    run = cli(tmp_path, *options, f"data.path={photographs}", env=TORCHVISION_ENV)
    planned = plan_of(run)
    assert "about 1,024 image tokens" in " ".join(run.output.split())
    assert "image" not in " ".join(plain["assumptions"])

    def added(stage, figure):
        return planned["stages"][stage][figure] - plain["stages"][stage][figure]

    # In each of four epochs, an image takes 5.5 TFLOP in the tower, and 14 GFLOP for each token.
    assert 1 < added("train", "flops") / (4 * 200_000 * (5.5e12 + 1024 * 14e9)) < 1.2
    assert added("generate", "hours") > 200_000 * (5.5e12 + 1024 * 14e9) / 495e12 / 3600
    assert added("evaluate", "hours") > 0
    assert added("evaluate", "gpu_memory_gb") > 1.1  # the tower
    for stage in ("prepare", "generate"):
        assert added(stage, "disk_gb") * 1e9 > 2 * 200_000 * len(data_url(png((2000, 2000))))
    assert planned["stages"]["train"]["gpu_memory_gb"] < 40


@pytest.mark.skipif(find_spec("torchvision"), reason="torchvision is installed")
def test_without_torchvision_the_plan_names_it(tmp_path, large, photographs):
    run = in_process(tmp_path, *ON_AN_H100, f"target.path={large}", f"data.path={photographs}")
    run.refused("image processor", "orchvision")


def test_the_cpu_experiment_counts_the_images_that_it_draws(tmp_path, small):
    options = ["+experiment=smolvlm_eagle3", f"target.path={small}", "target.image_options=null"]
    planned = plan_of(in_process(tmp_path, *options, "dry_run=true"))
    assert "such a prompt has about 16 image tokens" in " ".join(planned["assumptions"])
    assert planned["stages"]["prepare"]["engine_starts"] == 0
    assert planned["stages"]["prepare"]["disk_gb"] * 1e9 > 2 * 330 * 25e3


@pytest.mark.parametrize("drawn", [True, False])
def test_the_disk_estimate_is_near_a_real_runs(tmp_path, small, drawn):
    data = "data.own_images=1" if drawn else f"data.path={write_rows(tmp_path / 'rows.jsonl', 28)}"
    options = [f"target.path={small}", data, "data.max_samples=28", "until=generate"]
    run = in_process(tmp_path, "+experiment=debug", *options)
    for name, estimate in plan_of(run)["stages"].items():
        assert 1 <= estimate["disk_gb"] * 1e9 / size_of(run.path(name)) < 2.5, name
