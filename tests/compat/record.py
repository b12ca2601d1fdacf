"""Record what a release stores and offers, for the tests beside this file.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/compat/record.py FOLDER

A release's folder is written once, and never edited.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import released

WORK = Path("/tmp/specflow-release")  # a fixed name, as drafts record their target's path
KEYED_RUNS = [
    "+experiment=debug",
    "+experiment=debug data.path=prompts.jsonl generate.mode=online train.loss=lk seed=3",
    "+experiment=smollm2_eagle3",
    "+experiment=smollm2_json draft=peagle",
    "+experiment=smollm2_eagle3_hour data.path=prompts.jsonl draft=eagle3_1 engine=openvino",
    "+experiment=llama3_eagle3",
    "+experiment=llama3_70b_eagle3",
    "+experiment=qwen3_eagle3",
    "+experiment=qwen3_dflash",
]
GROUP_CHOICES = [
    "draft=eagle3 engine=auto logger=wandb",
    "draft=dflash engine=torch logger=csv",
    "draft=peagle engine=vllm",
    "draft=mtp engine=openvino",
    "draft=model engine=llamacpp",
    "draft=ngram",
]


def record_surface(checkout):
    keys, targets = {}, set()
    for choices in GROUP_CHOICES:
        keys[choices], named = released.config_keys(*choices.split())
        targets.update(named)
    for path in [*checkout.glob("conf/**/*.yaml"), *checkout.glob("pipelines/*.yaml")]:
        targets.update(re.findall(r"_target_: (specflow[\w.]+)", path.read_text()))
    options = [path.relative_to(checkout / "conf") for path in checkout.glob("conf/*/*.yaml")]
    return {
        "stage_keys": {run: released.stage_keys(WORK, run.split()) for run in KEYED_RUNS},
        "config_keys": keys,
        "options": sorted(str(path.with_suffix("")) for path in options),
        "targets": sorted(targets),
        "signatures": released.public_signatures(),
    }


def record_stopped_run(destination):
    """A store with states and the checkpoint of a run that was stopped, and that run's end."""
    run = [*released.SMALL_RUN, released.NARROW_DRAFT]
    command = [sys.executable, "-m", "specflow", *run, "logger=csv", "store=stopped"]
    with subprocess.Popen(command, cwd=WORK) as process:
        while not any(WORK.glob("stopped/train/*/checkpoints/*.ckpt")):
            time.sleep(0.001)
        process.send_signal(signal.SIGTERM)
    *older, checkpoint = sorted(WORK.glob("stopped/train/*/checkpoints/*.ckpt"))
    for path in older:
        path.unlink()
    transient = shutil.ignore_patterns("*.lock", "*.used", "*.claim", "locks")
    shutil.copytree(WORK / "stopped", destination / "store", ignore=transient)
    results = released.specflow(WORK, *run, "convert.formats=[speculators,sglang,specflow]")
    history = Path(results["stages"]["train"]["path"]) / "history.jsonl"
    points = map(json.loads, history.read_text().splitlines())
    return {
        "checkpoint_step": int(checkpoint.stem.split("-")[1]),
        "losses": [point["values"]["loss"] for point in points],
        "results": results,
    }


def record_drafts(destination, eagle3_results):
    """Drafts in each format that specflow both writes and reads, and how each decodes."""
    import mtp_targets

    import specflow

    def converted(*overrides):
        results = released.specflow(WORK, *released.SMALL_RUN, *overrides, "until=convert")
        return Path(results["stages"]["convert"]["path"])

    eagle3 = Path(eagle3_results["stages"]["convert"]["path"])
    folders = {f"eagle3-{name}": eagle3 / name for name in ("speculators", "sglang", "specflow")}
    for name in ("dflash", "dflash2", "dspark", "peagle"):
        small = [f"draft={name}", released.NARROW_DRAFT, "draft.num_layers=1"]
        folders[f"{name}-speculators"] = converted(*small) / "speculators"
    (tiny,) = WORK.glob("cache/specflow/tiny-target-*")
    mtp_targets.KINDS["mimo"][1].update(hidden_size=32, head_dim=8, intermediate_size=16)
    mimo = mtp_targets.make_mtp_target("mimo", WORK / "mimo", tiny)
    mtp = converted("draft=mtp", f"target.path={mimo}")
    folders["mtp-stitched"] = mtp / "stitched"
    completions = {}
    for name, folder in folders.items():
        copy = shutil.copytree(folder, destination / "drafts" / name)
        speculator = specflow.load(
            copy if name == "mtp-stitched" else "builtin:tiny", copy, num_draft_tokens=3
        )
        completion = speculator.generate(released.PROMPT, max_new_tokens=200)
        completions[name] = {
            "text": completion.text,
            "acceptance_length": completion.acceptance_length,
        }
    return completions


def main(destination):
    WORK.mkdir()
    os.chdir(WORK)
    os.environ["XDG_CACHE_HOME"] = str(WORK / "cache")
    import specflow

    checkout = Path(specflow.__file__).parent.parent
    sys.path.append(str(checkout / "tests" / "drafts"))
    for example in checkout.glob("examples/own_*"):
        shutil.copytree(example, destination / "examples" / example.name)
    recorded = record_surface(checkout) | record_stopped_run(destination)
    recorded["completions"] = record_drafts(destination, recorded["results"])
    (destination / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
