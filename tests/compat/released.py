"""What the compatibility tests and the recorder share. It uses only specflow's public surface."""

import inspect
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import yaml

FOLDER = Path(__file__).parent
RELEASES = ["081a037", "66dadaf"]
COMMIT = "1" * 40  # of every hub model and data set
# A run with few and short samples, so that what it stores is small enough to commit.
SMALL_RUN = [
    "+experiment=debug",
    "data.own_prompts=12",
    "generate.max_new_tokens=12",
    "generate.storage=bfloat16",
    "train.batch_tokens=256",
    "train.epochs=10",
    "trainer.log_every=1",
]
NARROW_DRAFT = "draft.intermediate_size=16"
PROMPT = "What is a draft?"
# Layers, hidden size and vocabulary of the experiments' targets.
HUB_TARGETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (30, 576, 49152),
    "meta-llama/Llama-3.1-8B-Instruct": (32, 4096, 128256),
    "meta-llama/Llama-3.3-70B-Instruct": (80, 8192, 128256),
    "Qwen/Qwen3-8B": (36, 4096, 151936),
}


def specflow(folder, *overrides, env=None):
    """Run a job in `folder`, and return its results.json."""
    run_folder = Path(folder) / f"run-{uuid.uuid4().hex[:8]}"
    command = [sys.executable, "-m", "specflow", *overrides, "logger=csv"]
    command.append(f"hydra.run.dir={run_folder}")
    subprocess.run(command, cwd=folder, env=os.environ | (env or {}), timeout=900)
    return json.loads((run_folder / "results.json").read_text())


def recorded(release):
    return json.loads((FOLDER / release / "recorded.json").read_text())


def offline_hub(folder):
    """The environment for a hub cache that holds only the targets' sizes."""
    cache = Path(folder) / "hub"
    for name, (layers, hidden, vocabulary) in HUB_TARGETS.items():
        snapshot = cache / f"models--{name.replace('/', '--')}" / "snapshots" / COMMIT
        snapshot.mkdir(parents=True, exist_ok=True)
        sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
        (snapshot / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def stage_keys(folder, overrides):
    """The keys of a dry run, for the stages that are worth keeping."""
    (Path(folder) / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    pinned = [f"target.revision='{COMMIT}'", f"data.revision='{COMMIT}'", "dry_run=true"]
    stages = specflow(folder, *overrides, *pinned, env=offline_hub(folder))["stages"]
    return {name: stages[name]["key"] for name in ("prepare", "generate", "train") if stages}


def config_keys(*overrides):
    """Every dotted key that `--cfg job` prints."""

    def dotted(values, prefix):
        for name, value in values.items():
            if isinstance(value, dict) and value:
                yield from dotted(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}"

    command = [sys.executable, "-m", "specflow", *overrides, "--cfg", "job"]
    printed = subprocess.check_output(command, text=True)
    targets = re.findall(r"_target_: ([\w.]+)", printed)
    return sorted(dotted(yaml.safe_load(printed), "")), sorted(set(targets))


def parameters(function):
    """Each parameter's name, kind and default."""
    return [
        [
            name,
            parameter.kind.name,
            None if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def public_signatures():
    """Of each name in `specflow.__all__`, and of the methods that specflow gives its classes."""
    import specflow

    signatures = {}
    for name in specflow.__all__:
        public = getattr(specflow, name)
        if not (inspect.isclass(public) and issubclass(public, Exception)):
            signatures[name] = parameters(public)
        bases = public.__mro__ if inspect.isclass(public) else []
        for base in (base for base in bases if base.__module__.startswith("specflow")):
            for member in (member for member in vars(base) if not member.startswith("_")):
                value = getattr(public, member, None)
                if inspect.isroutine(value) or isinstance(value, property):
                    signatures[f"{name}.{member}"] = parameters(getattr(value, "fget", value))
    return signatures
