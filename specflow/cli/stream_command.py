"""`specflow stream` answers one prompt in the terminal, with accepted draft tokens coloured."""

import argparse
from inspect import signature

from rich.console import Console

from specflow.api import load
from specflow.grammars.source import check_grammar
from specflow.reporting.terminal import plain, say

_EVAL_OPTIONS = {
    "num_draft_tokens": int,
    "tree_width": int,
    "lookup": int,
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow stream", description="Answer one prompt.")
    add = parser.add_argument
    add("prompt")
    add("--target", help="a folder or hub name; by default the one that the draft was trained for")
    add("--draft", help="a trained draft or a smaller LLM (folder or hub name), or ngram")
    for name, option_type in _EVAL_OPTIONS.items():
        add(f"--{name.replace('_', '-')}", type=option_type, help=f"as eval.{name}")
    add("--seed", type=int)
    add("--grammar", help="a .gbnf or JSON-schema file")
    options = parser.parse_args(arguments)
    # The options that are left out keep the defaults of `load` and `stream`.
    given = {name: value for name, value in vars(options).items() if value is not None}
    for_load = {name: given.pop(name) for name in signature(load).parameters if name in given}

    check_grammar(options.grammar, "--grammar")  # before the slow loading
    stream = load(**for_load).stream(**given)
    console = Console()
    for text, is_drafted in stream:
        console.print(plain(text, "green" if is_drafted else ""), end="", soft_wrap=True)
    console.print()

    completion = stream.completion
    summary = f"{len(completion.tokens)} tokens, {completion.tokens_per_second:.1f} tokens/s"
    if options.draft is not None:
        summary += f", acceptance length {completion.acceptance_length:.2f} (draft tokens in green)"
    say(summary, "dim", stderr=True)
