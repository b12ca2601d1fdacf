"""The files of a `generate` artifact: tokens, loss masks and hidden states, shard by shard.

    shards/NAME.json             written last: what the shard holds, and its files' sizes
    chats/NAME.jsonl             the chats with their replies, in a form that data.path reads
    tokens/NAME.safetensors      tokens [N], mask [N], lengths [samples]; for replies under a
                                 grammar, grammars (UTF-8 bytes) and grammar_spans [samples, 2]
    states/NAME-K.safetensors    states [n, layers + 1, H] of a run of samples; in fp8, with
                                 scales [n, layers + 1, 1] to multiply them by

A sample of T tokens has T - 1 states: nothing is predicted from its last token.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specflow.base.errors import UserError
from specflow.base.files import atomic
from specflow.base.transfers import host_buffer
from specflow.data.template import Sample

FORMAT = 1
FILE_TOKENS = 16384  # about this many go in a file of states
StoredTensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: dict[str, Tensor], about: Any) -> None:
    with atomic(path) as temporary:
        header = json.dumps({"format": FORMAT, **about}, sort_keys=True)
        save_file(tensors, temporary, metadata={"specflow": header})


def read_about(path: Path) -> dict[str, Any] | None:
    """What `save_tensors` noted; None if the file is missing or not whole."""
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()["specflow"]))
    except (FileNotFoundError, SafetensorError):
        return None


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Delete it and run the same command again to rebuild it."
        ) from None


def save_samples(path: Path, samples: Sequence[Sample], about: dict[str, Any]) -> None:
    tensors = {
        "tokens": torch.tensor(list(chain(*(s.tokens for s in samples))), dtype=torch.int32),
        "mask": torch.tensor(list(chain(*(s.mask for s in samples))), dtype=torch.bool),
        "lengths": torch.tensor([len(s.tokens) for s in samples], dtype=torch.int32),
    }
    if texts := dict.fromkeys(s.grammar.encode() for s in samples if s.grammar):
        ends = dict(zip(texts, accumulate(map(len, texts)), strict=True)) | {b"": 0}
        own = [(s.grammar or "").encode() for s in samples]
        tensors["grammars"] = torch.frombuffer(bytearray(b"".join(texts)), dtype=torch.uint8)
        tensors["grammar_spans"] = torch.tensor([[ends[t] - len(t), ends[t]] for t in own])
    save_tensors(path, tensors, about)


def load_grammar(path: Path, sample: int) -> str | None:
    with open_shard(path) as file:
        if "grammars" not in file.keys():  # noqa: SIM118 - it is not a mapping
            return None
        start, end = file.get_slice("grammar_spans")[sample].tolist()
        return file.get_slice("grammars")[start:end].numpy().tobytes().decode() if end else None


def load_samples(path: Path) -> list[Sample]:
    with open_shard(path) as file:
        lengths = file.get_tensor("lengths").tolist()
        if not lengths:
            return []
        tokens, masks = (file.get_tensor(name).split(lengths) for name in ("tokens", "mask"))
        return [Sample(t.tolist(), m.tolist()) for t, m in zip(tokens, masks, strict=True)]


def file_runs(lengths: Sequence[int]) -> list[range]:
    """Which samples of a shard share a file of states."""
    runs, start, total = [], 0, 0
    for index, length in enumerate(lengths):
        total += length
        if total >= FILE_TOKENS or index == len(lengths) - 1:
            runs.append(range(start, index + 1))
            start, total = index + 1, 0
    return runs


def encode_states(states: Tensor, dtype: str) -> StoredTensors:
    """States as they are stored. `auto` keeps the dtype that the target computed them in."""
    if dtype != "fp8":
        return {"states": states if dtype == "auto" else states.to(getattr(torch, dtype))}
    # A scale for each token and layer, as their sizes differ a thousandfold.
    largest = states.abs().amax(-1, keepdim=True).float().clamp(min=1e-20)
    scales = largest / torch.finfo(torch.float8_e4m3fn).max
    return {"states": (states / scales).to(torch.float8_e4m3fn), "scales": scales}


def decode_states(stored: StoredTensors) -> Tensor:
    if "scales" in stored:
        return (stored["states"].float() * stored["scales"]).bfloat16()
    return stored["states"]


def load_stored(path: Path, start: int = 0, stop: int | None = None) -> StoredTensors:
    """Some tokens' states as they are stored. The file stays mapped while they are held."""
    with open_shard(path) as file:
        names = file.keys()
        return {name: file.get_slice(name)[start:stop] for name in names}


def join_states(samples: Sequence[StoredTensors], gap: int = 0) -> StoredTensors:
    """Copy the samples' states end to end, with `gap` rows of zeros after each."""
    joined = {}
    for name, first in samples[0].items():
        sizes = [len(sample[name]) + gap for sample in samples]
        joined[name] = host_buffer((sum(sizes), *first.shape[1:]), first.dtype)
        for rows, sample in zip(joined[name].split(sizes), samples, strict=True):
            rows[: len(rows) - gap].copy_(sample[name])
            rows[len(rows) - gap :].zero_()
    return joined


def check_length(tokens: Sequence[int], stored: StoredTensors) -> None:
    if len(stored["states"]) != len(tokens):
        raise UserError(
            "The backend's hidden states differ in length from the tokens. Turn off any prefix "
            "caching in target.vllm_args, or use generate.backend=transformers."
        )
