"""Reads the requests in vLLM's log, be its lines text or JSON."""

import ast
import re
from typing import Any

from specflow.base.errors import UserError
from specflow.data.logs.apis import read_request
from specflow.data.logs.form import Request, Sampling
from specflow.data.logs.openai_completions import CompletionRequest
from specflow.data.values import (
    KnownFormError,
    RawRows,
    RowError,
    as_text,
    parse_json,
    to_json_data,
)

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Before the level, there may be the name of a process, and what Docker or Kubernetes adds.
_LINE_START = re.compile(
    r"[^'\"\n]{0,160}?\b(DEBUG|INFO|WARNING|ERROR|CRITICAL) "
    r"\d\d-\d\d \d\d:\d\d:\d\d\S* \[?\S+:\d+\] "
    r"|[^'\"\n]{0,160}?\bINFO: {5}"  # of Uvicorn, its web server
)
_REQUEST = re.compile(
    r"(?:Received request|Request) (?P<id>\S+?)"
    r"(?: (?P<body>JSON body)|(?: details)?: (?P<prompt>prompt)|: params): "
)
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
_SETTING = re.compile(rf"\b({'|'.join(Sampling.model_fields)})=(-?[\d.e-]+)[,)]")
_GRAMMAR = re.compile(r"\b(structured_outputs|guided_decoding)=(?!None)")


def is_json_record(row: Any) -> bool:
    """Tell a line that vLLM writes with `--logging-config.formatter json`."""
    if not isinstance(row, dict) or not row.keys() >= {"levelname", "name", "message"}:
        return False
    return str(row["name"]).partition(".")[0] in ("vllm", "uvicorn")


def _message(row: Any) -> str:
    """Return what a line of vLLM's log says, or nothing if the row is not one."""
    if isinstance(row, RowError):
        raise row
    if isinstance(row, dict):
        return as_text(row.get("message"))
    line = _COLOUR.sub("", row) if isinstance(row, str) else ""
    start = _LINE_START.match(line)
    return line[start.end() :].strip() if start else ""


def logged_requests(raw_rows: RawRows, name: str) -> RawRows:
    """Yield each request as a `Request`, from its JSON body, or else from its formatted prompt.

    A part of a rotated log may have no request. A file without a line of vLLM's is refused.
    """
    is_vllms = has_bodies = False
    waiting: dict[str, tuple[str, Request]] = {}  # a prompt, whose settings may be on a later line
    for origin, row in raw_rows:
        try:
            message = _message(row)
            is_vllms |= bool(message)
            match = _REQUEST.match(message)
            if not match or (has_bodies and not match["body"]):
                continue
            text = message[match.end() :]
            time = row.get("asctime") if isinstance(row, dict) else None  # text lacks the year
            if match["body"] or match["prompt"]:
                has_bodies = bool(match["body"])
                yield from waiting.values()
                waiting.clear()
            if match["body"]:
                request = _body_request(match["id"], text)
                request.time = time
                yield origin, request
                continue
            if match["prompt"]:
                request, text = _prompt_request(match["id"], text)
                request.time = time
                waiting[match["id"]] = origin, request
            if match["id"] in waiting and "SamplingParams(" in text:
                origin, request = waiting.pop(match["id"])
                if _GRAMMAR.search(text):
                    raise RowError("its grammar is not in the log. Log the JSON bodies")
                request.sampling = Sampling.read(dict(_SETTING.findall(text))).sampling()
                yield origin, request
        except RowError as error:
            yield origin, KnownFormError(str(error))
    yield from waiting.values()
    if not is_vllms:
        raise no_prompts_error(name)


def no_prompts_error(name: str) -> UserError:
    return UserError(
        f"{name} is a log with no prompts in it. vLLM logs them with --enable-log-requests and "
        "VLLM_REQUEST_BODY_LOG_LEVEL=INFO. If each line really is a prompt, use "
        "data.format=text, and for another program's log, data.format=MODULE.FUNCTION."
    )


def _body_request(request_id: str, text: str) -> Request:
    try:
        body = parse_json(text)
    except RowError:
        body = None
    if not isinstance(body, dict):
        raise RowError("the request's body is not JSON; --max-log-len may cut it off")
    # Only its id tells a request for embeddings from one to the Responses API.
    if "input" in body and not request_id.startswith("resp"):
        raise RowError("it is not a chat request")
    request = read_request(body)
    request.api, request.columns = "vLLM's", ["JSON bodies"]
    return request


def _prompt_request(request_id: str, text: str) -> tuple[Request, str]:
    """Return the request of the prompt that the text starts with, and the rest of the text."""
    literal = _STRING_LITERAL.match(text)
    if not literal:
        raise RowError("the log does not have this request's prompt as text")
    if request_id.startswith(("embd", "pool", "score", "rerank", "classify", "tokn", "tokenize")):
        raise RowError("it is not a chat request")
    try:
        prompt = to_json_data(ast.literal_eval(literal[0]))
    except (SyntaxError, ValueError):
        raise RowError("the request's prompt is damaged") from None
    request = CompletionRequest.read({"prompt": prompt}).request(request_id.startswith("chat"))
    request.api, request.columns = "vLLM's", ["prompts"]
    return request, text[literal.end() :]
