"""Measure every figure of the README and of docs/performance.md, and write their tables.

    python benchmarks/tables.py mt_bench.jsonl prompts.jsonl

`make benchmark` runs this. It needs a machine that does nothing else. A page takes a table between
the lines `<!-- benchmark: NAME -->` and `<!-- end -->`. The pages are written only once all the
tables have been measured, so that they never mix two runs.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from specflow.base.hardware import cores
from specflow.engines.vllm.versions import installed_version

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
BLOCK = re.compile(r"(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# In their order, as later ones find the demo's draft in the store.
COMMANDS = {
    "forecast": "demo.py forecast",
    "stages": "demo.py stages store={store}",
    "vllm": "demo.py vllm store={store}",
    "unseen": "demo.py unseen store={store} --prompts {mt_bench}",
    "decoding": "decoding.py {mt_bench} store={store}",
    "refresh": "demo.py refresh store={store} --prompts {prompts}",
    "generation": "generation.py {prompts}",
    "recipe": "recipe.py race store={store}",
    "step": "training.py",
    "shared": "demo.py shared",
    "scale": "scale.py",
}


def machine() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    hardware = f"{cores()} cores ({name})"
    libraries = f"torch {torch.__version__} and vLLM {installed_version()}"
    return f"All figures on this page are from one run on {hardware}, with {libraries}.\n"


def with_tables(page: str, tables: dict[str, str]) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}\n{tables[block[2]]}\n{block[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mt_bench", help="MT-Bench's question.jsonl")
    parser.add_argument("prompts", help="rows with a `prompt` and a `category`, some of it gsm8k")
    files = vars(parser.parse_args())
    for file in files.values():
        if not Path(file).is_file():
            parser.error(f"{file} is not a file")

    tables = {"machine": machine()}
    with tempfile.TemporaryDirectory() as store:
        for name, command in COMMANDS.items():
            script, *arguments = (word.format(store=store, **files) for word in command.split())
            words = [sys.executable, ROOT / "benchmarks" / script, *arguments]
            output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
            tables[name] = output[re.search(r"^(\||```)", output, re.MULTILINE).start() :]
            print(f"{name}:\n{tables[name]}", flush=True)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), tables))


if __name__ == "__main__":
    main()
