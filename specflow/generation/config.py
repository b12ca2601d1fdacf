"""The `generate` settings, and the cache keys of replies and states. Imports no torch."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from specflow.base.acceptance import PREDICTED_DEPTH
from specflow.base.files import digest
from specflow.chat.sampling import SamplingSettings
from specflow.engines.endpoint import ServerSettings
from specflow.grammars.source import GrammarSetting, read_grammar
from specflow.states.config import StateSettings
from specflow.target.config import Target

# vLLM's arguments that say where and how fast to compute, and not what. All others are keyed.
_PLACEMENT_ARGUMENTS = {
    "compilation_config",
    "cpu_offload_gb",
    "data_parallel_size",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "download_dir",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
    "pipeline_parallel_size",
    "swap_space",
    "tensor_parallel_size",
    "trust_remote_code",
}


class Generation(SamplingSettings, StateSettings):
    """All the `generate` settings. Those about sampling are for the training replies."""

    # Whose replies are trained on. `auto` keeps those of the data that the target wrote.
    replies: Literal["auto", "target", "data"] = "auto"
    max_new_tokens: int = Field(default=1024, ge=2)
    # The limit for held-out and validation replies. Null means `max_new_tokens`.
    held_out_tokens: int | None = Field(default=None, ge=2)
    max_turns: PositiveInt | None = None  # replies that the target writes per chat
    grammar: GrammarSetting | None = None  # for rows without their own
    server: ServerSettings = Field(default_factory=ServerSettings)
    backend: Literal["transformers", "vllm"] = "transformers"
    shard_rows: PositiveInt = 512
    batch_size: PositiveInt = 64  # sequences that are decoded at once
    devices: PositiveInt | Literal["auto"] = "auto"  # per node, for this stage
    # Per node, for state servers in training. With 0, each rank runs the target beside itself.
    online_devices: NonNegativeInt | Literal["auto"] = "auto"

    unkeyed = {"batch_size", "cache_gb", "devices", "online_devices", "timeout"}

    @model_validator(mode="after")
    def _grammar_needs_replies(self) -> Self:
        if self.grammar is not None and self.replies == "data":
            raise ValueError("generate.grammar needs generate.replies=target. Remove one of them.")
        return self

    @model_validator(mode="after")
    def _hybrid_needs_servers(self) -> Self:
        if self.mode == "hybrid" and self.online_devices == 0:
            raise ValueError(
                "generate.online_devices=0 runs the target beside the trainer, which caches no "
                "states. Use it with generate.mode=online."
            )
        return self

    def keeps_recorded_replies(self) -> bool:
        """Whether a server's recorded replies are trained on, as no setting asks for other ones."""
        chosen = (self.temperature, self.top_k, self.top_p, self.grammar)
        return self.replies == "data" or all(value is None for value in chosen)

    def identity(self) -> dict[str, Any]:
        """Identify the grammar by its content, whatever file it is in."""
        grammar = read_grammar(self.grammar, "generate.grammar")
        return super().identity() | ({} if grammar is None else {"grammar": digest(grammar)})

    def measured_tokens(self) -> int:
        """Return how many tokens of a held-out reply count toward the acceptance length."""
        return self.held_out_tokens or self.max_new_tokens

    def held_out_length(self) -> int:
        """Return how many tokens to write for a held-out reply.

        An engine's last step verifies draft tokens past its limit, so predicting it needs those.
        """
        return self.measured_tokens() + PREDICTED_DEPTH

    def writer(self) -> str:
        """Name what writes the replies: `server`, `transformers` or `vllm`."""
        return "server" if self.server.url else self.backend


def writer_identity(target: Target, settings: Generation) -> dict[str, Any]:
    """Return what decides the text that is written. It is empty for the plain target."""
    if settings.writer() == "server":
        return {"served_model": "checked to be the target"}
    return extractor_identity(target, settings)


def extractor_identity(target: Target, settings: Generation) -> dict[str, Any]:
    """Return what decides the hidden states of given text. It is empty for the plain target."""
    arguments = {name.replace("-", "_"): value for name, value in target.vllm_args.items()}
    keyed = {name: arguments[name] for name in sorted(arguments.keys() - _PLACEMENT_ARGUMENTS)}
    if settings.backend != "vllm" or not keyed:
        return {}
    return {"vllm_args": keyed}


def replies_identity(
    prepare_key: str, target: Target, settings: Generation, version: int, stamp: str
) -> list[Any]:
    """Return the identity of the shared folder of replies.

    They are keyed apart from their states, so that a draft with other layers can reuse them.
    """
    for_states = ("storage", "mode", "backend")
    replies = {key: value for key, value in settings.identity().items() if key not in for_states}
    replies |= {"writer": settings.writer()} | writer_identity(target, settings)
    return [[prepare_key, target.identity(), replies], version, stamp]
