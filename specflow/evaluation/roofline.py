"""Model the time that vLLM takes for a token, with a draft and without. Imports no torch.

A forward pass costs the bytes that it reads over the memory's bandwidth, plus its FLOPs over the
peak, plus a fixed time for each layer. docs/forecast.md says how well that predicts measurements.
"""

from dataclasses import dataclass
from typing import NamedTuple

from specflow.base.devices import USABLE_MEMORY, Device
from specflow.drafts.config import Method
from specflow.drafts.size import DraftSize
from specflow.engines.vllm.client import GPU_MEMORY_SHARE
from specflow.generation.placement import vllm_gpus
from specflow.target.config import Target
from specflow.target.shape import TargetShape
from specflow.target.size import bytes_per_weight, loaded_bytes, served_quantisation, tower_bytes

_RESERVED_BYTES = 1.5e9  # of each GPU, for activations and logits
# Nine in ten measured speed-ups lie between these multiples of the modelled one.
ERROR_RANGE = (0.74, 1.12)


class Constants(NamedTuple):
    """What data sheets do not tell. `benchmarks/forecast.py` fits them to measurements."""

    bandwidth_share: float = 0.78
    flops_share: float = 0.61
    layer_seconds: float = 4.1e-5  # to launch one layer's kernels
    pass_seconds: float = 1.8e-4  # to prepare a draft's pass, and to choose its tokens
    # Tokens choose alike, so each further one touches fewer new experts than chance would have it.
    routing_exponent: float = 0.72


@dataclass(frozen=True)
class Traffic:
    """The mean lengths of the requests. The defaults are assumed where nothing is known."""

    prompt_tokens: float = 256
    reply_tokens: float = 550  # of recent chat models on UltraChat
    tower_flops: float = 0  # to encode a prompt's images

    @property
    def context(self) -> float:
        """On average, a token is written halfway through its reply."""
        return self.prompt_tokens + self.reply_tokens / 2


@dataclass(frozen=True)
class _Network:
    """What a forward pass reads and multiplies, in a target or in a draft."""

    shape: TargetShape  # a trained draft has its target's heads
    layers: int
    dense_parameters: float
    head_parameters: float
    weight_bytes: float  # of one weight in the layers
    keys: float  # that one token attends to, over all the layers
    routed_parameters: float = 0
    routed_share: float = 0
    multiplies_in_fp8: bool = False

    @property
    def active_parameters(self) -> float:
        return self.dense_parameters + self.routed_share * self.routed_parameters

    @property
    def attention_flops(self) -> float:
        return 4 * self.keys * self.shape.heads * self.shape.head_dim


