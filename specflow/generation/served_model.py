"""Find out which model `generate.server.url` really serves, and whether it is the target."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from specflow.base.errors import UserError
from specflow.base.files import digest, read_json, user_cache, write_json
from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.target.config import Target

_COMPARED_TOKENS = 256
_MIN_AGREEMENT = 0.8  # rounding and quantisation change far fewer of the best tokens than this


def other_served_model(server: ServerSettings, target: Target) -> str | None:
    """Return the name of what the server has loaded, unless that is the target's name.

    The last answer is remembered, so that a finished run is found after its server has gone.
    """
    memory = user_cache() / "servers" / digest([server.url, server.model, target.path])
    try:
        entry = Endpoint(server).model_entry("generate.server.model", 0, target.path)
        served = str(entry.get("root") or entry["id"])  # vLLM's `id` may be any alias
        with suppress(OSError):
            write_json(memory, served)
    except UserError:
        try:
            served = str(read_json(memory))
        except (OSError, ValueError):
            return None
    names = {_last_part(name) for name in (target.path, target.adapter) if name}
    return None if _last_part(served) in names else served


def _last_part(name: str) -> str:
    return PurePosixPath(name).name.casefold()


def doubt_about_server(target: Target, artifact: Path) -> str | None:
    """Say so if the held-out replies, which are greedy, are not the target's own best tokens."""
    import torch

    from specflow.states.corpus import Corpus, StoredStates
    from specflow.states.files import decode_states
    from specflow.target.head import load_head

    corpus = Corpus(artifact, "held_out")
    stored = StoredStates(corpus)
    last_states: list[torch.Tensor] = []
    next_tokens: list[torch.Tensor] = []
    for index in range(len(corpus)):
        if sum(map(len, next_tokens)) >= _COMPARED_TOKENS:
            break
        tokens, mask = corpus.sample(index)
        if corpus.grammar(index) is None:  # a grammar overrules the best token
            before_reply = mask.nonzero()[:_COMPARED_TOKENS, 0] - 1
            last_states.append(decode_states(stored.sample(index))[before_reply, -1])
            next_tokens.append(tokens[before_reply + 1])
    if not next_tokens:
        return None
    best_tokens = load_head(target).logits(torch.cat(last_states)).argmax(-1)
    agreement = float((best_tokens == torch.cat(next_tokens)).float().mean())
    if agreement >= _MIN_AGREEMENT:
        return None
    return (
        f"Only {agreement:.0%} of the server's greedy tokens are those that {target.path} would "
        "write, so it probably serves another model. Serve the target, and use force=[generate]."
    )
