"""`specflow stream`: answer one prompt in the terminal, with accepted draft tokens coloured."""

import argparse

from rich.console import Console

from specflow.api import load
from specflow.grammars.source import check_grammar
from specflow.reporting.terminal import plain, say

_LOADING = {"target": str, "draft": str, "num_draft_tokens": int, "tree_width": int, "lookup": int}
_DECODING = {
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
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow stream", description="Answer one prompt.")
    parser.add_argument("prompt")
    for name, kind in (_LOADING | _DECODING).items():
        text = _HELP.get(name, "" if name == "seed" else f"as eval.{name}")
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text)
    given = {k: v for k, v in vars(parser.parse_args(arguments)).items() if v is not None}
    check_grammar(given.get("grammar"), "--grammar")
    model = load(**{name: given[name] for name in _LOADING if name in given})
    stream = model.stream(given["prompt"], **{n: given[n] for n in _DECODING if n in given})
    console = Console()
    for text, drafted in stream:
        console.print(plain(text, "green" if drafted else ""), end="", soft_wrap=True)
    done = stream.completion
    console.print()
    summary = f"{len(done.tokens)} tokens, {done.tokens_per_second:.1f} tokens/s"
    if "draft" in given:
        summary += f", acceptance length {done.acceptance_length:.2f} (draft tokens in green)"
    say(summary, "dim", stderr=True)