class Roofline:
    """One copy of a target with its draft, on as few devices as hold them."""

    def __init__(
        self,
        target: Target,
        method: Method,
        device: Device,
        traffic: Traffic,
        constants: Constants = Constants(),  # noqa: B008
    ) -> None:
        self.device, self.traffic, self.constants = device, traffic, constants
        self._value_bytes = target.bytes_per_value()
        in_fp8 = "fp8" in target.vllm_args.get("kv_cache_dtype", "")
        self._cache_value_bytes = 1 if in_fp8 else self._value_bytes
        self._target = self._language_model(target)
        self._target_bytes = loaded_bytes(target, in_vllm=True)
        self._target_bytes += tower_bytes(target) if traffic.tower_flops else 0

        self._draft, self._draft_bytes, self._is_parallel = None, 0.0, False  # as for a lookup
        if smaller_model := method.language_model(target):
            self._draft = self._language_model(smaller_model)
            self._draft_bytes = loaded_bytes(smaller_model, in_vllm=True)
        elif method.is_trained:
            size = DraftSize(method.trained(), target)
            self._draft, self._is_parallel = self._trained_draft(size), size.work.is_parallel
            self._draft_bytes = size.parameters * self._value_bytes

        # vLLM shares the heads out evenly, which in practice takes a power of two.
        self.gpus = vllm_gpus(target.vllm_args)
        while self.capacity(has_draft=True) < 1:
            self.gpus *= 2

    def _language_model(self, model: Target) -> _Network:
        shape, quantisation = model.shape(), served_quantisation(model)
        return _Network(
            shape=shape,
            layers=shape.layers,
            keys=shape.visible_keys(self.traffic.context),
            dense_parameters=shape.dense_parameters,
            head_parameters=shape.head_parameters,
            weight_bytes=bytes_per_weight(quantisation, self._value_bytes),
            routed_parameters=shape.routed_parameters,
            routed_share=shape.routed_share,
            multiplies_in_fp8=bool(quantisation and quantisation.rounds_activations()),
        )

    def _trained_draft(self, size: DraftSize) -> _Network:
        return _Network(
            shape=size.shape,
            layers=size.work.layers,
            keys=size.work.layers * self.traffic.context,
            dense_parameters=size.matrix_parameters,
            head_parameters=size.head_parameters,
            weight_bytes=self._value_bytes,
        )

    def _cache_bytes(self, network: _Network) -> float:
        """The size of one request's KV cache."""
        return network.keys * network.shape.kv_values * self._cache_value_bytes

    def capacity(self, has_draft: bool) -> float:
        """Return how many requests the KV cache holds at once. Further ones wait."""
        total_bytes = self.device.memory_gb * 1e9 / USABLE_MEMORY  # as the driver reports it
        usable_bytes = GPU_MEMORY_SHARE * total_bytes - min(_RESERVED_BYTES, total_bytes / 2)
        free_bytes = self.gpus * usable_bytes - self._target_bytes
        request_bytes = self._cache_bytes(self._target)
        if has_draft and self._draft:
            free_bytes -= self._draft_bytes
            request_bytes += self._cache_bytes(self._draft)
        return free_bytes / max(request_bytes, 1)

    def tokens_per_second(
        self, load: int, draft_tokens: int = 0, acceptance_length: float = 1
    ) -> float:
        """Return the reply tokens of all requests together, with `load` of them at once."""
        batch, step, prefill = self._seconds(load, draft_tokens)
        return batch / (step / acceptance_length + prefill)

    def speedup(self, load: int, draft_tokens: int, acceptance_length: float) -> float:
        with_draft = self.tokens_per_second(load, draft_tokens, acceptance_length)
        return with_draft / self.tokens_per_second(load)

    def break_even(self, load: int, draft_tokens: int) -> float | None:
        """Return the acceptance length at which the draft neither gains nor loses, if any."""
        batch, step, prefill = self._seconds(load, draft_tokens)
        seconds_to_spare = batch / self.tokens_per_second(load) - prefill
        return step / seconds_to_spare if seconds_to_spare > 0 else None

    def _seconds(self, load: int, draft_tokens: int) -> tuple[float, float, float]:
        """Return the batch, a step's time, and the prefills' time for each token of a reply."""
        batch = min(load, self.capacity(has_draft=draft_tokens > 0))
        step = self._pass_seconds(self._target, batch, tokens=draft_tokens + 1)
        prefill = self._prefill_seconds(self._target) + self.traffic.tower_flops / self._flops()
        if draft_tokens and self._draft:
            passes, tokens = (1, draft_tokens + 1) if self._is_parallel else (draft_tokens, 1)
            one_pass = self._pass_seconds(self._draft, batch, tokens) + self.constants.pass_seconds
            step += passes * one_pass
            prefill += self._prefill_seconds(self._draft)
        return batch, step, batch * prefill / self.traffic.reply_tokens

    def _pass_seconds(self, network: _Network, batch: float, tokens: int) -> float:
        """Time a pass over so many tokens of each request."""
        rows, constants = batch * tokens, self.constants
        touched_share = 1 - (1 - network.routed_share) ** (rows**constants.routing_exponent)
        weights = network.dense_parameters + touched_share * network.routed_parameters
        bytes_read = weights * network.weight_bytes + network.head_parameters * self._value_bytes
        bytes_read += batch * self._cache_bytes(network)
        bandwidth = self.gpus * constants.bandwidth_share * self.device.bandwidth_gbs * 1e9
        other_flops = 2 * network.head_parameters + network.attention_flops
        computing = rows * self._token_seconds(network, other_flops)
        return bytes_read / bandwidth + computing + network.layers * constants.layer_seconds

    def _prefill_seconds(self, network: _Network) -> float:
        """A prompt shares its pass with the batch, and so adds only arithmetic."""
        prompt_tokens = self.traffic.prompt_tokens
        attention_flops = network.attention_flops * prompt_tokens / 2 / self.traffic.context
        return prompt_tokens * self._token_seconds(network, attention_flops)

    def _token_seconds(self, network: _Network, other_flops: float) -> float:
        """Time the arithmetic of one token, in the layers' weights and besides."""
        weight_flops = 2 * network.active_parameters
        if network.multiplies_in_fp8 and self.device.has_fp8:
            weight_flops /= 2
        return (weight_flops + other_flops) / self._flops()

    def _flops(self) -> float:
        return self.gpus * self.constants.flops_share * self.device.tflops * 1e12
