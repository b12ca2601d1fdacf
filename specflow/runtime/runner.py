"""Run the target with Transformers' layers and our own attention, and tap its hidden states."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, Mxfp4Config

from specflow.base.compiling import compile_for_any_rows
from specflow.base.errors import UserError, first_line
from specflow.base.transfers import to_device
from specflow.runtime.attention import AttentionOptions, attend_documents
from specflow.runtime.cache import KVCache
from specflow.runtime.cpu.packed import pack_linears
from specflow.target.config import Target

PASS_TOKENS = 1024  # the most new tokens in one forward pass; bounds its activations
_CACHE_SHARE = 0.7  # of a GPU's free memory; the rest is for activations, logits and drafts

# (layer, queries, keys, values, options) -> output. Each tensor is [tokens, (kv) heads, D].
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, N, D]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    options = AttentionOptions(scaling, sliding_window, s_aux, softcap)
    return attend(module.layer_idx, query, key, value, options)[None], None


AttentionInterface.register("specflow", _attention)


class TargetRunner:
    """Hidden states are [tokens, len(layers) + 1, H]: the input of each of `layers`, and then the
    last state, before the final norm."""

    def __init__(
        self, target: Target, layers: Sequence[int] = (), device: torch.device | None = None
    ) -> None:
        """`device` puts all of the target there, whatever its settings say."""
        self.target = target
        self.recurrent = target.shape().recurrent  # then it cannot be fed through a cache
        self.model = _load(target, device)
        self._decoder = self.model.get_decoder()
        self.embedding: Tensor = self.model.get_input_embeddings().weight
        self.device = self.embedding.device
        self._softcap = getattr(self._decoder.config, "final_logit_softcapping", None)
        self._head_device = self.model.get_output_embeddings().weight.device
        pack_linears(self.model)
        self._tapped: dict[int, Tensor] = {}
        self._hooks: list[Any] = []
        self.tap(layers)

    def tap(self, layers: Sequence[int]) -> None:
        """Choose the layers anew."""
        for hook in self._hooks:
            hook.remove()
        self._tapped.clear()
        readers = [*self._decoder.layers, self._decoder.norm]  # of each state, the last too
        modules = [readers[index] for index in [*layers, -1]]
        self._hooks = [
            module.register_forward_pre_hook(partial(self._tap, place))
            for place, module in enumerate(modules)
        ]

    def _tap(self, place: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._tapped[place] = inputs[0][0].to(self.device)

    def close(self) -> None:
        """Give the target's memory back now: its hooks keep it in a reference cycle."""
        del self.model, self._decoder, self.embedding
        self._tapped.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def compile_parts(self) -> None:
        """Fuse the norms and activations for `packed_states`. All layers share a few graphs."""
        for module in self._decoder.modules():
            dense_mlp = type(module).__name__.endswith("MLP") and hasattr(module, "gate_proj")
            if dense_mlp or type(module).__name__.endswith("RMSNorm"):
                module.forward = _compiled_over_tokens(module)

    def cache_slots(self, capacity: int) -> int | None:
        """How many sequences of `capacity` tokens the GPUs have room for. None on a CPU."""
        shape = self.target.shape()
        layer_bytes = 2 * shape.kv_heads * shape.head_dim * self.embedding.element_size() * capacity
        layers = Counter(
            next(layer.parameters(), self.embedding).device for layer in self._decoder.layers
        )
        room = [
            int(_CACHE_SHARE * _free_memory(device) / (count * layer_bytes))
            for device, count in layers.items()
            if device.type == "cuda"
        ]
        return min(room, default=None)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        return KVCache(slots, capacity, self.device)

    @torch.inference_mode()
    def feed(
        self,
        cache: KVCache,
        slots: Sequence[int],
        tokens: Sequence[Sequence[int]],
        parents: Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One pass. Returns the hidden states and the normed output of the tokens, end to end."""
        step = cache.advance(slots, [len(row) for row in tokens], parents)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            cache.store(layer, step, key, value)
            return cache.attend(layer, step, query, **vars(options))

        ids = to_device(torch.tensor(list(chain(*tokens))), self.device)
        return self._forward(ids, position_ids=step.positions[None], attend=attend)

    def _forward(self, ids: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
        output = self._decoder(input_ids=ids[None], use_cache=False, **arguments)
        states = torch.stack([self._tapped.pop(place) for place in sorted(self._tapped)], dim=1)
        return states, output.last_hidden_state[0].to(self.device)

    def prefill(
        self, cache: KVCache, slots: Sequence[int], tokens: Sequence[Sequence[int]]
    ) -> tuple[list[Tensor], Tensor]:
        """Feed any number of tokens. Returns each row's hidden states and its last output."""
        pieces: list[list[Tensor]] = [[] for _ in slots]
        last: dict[int, Tensor] = {}
        for start in range(0, max(map(len, tokens)), PASS_TOKENS):
            chunks = {row: t[start : start + PASS_TOKENS] for row, t in enumerate(tokens)}
            for rows in _groups({row: len(chunk) for row, chunk in chunks.items() if chunk}):
                fed = [chunks[row] for row in rows]
                states, output = self.feed(cache, [slots[row] for row in rows], fed)
                sizes = [len(chunk) for chunk in fed]
                for row, own, out in zip(
                    rows, states.split(sizes), output.split(sizes), strict=True
                ):
                    pieces[row].append(own)
                    last[row] = out[-1].clone()
        return [torch.cat(own) for own in pieces], torch.stack([last[row] for row in sorted(last)])

    @torch.inference_mode()
    def logits(self, output: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        logits: Tensor = head(output.to(self._head_device)).float().to(self.device)
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits

    @torch.inference_mode()
    def states(self, tokens: Sequence[int]) -> Tensor:
        """One sequence's hidden states. It runs alone, so that no batch changes their bits."""
        if self.recurrent:
            return self._forward(to_device(torch.tensor(tokens), self.device))[0]
        return self.prefill(self.new_cache(1, len(tokens)), [0], [tokens])[0][0]

    @torch.no_grad()  # not inference mode, as training saves the result for its backward pass
    def packed_states(self, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        """The hidden states of documents that lie end to end in `tokens`, on the same device."""
        with torch.autocast(self.device.type, enabled=False):
            if self.recurrent:  # its state would carry over from one document to the next
                return torch.cat([self._forward(ids)[0] for ids in tokens.split(list(lengths))])
            positions = to_device(
                torch.cat([torch.arange(length) for length in lengths]), self.device
            )
            return self._forward(
                tokens,
                position_ids=positions[None],
                attend=lambda layer, *inputs: attend_documents(lengths, *inputs),
            )[0]


def _compiled_over_tokens(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward`, compiled for the usual input of [1, tokens, H]."""
    plain, compiled = module.forward, compile_for_any_rows(_call_module, dim=1)

    def forward(x: Tensor, *others: Any, **named: Any) -> Any:
        usual = x.ndim == 3 and len(x) == 1 and not (others or named)
        return compiled(x, module) if usual else plain(x, *others, **named)

    return forward


def _call_module(x: Tensor, module: nn.Module) -> Tensor:
    return type(module).forward(module, x)


def _free_memory(device: torch.device) -> int:
    """With what torch has reserved and is not using."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _groups(lengths: dict[int, int]) -> list[list[int]]:
    """Runs of rows that fit one pass, were they padded to their longest."""
    groups: list[list[int]] = []
    longest = 0
    for row, length in lengths.items():
        longest = max(longest, length)
        if not groups or longest * (len(groups[-1]) + 1) > PASS_TOKENS:
            groups.append([])
            longest = length
        groups[-1].append(row)
    return groups


def _load(target: Target, device: torch.device | None) -> Any:
    options = target.loading_options()
    if target.quantisation() == "mxfp4":  # its kernels need particular GPUs
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if target.shape().family.runs_as:
        options["config"] = target.text_config()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            target.path,
            dtype=target.compute_dtype(),
            device_map=device or target.device_map or ("cuda" if target.on_gpu() else "cpu"),
            attn_implementation="sdpa" if target.shape().recurrent else "specflow",
            output_loading_info=True,
            # Newer Transformers would swap in layers from the hub's kernel repositories.
            use_kernels=False,
            **options,
        )
    except (OSError, SafetensorError, ImportError, ValueError) as error:
        raise UserError(f"Transformers cannot load {target.path}: {first_line(error)}") from error
    # Transformers would go on with random values in their place.
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{target.path} lacks {len(missing)} tensors, such as {missing[0]}. "
            "Download or copy the target again."
        )
    return model.eval().requires_grad_(False)
