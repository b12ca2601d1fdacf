"""Defines what all forms share: how a row is matched against one, and the request that it gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from specflow.data.columns import bare_key, bare_keys, key_name, unpacked
from specflow.data.values import RowError, as_list, as_text, parse_if_text

# An object and a list, which a table may keep as JSON text.
_FROM_TEXT = BeforeValidator(lambda value: parse_if_text(value, "a cell"))
Object = Annotated[dict[str, Any], _FROM_TEXT]
Items = Annotated[list[Any], BeforeValidator(lambda value: as_list(value, "a cell"))]

USE_A_FUNCTION = "To read such rows, write a function for data.format=MODULE.FUNCTION"


@dataclass
class Request:
    """A logged request. Its messages, tools and grammar are in any form that the readers take."""

    api: str
    messages: list[Any]
    system: Any = None
    tools: Any = None
    grammar: Any = None
    model: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    template_options: dict[str, Any] = field(default_factory=dict)
    image_options: Any = None  # which change the prompt only if it has images
    previous_response_id: str | None = None
    allows_prefill: bool = False  # the response continues a last message of the assistant
    # The log's form adds these.
    response: Any = None
    recorded: dict[str, Any] | None = None  # as in `Chat`
    time: Any = None  # as the log has it
    columns: list[str] = field(default_factory=list)  # where the prompt and the response were


class Form(BaseModel):
    """An object, each of whose keys is a field, is listed as `harmless`, or refuses the row.

    Keys match whatever their letter case and underscores, so `topP` is `top_p`. An empty value is
    no value. A field of the type None is a known key whose effect specflow cannot reproduce.
    """

    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    label: ClassVar[str] = "the request"
    # These three list keys, with spaces between them, and add to those of the base classes.
    harmless: ClassVar[str] = ""
    groups: ClassVar[str] = ""  # objects whose keys are fields: text.format is `text_format`
    wrappers: ClassVar[str] = ""  # objects whose keys count as this one's own
    # Of a log's row or a response, in which no other key can have changed the prompt.
    ignores_other_keys: ClassVar[bool] = False

    @classmethod
    @cache
    def fields_by_key(cls) -> dict[str, str]:
        return {bare_key(name): name for name in cls.model_fields}

    @classmethod
    @cache
    def listed(cls, name: str) -> frozenset[str]:
        """Return the `bare_key`s of the list "harmless", "groups" or "wrappers"."""
        return bare_keys(" ".join(vars(base).get(name, "") for base in cls.__mro__))

    @classmethod
    @cache
    def read_keys(cls) -> frozenset[str]:
        return cls.listed("groups").union(cls.listed("wrappers"), cls.fields_by_key())

    @model_validator(mode="before")
    @classmethod
    def _fields(cls, value: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, cell in cls._declared(value, ()):
            if name in fields and as_text(fields[name]) != as_text(cell):
                raise RowError(f"{cls.label} has two values for {name}")
            fields[name] = cell
        return fields

    @classmethod
    def _declared(cls, value: Any, group: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        label = key_name(".".join(group)) if group else cls.label
        value = parse_if_text(value, label)
        if not isinstance(value, dict):
            raise RowError(f"{label} must be an object, not {value!r:.40}")
        for key, cell in value.items():
            if cell in (None, "", [], {}):
                continue
            path = bare_key("".join((*group, key)))
            if path in cls.fields_by_key():
                yield cls.fields_by_key()[path], cell
            elif path in cls.listed("wrappers"):
                yield from cls._declared(cell, ())
            elif bare_key(key) and path in cls.listed("groups"):
                yield from cls._declared(cell, (*group, key))
            elif not cls.ignores_other_keys and bare_key(key) not in cls.listed("harmless"):
                raise RowError(f"{label} has the unknown key {key_name(key)}. {USE_A_FUNCTION}")

    @classmethod
    def read(cls, value: Any) -> Self:
        """Match a value against this form, or raise a `RowError` that names the key at fault."""
        try:
            return cls.model_validate(value)
        except ValidationError as errors:
            error = errors.errors()[0]
        key = key_name(".".join(map(str, error["loc"])))
        if error["type"] in ("none_required", "literal_error"):
            raise RowError(f"{cls.label} sets {key}, whose effect specflow cannot reproduce")
        raise RowError(f"{key} of {cls.label} is wrong: {error['msg'].lower()}")


class Sampling(Form):
    """The settings of `Chat.sampling`, which the forms of requests inherit."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float | None], _FROM_TEXT] | None = None

    def sampling(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in Sampling.model_fields}
        if self.logit_bias:  # a table pads it with nulls for the tokens of other rows
            biases = self.logit_bias.items()
            settings["logit_bias"] = {token: bias for token, bias in biases if bias is not None}
        return {name: value for name, value in settings.items() if value not in (None, {})}


