"""Choose the vocabulary that a trained draft is served with, for `draft.vocab_size=auto`.

The head takes much of training's time, so a draft learns on few tokens. But its rows are the
target's, and so the draft can say others too, above all those that it copies from its prompt. More
tokens make each of its steps slower, and they are added only as far as the speed-up rises.
"""

from collections.abc import Callable

from torch import Tensor

from specflow.drafts.config import Algorithm
from specflow.drafts.draft import Draft
from specflow.drafts.vocabulary import choose_vocabulary
from specflow.target.head import TargetHead

_LEAST_GAIN = 1.01  # over a smaller vocabulary, as a few more accepted tokens may be chance


def widest_that_pays(
    draft: Draft,
    algorithm: Algorithm,
    head: TargetHead,
    token_counts: Tensor,
    speedup: Callable[[Draft], float],
) -> Draft:
    """Try each doubling of the vocabulary, and keep that with the best forecast `speedup`."""
    best, best_speedup, size = draft, None, len(draft.d2t)
    while size < len(token_counts):
        size *= 2
        wider = _widened(draft, algorithm, choose_vocabulary(token_counts, size), head)
        if wider is None:
            break
        best_speedup, wider_speedup = best_speedup or speedup(draft), speedup(wider)
        if wider_speedup >= _LEAST_GAIN * best_speedup:
            best, best_speedup = wider, wider_speedup
    return best


def _widened(
    draft: Draft, algorithm: Algorithm, vocabulary: Tensor, head: TargetHead
) -> Draft | None:
    """Return None if it has trained weights for each token beside `lm_head`, as DSpark does."""
    wider = algorithm.build(draft.architecture | {"draft_vocab_size": len(vocabulary)})
    state = draft.state_dict() | draft.head_for(vocabulary, head)
    if any(tensor.shape != state[name].shape for name, tensor in wider.state_dict().items()):
        return None
    wider.restore(draft.export(state))
    return wider
