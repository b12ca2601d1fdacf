"""Run the target with Transformers' layers and specflow's attention, and capture hidden states.

Transformers sees every pass as one sequence, [1, N], which is really several that lie end to end.
Only attention has to tell them apart, so each pass hands it an `attend` function that does: over a
`KVCache` when decoding, or over whole documents when training.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, repeat, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from specflow.base.decode_requests import Images, PromptImage
from specflow.base.transfers import to_device
from specflow.runtime.attention import AttentionOptions, attend_documents
from specflow.runtime.cache import KVCache, PassLayout
from specflow.runtime.checks import Probe, check_images, fast_path_mismatch
from specflow.runtime.compiled import compile_norms_and_mlps, compiled_rope
from specflow.runtime.cpu.linear import pack_linears
from specflow.runtime.delegation import IMPLEMENTATION, attending_with
from specflow.runtime.images import ImageEncoder
from specflow.runtime.loading import load_model
from specflow.target.anatomy import cap_logits, examine
from specflow.target.checks import rollback_error, why_it_needs_own_cache
from specflow.target.config import Target
from specflow.target.images import images_error
from specflow.target.verification import probe_tokens

# From the next token's logits, [B, V], to a token for each row, and whether to stop after it.
ChooseTokens = Callable[[Tensor], tuple[list[int], bool]]
PASS_TOKENS = 1024  # the most new tokens in one forward pass; bounds its activations
_CACHE_SHARE = 0.7  # of a GPU's free memory; the rest is for activations, logits and drafts


class TargetRunner:
    """A loaded target, which gives its hidden states and its logits.

    *Hidden states* are [tokens, len(layers) + 1, H]: the input of each of `layers`, and then the
    last state, before the final norm. The *output* is [tokens, H]: the last state after that norm,
    which `logits` takes.
    """

    def __init__(
        self, target: Target, layers: Sequence[int] = (), device: torch.device | None = None
    ) -> None:
        """Load the target. With `device`, all of it goes there, whatever its settings say."""
        self.target = target
        anatomy = examine(target)
        self.model = load_model(target, device)
        self._decoder = self.model.get_submodule(anatomy.decoder)
        self._layers = self.model.get_submodule(anatomy.layers)
        self._final_norm = self.model.get_submodule(anatomy.norm)
        self.embedding: Tensor = self.model.get_input_embeddings().weight
        self.device = self.embedding.device
        self._logit_scale, self._softcap = anatomy.logit_scale, anatomy.softcap
        self._head_device = self.model.get_output_embeddings().weight.device
        self._captured: dict[int, Tensor] = {}  # by index in the hidden states, during a pass
        self._hooks: list[Any] = []
        self._image_encoder: ImageEncoder | None = None  # until the first image
        self._compiles_rope = False
        self.capture_layers(layers)
        # Why it needs Transformers' attention and cache, and so cannot be fed through a `KVCache`.
        self.own_cache_reason = why_it_needs_own_cache(target)
        self._check_and_choose_attention()

    def _check_and_choose_attention(self) -> None:
        """Switch to specflow's attention and CPU kernels, if they give the target's own logits."""
        if self.own_cache_reason:
            self.probe = self._run_probe()
            return
        config = self._decoder.config
        default = config._attn_implementation
        config._attn_implementation = "eager"  # as the fused kernels leave out a cap on the scores
        self.probe = self._run_probe()
        config._attn_implementation = IMPLEMENTATION
        error = fast_path_mismatch(self)
        if error:
            config._attn_implementation = default
            self.own_cache_reason = f"an attention that specflow's does not match ({error})"
        else:
            pack_linears(self.model)

    @torch.no_grad()
    def _run_probe(self) -> Probe:
        tokens = probe_tokens(self.target)
        ids = torch.tensor([tokens], device=self.device)
        logits = self.model(input_ids=ids, use_cache=False).logits[0]
        return Probe(tokens, self._take_captured()[:, -1].cpu(), logits.float().cpu())

    def _take_captured(self) -> Tensor:
        return torch.stack([self._captured.pop(index) for index in sorted(self._captured)], dim=1)

    def capture_layers(self, layers: Sequence[int]) -> None:
        """Choose the layers whose inputs later passes return as hidden states."""
        for hook in self._hooks:
            hook.remove()
        self._captured.clear()
        # State i is the input of module i, and the last state that of the final norm.
        modules = [*self._layers, self._final_norm]
        self._hooks = [
            modules[layer].register_forward_pre_hook(partial(self._capture_input, index))
            for index, layer in enumerate([*layers, -1])
        ]

    def _capture_input(self, index: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._captured[index] = inputs[0][0].to(self.device)  # [1, N, H] -> [N, H]

    def close(self) -> None:
        """Free the target's memory at once, although its hooks keep it in a reference cycle."""
        del self.model, self._decoder, self._layers, self._final_norm, self.embedding
        self._image_encoder = None
        self._captured.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def compile_parts(self) -> None:
        """Compile the norms, RoPE and dense MLPs of `packed_states`. Layers share their graphs."""
        self._compiles_rope = True
        compile_norms_and_mlps(self._decoder)

    def cache_slots(self, capacity: int) -> int | None:
        """How many sequences of `capacity` tokens the GPUs have room for. None on a CPU."""
        shape = self.target.shape()
        values_per_token = 2 * shape.kv_heads * shape.head_dim  # a layer's keys and values
        bytes_per_layer = values_per_token * self.embedding.element_size() * capacity
        layers_by_device = Counter(
            next(layer.parameters(), self.embedding).device for layer in self._layers
        )
        slots_by_gpu = []
        for device, layer_count in layers_by_device.items():
            if device.type == "cuda":
                # What torch has reserved and is not using counts as free.
                unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
                free, total = torch.cuda.mem_get_info(device)
                share = torch.cuda.get_per_process_memory_fraction(device)
                free = min(free + unused, int(share * total) - torch.cuda.memory_allocated(device))
                slots_by_gpu.append(int(_CACHE_SHARE * free / (layer_count * bytes_per_layer)))
        return min(slots_by_gpu, default=None)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        if self.own_cache_reason:
            raise rollback_error(self.target, self.own_cache_reason, "engine=vllm")
        return KVCache(slots, capacity, self.device)

    @torch.inference_mode()
    def feed(
        self,
        cache: KVCache,
        slots: Sequence[int],
        tokens: Sequence[Sequence[int]],
        parents: Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run one forward pass that appends `tokens[i]` to `slots[i]` of the cache.

        Returns the hidden states and the output of all the tokens, end to end. `parents` makes the
        tokens a tree, as in `KVCache.begin_pass`.
        """
        step = cache.begin_pass(slots, [len(row) for row in tokens], parents)
        positions = step.positions
        if any(cache.rope_shifts):
            shifts = to_device(torch.tensor(cache.rope_shifts), self.device)
            positions = positions + shifts[step.token_slots]
        ids = to_device(torch.tensor(list(chain(*tokens))), self.device)
        with attending_with(partial(_attend_to_cache, cache, step), step.positions):
            return self._forward(ids, position_ids=positions[None])

    @torch.inference_mode()
    def _feed_image(self, cache: KVCache, slot: int, image: PromptImage) -> tuple[Tensor, Tensor]:
        """Like `feed`, for the tokens of one image."""
        if self._image_encoder is None:
            self._image_encoder = ImageEncoder(self.target, self.model, self._decoder)
            check_images(self, self._image_encoder.processor)
        arguments = self._image_encoder.arguments(image.url)
        positions = arguments["position_ids"] + image.start + cache.rope_shifts[slot]
        cache.rope_shifts[slot] = int(positions[-3:].max()) + 1 - image.stop  # M-RoPE's 3 axes
        step = cache.begin_pass([slot], [image.stop - image.start])
        with attending_with(partial(_attend_to_cache, cache, step), step.positions):
            return self._forward(None, **arguments | {"position_ids": positions})

    @torch.no_grad()
    def own_logits(self, inputs: Any) -> Tensor:
        """[tokens, V], from the target's own pass over what its processor gives."""
        self._decoder.config._attn_implementation = "eager"
        output = self.model(**inputs.to(self.device, self.embedding.dtype), use_cache=False)
        self._decoder.config._attn_implementation = IMPLEMENTATION
        return output.logits[0]

    def _forward(self, ids: Tensor | None, **arguments: Any) -> tuple[Tensor, Tensor]:
        arguments |= {"input_ids": None if ids is None else ids[None], "use_cache": False}
        output = self._decoder(**arguments)
        return self._take_captured(), output.last_hidden_state[0].to(self.device)

    def prefill(
        self,
        cache: KVCache,
        slots: Sequence[int],
        tokens: Sequence[Sequence[int]],
        images: Sequence[Images] = (),
    ) -> tuple[list[Tensor], Tensor]:
        """Like `feed`, for any number of tokens, in as many passes as that takes.

        `images` has each row's, by their places in its slot. Returns each row's hidden states, and
        the output of each row's last token, [rows, H].
        """
        state_chunks: list[list[Tensor]] = [[] for _ in slots]  # by row
        last_outputs: dict[int, Tensor] = {}

        def keep(row: int, states: Tensor, output: Tensor) -> None:
            state_chunks[row].append(states)
            last_outputs[row] = output[-1].clone()  # a view would keep all of it alive

        cached = [cache.lengths[slot] for slot in slots]
        pieces_by_row = list(map(_pieces, tokens, images or repeat(()), cached))
        for pieces in zip_longest(*pieces_by_row):
            for row, piece in enumerate(pieces):
                if isinstance(piece, PromptImage):
                    keep(row, *self._feed_image(cache, slots[row], piece))
            texts = {row: piece for row, piece in enumerate(pieces) if isinstance(piece, list)}
            lengths = {row: len(text) for row, text in texts.items()}
            for rows in _group_into_passes(lengths):
                states, output = self.feed(
                    cache, slots=[slots[row] for row in rows], tokens=[texts[row] for row in rows]
                )
                sizes = [lengths[row] for row in rows]
                for fed in zip(rows, states.split(sizes), output.split(sizes), strict=True):
                    keep(*fed)
        states_by_row = [torch.cat(row_chunks) for row_chunks in state_chunks]
        return states_by_row, torch.stack([last_outputs[row] for row in sorted(last_outputs)])

    @torch.no_grad()
    def decode_with_own_cache(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, choose: ChooseTokens
    ) -> None:
        """Continue the prompts as one batch, padded on the left, with `choose`'s tokens.

        It goes through `generate`, which alone knows every family's cache and positions.
        """
        longest = max(map(len, prompts))
        # No mask hides a NaN, so a row is padded with a token that it has to read anyway.
        padded = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        is_done = False

        def force_chosen_tokens(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal is_done
            tokens, is_done = choose(logits)
            chosen = torch.tensor(tokens, device=logits.device)[:, None]
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def stop_when_done(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(tokens),), is_done, device=tokens.device)

        # Leave out the checkpoint's penalties and stops.
        self.model.generation_config = GenerationConfig()
        self.model.generate(
            input_ids=torch.tensor(padded, device=self.device),
            attention_mask=torch.tensor(mask, device=self.device),
            max_new_tokens=max_new_tokens,
            logits_processor=[force_chosen_tokens],
            stopping_criteria=[stop_when_done],
        )

    @torch.inference_mode()
    def logits(self, output: Tensor) -> Tensor:
        """[tokens, V] in float32, from the output of a pass."""
        head = self.model.get_output_embeddings()
        logits: Tensor = head(output.to(self._head_device)).float().to(self.device)
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return cap_logits(logits, self._softcap)

    @torch.inference_mode()
    def states(self, tokens: Sequence[int], images: Images = ()) -> Tensor:
        """One sequence's hidden states. It runs alone, so that no batch changes their bits."""
        if self.own_cache_reason:
            self.refuse_images([images])
            states, _ = self._forward(to_device(torch.tensor(tokens), self.device))
        else:
            cache = self.new_cache(slots=1, capacity=len(tokens))
            (states,), _ = self.prefill(cache, slots=[0], tokens=[tokens], images=[images])
        return states

    def refuse_images(self, images: Sequence[Images]) -> None:
        """Stop if there is any image, which a target with an `own_cache_reason` would not see."""
        if any(images):
            raise images_error(self.target, f"it has {self.own_cache_reason}")

    @torch.no_grad()  # not inference mode, as training saves the result for its backward pass
    def packed_states(
        self, tokens: Tensor, lengths: Sequence[int], images: Sequence[Images] = ()
    ) -> Tensor:
        """The hidden states of documents that lie end to end in `tokens`, on the same device."""
        with torch.autocast(self.device.type, enabled=False):
            if any(images):
                documents = [ids.tolist() for ids in tokens.split(list(lengths))]
                return torch.cat(list(map(self.states, documents, images)))
            if self.own_cache_reason:  # Transformers would take them for one document
                return torch.cat([self._forward(ids)[0] for ids in tokens.split(list(lengths))])
            positions = torch.cat([torch.arange(length) for length in lengths])
            positions = to_device(positions, self.device)
            with (
                attending_with(lambda _, *inputs: attend_documents(lengths, *inputs), positions),
                compiled_rope(self._decoder) if self._compiles_rope else nullcontext(),
            ):
                return self._forward(tokens, position_ids=positions[None])[0]


def _attend_to_cache(
    cache: KVCache,
    step: PassLayout,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    cache.store(layer, step, key, value)
    return cache.attend(layer, step, query, options)


def _pieces(
    tokens: Sequence[int], images: Images, cached: int
) -> Iterator[list[int] | PromptImage]:
    """Cut the tokens that follow `cached` others into images, and texts that fit into a pass."""
    start = 0
    for image in [*images, None]:
        text = list(tokens[start : image.start - cached if image else None])
        yield from (text[at : at + PASS_TOKENS] for at in range(0, len(text), PASS_TOKENS))
        if image:
            yield image
            start = image.stop - cached


def _group_into_passes(lengths: dict[int, int]) -> list[list[int]]:
    """Split the rows, in order, into groups that have at most `PASS_TOKENS` once padded."""
    groups: list[list[int]] = []
    longest = 0  # in the last group
    for row, length in lengths.items():
        longest = max(longest, length)
        if not groups or longest * (len(groups[-1]) + 1) > PASS_TOKENS:
            groups.append([])
            longest = length
        groups[-1].append(row)
    return groups
