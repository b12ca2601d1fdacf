"""Run GuideLLM's command line on prompts that each hold a whole request's fields as JSON.

GuideLLM's own data sets have no place for a grammar, and given tools it would force or forbid a
call.
"""

import json
from typing import Any

from guidellm.__main__ import cli
from guidellm.backends.openai.request_handlers import (
    ChatCompletionsRequestHandler,
    OpenAIRequestHandlerFactory,
)
from specflow_worker import tie_to_parent


class WholeRequests(ChatCompletionsRequestHandler):
    """Lays the fields that a prompt holds over the request body that GuideLLM has built."""

    def format(self, data: Any, history: Any = None, **options: Any) -> Any:
        arguments: Any = super().format(data, history, **options)
        arguments.body |= json.loads(data.columns["text_column"][0])
        return arguments


# This is outside the guard below because GuideLLM's worker processes import this file too.
factory: Any = OpenAIRequestHandlerFactory
factory.registry["/v1/chat/completions"] = WholeRequests

if __name__ == "__main__":
    tie_to_parent()
    cli()
