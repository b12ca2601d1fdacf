"""Reads the requests in vLLM's log, and keeps the lines of any log from becoming prompts."""

import ast
import re
from typing import Any, TextIO

from specflow.base.errors import UserError
from specflow.data.readers.formatted_prompts import prompt_messages
from specflow.data.readers.lines import numbered_lines
from specflow.data.readers.values import Assembled, KnownFormError, RawRows, RowError, parse_json

_LEVEL = r"\b(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b"
_TIME = r"\d\d:\d\d:\d\d"
_LOG_LINE = re.compile(
    rf"""
    .{{0,80}}? ( {_LEVEL} \W .{{0,20}}? {_TIME} | {_TIME} .{{0,60}}? {_LEVEL} )
    | (\(.{{1,40}}\)\s)? \[? {_LEVEL} [:\]]                  # as uvicorn and `logging` write it
    | .{{0,120}}? "(GET|POST)\s/\S*\sHTTP/                   # a web server's access log
    | \[? \d{{4}}[-/]\d\d[-/]\d\d [T\s] {_TIME}
    | time=\S+\slevel=
    """,
    re.VERBOSE,
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_VLLM_LINE = re.compile(
    rf"^[^'\"\n]{{0,120}}?{_LEVEL} \d\d-\d\d {_TIME}\S* \[?\S+:\d+\]", re.MULTILINE
)
_REQUEST = re.compile(
    r"(?:Received\srequest|Request)\s(?P<id>\S+?)"
    r"(?:(?P<body>\sJSON\sbody:\s)|(?:\sdetails)?:\sprompt:\s)"
)
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
_MAX_PREFIX = 500  # characters before a request's prompt or body


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def is_log_line(line: str) -> bool:
    return bool(_LOG_LINE.match(line))


def is_server_log(head: str) -> bool:
    """Tell a log by its start. That of vLLM may be mostly banners and progress bars."""
    head = without_colours(head)
    lines = [line.strip() for line in head.split("\n", 200)[:200] if line.strip()]
    if sum(map(is_log_line, lines)) > len(lines) / 2:
        return True
    return len(_VLLM_LINE.findall(head)) >= 3 or any(
        _VLLM_LINE.match(line) and _REQUEST.search(line, 0, _MAX_PREFIX) for line in lines
    )


def server_log_rows(text: TextIO, name: str) -> RawRows:
    """Yield each request that the log has as a JSON body, or else as a formatted prompt."""
    has_requests = has_bodies = False
    for number, line in numbered_lines(text):
        origin = f"{name}:{number}"
        if isinstance(line, RowError):
            yield origin, line
            continue
        match = _REQUEST.search(line, 0, _MAX_PREFIX)
        # A reply that the log quotes may have the same words in it.
        if not match or "Generated response" in line[: match.start()]:
            continue
        has_bodies = has_bodies or bool(match["body"])
        if has_bodies and not match["body"]:  # the same request again, with less to go by
            continue
        has_requests = True
        read = _body_row if match["body"] else _prompt_row
        try:
            yield origin, read(match["id"], without_colours(line[match.end() :]).strip())
        except RowError as error:
            yield origin, KnownFormError(str(error))
    if not has_requests:
        raise UserError(
            f"{name} is a log with no prompts in it. vLLM logs them with --enable-log-requests and "
            "VLLM_LOGGING_LEVEL=DEBUG. If each line really is a prompt, use data.format=text."
        )


def _body_row(request_id: str, text: str) -> Assembled:
    try:
        body = parse_json(text)
    except RowError:
        raise RowError("the request's body is not JSON; --max-log-len may cut it off") from None
    # Only its id tells a request for embeddings from one to the Responses API.
    if isinstance(body, dict) and "input" in body and not request_id.startswith("resp"):
        raise RowError("it is not a chat request")
    return Assembled({"request": body}, "vLLM's request log (JSON bodies)")


def _prompt_row(request_id: str, text: str) -> Assembled:
    literal = _STRING_LITERAL.match(text)
    if not literal:
        raise RowError("the log does not have this request's prompt as text")
    if request_id.startswith(("embd", "pool", "score", "rerank", "classify", "tokn", "tokenize")):
        raise RowError("it is not a chat request")
    try:
        prompt: Any = ast.literal_eval(literal[0])
    except (SyntaxError, ValueError):
        raise RowError("the request's prompt is damaged") from None
    messages = prompt_messages(prompt, is_chat=request_id.startswith("chat"))
    return Assembled({"request": {"messages": messages}}, "vLLM's request log (prompts)")
