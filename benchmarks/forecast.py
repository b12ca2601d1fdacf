"""Fit the forecast's constants to published measurements, and test it on sources that it never saw.

    python benchmarks/forecast.py

speedups.csv has the measurements, each with its source. Each source is left out in turn, and is
forecast with constants that are fitted to the others.
"""

import argparse
import csv
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from specflow.base.acceptance import length_with
from specflow.base.devices import GPUS
from specflow.drafts.builtin import METHODS
from specflow.evaluation.roofline import ERROR_RANGE, Constants, Roofline, Traffic
from specflow.target.config import Target

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 128}
_QWEN = _LLAMA | {"model_type": "qwen3", "vocab_size": 151936}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# From each target's config.json, by a part of its name: `_SIZES`, and the other keys.
TARGETS = {
    "Llama-3.1-8B": ((32, 4096, 14336, 32), _LLAMA),
    "Llama-3.3-70B": ((80, 8192, 28672, 64), _LLAMA),
    "Qwen3-4B": ((36, 2560, 9728, 32), _QWEN | {"tie_word_embeddings": True}),
    "Qwen3-8B": ((36, 4096, 12288, 32), _QWEN),
    "Qwen3-32B": ((64, 5120, 25600, 64), _QWEN),
    "30B-A3B": ((48, 2048, 6144, 32), _QWEN | _EXPERTS | {"num_key_value_heads": 4}),
}
_GPU_NAMES = {"A100-80GB": "a100", "RTX5090": "rtx-5090"}
# The fit starts from round guesses, and stays near them where the rows say little.
_START, _START_WEIGHT = Constants(0.9, 0.6, 4e-5, 2e-4, 0.8), 0.03
_SGLANG_WEIGHT = 0.3  # of a row, since the forecast is for vLLM
_BASELINE_WEIGHT = 0.5  # of the error in tokens/s, beside that of the speed-up


def write_target(folder: Path, name: str) -> Path:
    sizes, others = next(value for part, value in TARGETS.items() if part in name)
    config = {"tie_word_embeddings": False, **dict(zip(_SIZES, sizes, strict=True)), **others}
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(config))
    return folder / name


@dataclass
class Row:
    """One published measurement, and the model of its target, draft and GPU."""

    cells: dict[str, str]
    roofline: Roofline

    def number(self, column: str) -> float:
        return float(self.cells[column] or "nan")

    def ratios(self, constants: Constants) -> tuple[float, float]:
        """Return measured over modelled, for the speed-up and for the tokens/s without a draft."""
        self.roofline.constants, load = constants, int(self.cells["concurrency"])
        draft = int(self.cells["draft_tokens"]), self.number("acceptance_length")
        return (
            self.number("speedup") / self.roofline.speedup(load, *draft),
            self.number("baseline_tokens_per_s") / self.roofline.tokens_per_second(load),
        )


def read_rows() -> list[Row]:
    """Where a source is silent, its draft has the usual shape, and its traffic the default."""
    with Path(__file__).with_name("speedups.csv").open() as file:
        table = list(csv.DictReader(file))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for cells in table:
            vllm_args = {"tensor_parallel_size": int(cells["gpus"] or 1)}
            if cells["weights_dtype"] == "fp8":
                vllm_args["quantization"] = "fp8"
            path = str(write_target(Path(folder), cells["target"]))
            target = Target(path=path, device="cuda", vllm_args=vllm_args)
            kind = cells["draft_kind"]
            method = METHODS["eagle3" if "eagle" in kind else kind](
                num_layers=int(cells["draft_layers"] or (1 if "eagle" in kind else 5)),
                vocab_size=int(cells["draft_vocab"] or 32000 * (kind == "eagle3")) or None,
            )
            device = GPUS[_GPU_NAMES.get(cells["gpu"], cells["gpu"].lower())]
            lengths = {name: cells[name] for name in ("prompt_tokens", "reply_tokens")}
            traffic = Traffic(**{name: float(value) for name, value in lengths.items() if value})
            rows.append(Row(cells, Roofline(target, method, device, traffic)))
    return rows


def fit(rows: list[Row]) -> Constants:
    """Fit in logarithms, with a loss that an outlier does not dominate."""
    start = np.log(_START)
    weights = np.array([[1 if row.cells["engine"] == "vllm" else _SGLANG_WEIGHT] for row in rows])
    weights = weights * [1, _BASELINE_WEIGHT]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        errors = np.log([row.ratios(Constants(*np.exp(logarithms))) for row in rows])
        return np.append(weights * np.nan_to_num(errors), _START_WEIGHT * (logarithms - start))

    solution = least_squares(residuals, start, bounds=(-20, 0), loss="soft_l1", f_scale=0.1)
    return Constants(*np.exp(solution.x))


def held_out_ratios(rows: list[Row]) -> np.ndarray:
    """Return each row's `ratios`, with constants that are fitted to the other sources."""
    constants = {
        source: fit([row for row in rows if row.cells["source_url"] != source])
        for source in {row.cells["source_url"] for row in rows}
    }
    return np.array([row.ratios(constants[row.cells["source_url"]]) for row in rows])


def extrapolation_errors(rows: list[Row]) -> list[float]:
    """Predict each acceptance length from the same draft's shortest, where a source has several."""
    drafts: dict[tuple[str, ...], dict[int, float]] = {}
    for row in rows:
        key = tuple(row.cells[name] for name in ("source_url", "target", "weights_dtype"))
        drafts.setdefault(key, {})[int(row.cells["draft_tokens"])] = row.number("acceptance_length")
    return [
        length_with(tokens, {min(known): known[min(known)]}) / known[tokens] - 1
        for known in drafts.values()
        for tokens in sorted(known)[1:]
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = read_rows()
    print("Fitted to all sources:", {name: f"{x:.2g}" for name, x in fit(rows)._asdict().items()})
    speedups, baselines = held_out_ratios(rows).T
    in_vllm = np.array([row.cells["engine"] == "vllm" for row in rows])
    for name, ratios in [
        ("speed-up, vLLM's rows", speedups[in_vllm]),
        ("speed-up, all rows", speedups),
        ("tokens/s without a draft, vLLM's rows", baselines[in_vllm & ~np.isnan(baselines)]),
    ]:
        median, ninetieth = np.percentile(abs(1 / ratios - 1), [50, 90])
        print(f"Error of the {name} ({len(ratios)}): median {median:.1%}, 90% {ninetieth:.1%}")

    low, high = np.percentile(speedups, [5, 95])
    print(f"The range: {low:.2f}x to {high:.2f}x of the forecast")
    is_held = (ERROR_RANGE[0] <= speedups) & (speedups <= ERROR_RANGE[1])
    print(f"The range in use holds {is_held.sum()} rows, and {is_held[in_vllm].sum()} of vLLM's")
    sources, held = np.array([row.cells["source_url"] for row in rows]), 0
    for source, ratio in zip(sources, speedups, strict=True):
        low, high = np.percentile(speedups[sources != source], [5, 95])
        held += low <= ratio <= high
    print(f"A range from the other sources' errors alone holds {held} rows")
    errors = " ".join(f"{error:+.1%}" for error in extrapolation_errors(rows))
    print(f"Errors of the acceptance length at another draft length: {errors}")


if __name__ == "__main__":
    main()
