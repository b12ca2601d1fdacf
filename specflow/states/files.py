"""Write and read the files of a `generate` artifact: tokens, loss masks and hidden states.

The data is cut into shards, and each shard has these files:

    shards/NAME.json             written last: what the shard holds, and its files' sizes
    chats/NAME.jsonl             the chats with their replies, in a form that data.path reads
    tokens/NAME.safetensors      tokens [N], mask [N], lengths [samples]; for replies under a
                                 grammar, grammars (UTF-8 bytes) and grammar_spans [samples, 2];
                                 likewise images and image_spans, as JSON lists of `PromptImage`
    states/NAME-K.safetensors    states [n, layers + 1, H] of consecutive samples; in fp8, with
                                 scales [n, layers + 1, 1] to multiply them by

A sample of T tokens has T - 1 states: nothing is predicted from its last token.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specflow.base.decode_requests import Images, PromptImage
from specflow.base.errors import UserError
from specflow.base.files import atomic
from specflow.base.transfers import host_buffer
from specflow.chat.transcript import Sample

FORMAT = 1
FILE_TOKENS = 16384  # a file of states is closed once its samples have this many tokens

# Hidden states in the form that they have on disk: "states", and in fp8 also "scales".
StoredTensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: dict[str, Tensor], about: Any) -> None:
    """Write a safetensors file atomically, with the dict `about` as JSON in its header."""
    with atomic(path) as temporary:
        header = json.dumps({"format": FORMAT, **about}, sort_keys=True)
        save_file(tensors, temporary, metadata={"specflow": header})


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return the dict that `save_tensors` put in the header; None for a missing or damaged file."""
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()["specflow"]))
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    """Open one of a shard's safetensors files. If it is damaged, tell the user what to do."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Delete it and run the same command again to rebuild it."
        ) from None


def save_samples(path: Path, samples: Sequence[Sample], about: dict[str, Any]) -> None:
    """Write a shard's tokens file."""
    tokens = list(chain.from_iterable(sample.tokens for sample in samples))
    mask = list(chain.from_iterable(sample.mask for sample in samples))
    tensors = {
        "tokens": torch.tensor(tokens, dtype=torch.int32),
        "mask": torch.tensor(mask, dtype=torch.bool),
        "lengths": torch.tensor([len(sample.tokens) for sample in samples], dtype=torch.int32),
    }
    tensors |= _text_tensors("grammar", [sample.grammar or "" for sample in samples])
    images = [json.dumps(sample.images) if sample.images else "" for sample in samples]
    save_tensors(path, tensors | _text_tensors("image", images), about)


def _text_tensors(kind: str, texts: Sequence[str]) -> dict[str, Tensor]:
    """Store each distinct text once, and for each sample the span of bytes that is its own."""
    joined = bytearray()
    spans = {"": (0, 0)}
    for text in texts:
        if text not in spans:
            start = len(joined)
            joined += text.encode()
            spans[text] = (start, len(joined))
    if not joined:
        return {}
    return {
        f"{kind}s": torch.frombuffer(joined, dtype=torch.uint8),
        f"{kind}_spans": torch.tensor([spans[text] for text in texts]),
    }


def read_text(file: Any, kind: str, sample: int) -> str | None:
    """Read a sample's "grammar" or "image" from an open tokens file, counting from its start."""
    if f"{kind}s" not in file.keys():  # noqa: SIM118 - it is not a mapping
        return None
    start, end = file.get_slice(f"{kind}_spans")[sample].tolist()
    return file.get_slice(f"{kind}s")[start:end].numpy().tobytes().decode() if end else None


def parse_images(text: str | None) -> Images:
    return [PromptImage(*image) for image in json.loads(text)] if text else ()


def load_samples(path: Path) -> list[Sample]:
    """Read all the samples of a tokens file, without their grammars."""
    samples, start = [], 0
    with open_shard(path) as file:
        tokens, mask = file.get_tensor("tokens").tolist(), file.get_tensor("mask").tolist()
        for index, length in enumerate(file.get_tensor("lengths").tolist()):
            span, images = slice(start, start + length), read_text(file, "image", index)
            samples.append(Sample(tokens[span], mask[span], images=parse_images(images)))
            start += length
    return samples


def samples_per_file(lengths: Sequence[int]) -> list[range]:
    """Group a shard's samples, given their lengths, into one range for each file of states."""
    groups = []
    start = tokens = 0
    for index, length in enumerate(lengths):
        tokens += length
        if tokens >= FILE_TOKENS or index == len(lengths) - 1:
            groups.append(range(start, index + 1))
            start, tokens = index + 1, 0
    return groups


def encode_states(states: Tensor, dtype: str) -> StoredTensors:
    """Convert states to their stored form. `auto` keeps the dtype that the target computed in."""
    if dtype == "auto":
        return {"states": states}
    if dtype != "fp8":
        return {"states": states.to(getattr(torch, dtype))}
    # A scale for each token and layer, as their magnitudes differ a thousandfold.
    largest = states.abs().amax(-1, keepdim=True).float().clamp(min=1e-20)
    scales = largest / torch.finfo(torch.float8_e4m3fn).max
    return {"states": (states / scales).to(torch.float8_e4m3fn), "scales": scales}


def decode_states(stored: StoredTensors) -> Tensor:
    """Undo `encode_states`. States that were stored in fp8 come back in bfloat16."""
    if "scales" in stored:
        return (stored["states"].float() * stored["scales"]).bfloat16()
    return stored["states"]


def load_stored(path: Path, start: int = 0, stop: int | None = None) -> StoredTensors:
    """Read rows of a file of states, undecoded. The file stays mapped while they are held."""
    with open_shard(path) as file:
        names = file.keys()
        return {name: file.get_slice(name)[start:stop] for name in names}


def join_states(samples: Sequence[StoredTensors], gap: int = 0) -> StoredTensors:
    """Copy the samples' states end to end into host memory, with `gap` rows of zeros after each."""
    joined = {}
    for name, first in samples[0].items():
        sizes = [len(sample[name]) + gap for sample in samples]
        joined[name] = host_buffer((sum(sizes), *first.shape[1:]), first.dtype)
        for rows, sample in zip(joined[name].split(sizes), samples, strict=True):
            length = len(rows) - gap
            rows[:length].copy_(sample[name])
            rows[length:].zero_()
    return joined


def check_length(tokens: Sequence[int], stored: StoredTensors) -> None:
    """Refuse states from a backend that did not return exactly one for each token."""
    if len(stored["states"]) != len(tokens):
        raise UserError(
            "The backend's hidden states differ in length from the tokens. Turn off any prefix "
            "caching in target.vllm_args, or use generate.backend=transformers."
        )
