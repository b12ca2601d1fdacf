"""`specflow stream` answers one prompt in the terminal, with accepted draft tokens coloured."""

import argparse

from rich.console import Console

from specflow.api import load
from specflow.grammars.source import check_grammar
from specflow.reporting.terminal import plain, say

# The options and their types. Those that are left out keep the defaults of `load` and `stream`.
_LOAD_OPTIONS = {
    "target": str,
    "draft": str,
    "num_draft_tokens": int,
    "tree_width": int,
    "lookup": int,
}
_STREAM_OPTIONS = {
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "seed": int,
    "grammar": str,
}
_HELP = {
    "target": "a folder or hub name; by default the one that the draft was trained for",
    "draft": "a trained draft or a smaller LLM (folder or hub name), or ngram",
    "grammar": "a .gbnf or JSON-schema file",
    "seed": "",
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow stream", description="Answer one prompt.")
    parser.add_argument("prompt")
    for name, option_type in (_LOAD_OPTIONS | _STREAM_OPTIONS).items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=option_type, help=_HELP.get(name, f"as eval.{name}"))
    options = parser.parse_args(arguments)
    given = {name: value for name, value in vars(options).items() if value is not None}
    load_options = {name: given[name] for name in _LOAD_OPTIONS if name in given}
    stream_options = {name: given[name] for name in _STREAM_OPTIONS if name in given}

    check_grammar(options.grammar, "--grammar")  # before the slow loading
    stream = load(**load_options).stream(options.prompt, **stream_options)
    console = Console()
    for text, is_drafted in stream:
        console.print(plain(text, "green" if is_drafted else ""), end="", soft_wrap=True)
    console.print()

    completion = stream.completion
    summary = f"{len(completion.tokens)} tokens, {completion.tokens_per_second:.1f} tokens/s"
    if options.draft is not None:
        summary += f", acceptance length {completion.acceptance_length:.2f} (draft tokens in green)"
    say(summary, "dim", stderr=True)