class ServedRequest(Sampling):
    """What OpenAI's and Anthropic's requests share, with the keys that vLLM adds to them."""

    # These say where a reply ends, how it is delivered, or who asked. None reaches the prompt.
    harmless = (
        "max_tokens max_completion_tokens max_output_tokens min_tokens stop stop_sequences "
        "stop_token_ids ignore_eos n best_of seed stream stream_options stream_interval logprobs "
        "top_logprobs prompt_logprobs logprob_token_ids echo user metadata store service_tier "
        "safety_identifier prompt_cache_key prompt_cache_retention prompt_cache_options "
        "cache_control cache_salt priority request_id session_id "
        "parallel_tool_calls include_reasoning thinking_token_budget include_stop_str_in_output "
        "skip_special_tokens spaces_between_special_tokens return_token_ids return_token_offsets "
        "return_tokens_as_token_ids return_prompt_text return_weight_versions return_mm_kwargs "
        "routed_experts_prompt_start mm_payload media_io_kwargs length_penalty "
        "kv_transfer_params ec_transfer_params truncation_side repetition_detection prediction "
        "modalities moderation timeout max_retries extra_headers disable_fallback "
        "disable_any_whitespace disable_additional_properties whitespace_pattern backend "
        "backend_was_auto"
    )
    groups = "structured_outputs"

    model: str | None = None
    chat_template_kwargs: Object = {}
    mm_processor_kwargs: Any = None
    response_format: Object | None = None
    structured_outputs_json: Any = None
    structured_outputs_grammar: Any = None
    structured_outputs_json_object: bool = False
    json_schema: Any = None
    grammar: Any = None
    guided_json: Any = None
    guided_grammar: Any = None
    guided_regex: None = None
    guided_choice: None = None
    truncate_prompt_tokens: None = None
    allowed_token_ids: None = None
    bad_words: None = None
    use_beam_search: Literal[False] = False
    tool_choice: Any = None
    function_call: Any = None

    def served(self, api: str, messages: Any, effort: str | None = None, **more: Any) -> Request:
        """Build the request. `effort` is its reasoning effort, wherever the API has that."""
        for choice in map(unpacked, (self.tool_choice, self.function_call)):
            check_tool_choice(choice.get("type", "named") if isinstance(choice, dict) else choice)
        request = Request(api, messages, model=self.model, sampling=self.sampling(), **more)
        request.template_options = template_options(self.chat_template_kwargs, effort)
        request.image_options = self.mm_processor_kwargs
        request.grammar = (
            self.structured_outputs_json
            or self.structured_outputs_grammar
            or ({"type": "json_object"} if self.structured_outputs_json_object else None)
            or (self.json_schema or self.grammar or self.guided_json or self.guided_grammar)
            or _checked_format(self.response_format)
            or _checked_format(request.grammar)
        )
        return request


def check_tool_choice(kind: Any) -> None:
    """Refuse a forced call, which vLLM constrains by a grammar of the server's tool parser.

    With "none", vLLM renders the same prompt and samples freely. It only parses no calls.
    """
    if kind is not None and str(kind).lower() not in ("auto", "none"):
        raise RowError("its tool_choice forces a call, whose grammar specflow cannot reproduce")


def template_options(kwargs: Any, effort: str | None = None) -> dict[str, Any]:
    """Return what vLLM gives the template for `chat_template_kwargs` and a reasoning effort."""
    if not isinstance(kwargs, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {kwargs!r:.40}")
    for key in ("chat_template", "documents", "tools", "tokenize"):
        if kwargs.get(key):
            raise RowError(f"it sets chat_template_kwargs.{key}, which specflow cannot reproduce")
    overwritten = ("add_generation_prompt", "continue_final_message")  # by vLLM
    options = {
        key: value for key, value in kwargs.items() if value is not None and key not in overwritten
    }
    if effort is not None:
        options["reasoning_effort"] = effort
        options.setdefault("enable_thinking", effort != "none")
    return options


def _checked_format(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    kind = response_format.get("type") if response_format else None
    if kind not in (None, "text", "json_object", "json_schema"):
        raise RowError(f"the request has a response format of the unknown type {kind!r:.40}")
    return response_format if kind else None


def check_finish(reason: Any) -> None:
    """Raise a `RowError` unless a reply has come to its own end, a stop string or its limit."""
    if reason and bare_key(str(reason)) not in _FINISHES:
        raise RowError(f"the request failed: its finish reason is {reason!r:.40}")


_FINISHES = bare_keys(
    "stop length tool_calls function_call end_turn max_tokens stop_sequence tool_use eos eos_token "
    "refusal model_context_window_exceeded tool_call repetition"
)
