"""Predicts a trained draft's acceptance under any sampling settings, without an engine.

Speculation does not change how likely a reply is, so a reply that the target has sampled is as good
as one from a run with the draft. One teacher-forced pass of the draft over it then tells, for each
guess, the chance that it was accepted, given that the reply has token x there:

    greedy drafting           1 if x is the draft's likeliest token, and else 0
    probabilistic drafting    min(1, q(x) / p(x))

Here p is the target's distribution after temperature, top-k and top-p. The draft's q gets only the
temperature, and is zero outside its vocabulary. `expected_steps` turns these chances into steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from specflow.base.acceptance import DRAFT_TOKENS, ExpectedSteps, expected_steps
from specflow.base.decode_requests import DraftSampleMethod, Request, TargetInput
from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.decoding.sampling import next_token, target_distribution
from specflow.drafts.config import Algorithm
from specflow.generation.backends import Backends, check_backend, check_backend_images
from specflow.generation.config import Generation
from specflow.grammars.state import Grammars
from specflow.states.files import decode_states
from specflow.states.packing import Pack, pack_tokens
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.target.tokenizer import TargetTokenizer

_CHUNK_ROWS = 256  # whose logits are held at a time

# For each way of drafting, an entry for each request. At temperature 0, the two ways are the same.
Predictions = dict[DraftSampleMethod, list[ExpectedSteps]]


def write_replies(
    target: Target,
    requests: Sequence[Request],
    draft_tokens: int = DRAFT_TOKENS,
    generation: Generation | None = None,
) -> list[list[int]]:
    """Have the target write replies for `predict_acceptance`. Any number of drafts can share them.

    They go `draft_tokens` past their limit, because an engine's last step verifies that far.
    """
    context = TargetTokenizer(target).context
    longer = []
    for request in requests:
        limit = min(request.max_new_tokens + draft_tokens, context - len(request.prompt))
        longer.append(replace(request, max_new_tokens=limit))
    max_length = max(len(request.prompt) + request.max_new_tokens for request in longer)
    with _backends(target, generation, max_length, requests) as backends:
        return [reply.tokens for reply in backends.writer().write(longer, lambda: None)]


def predict_acceptance(
    target: Target,
    algorithm: Algorithm,
    folder: Path | None,
    requests: Sequence[Request],
    replies: Sequence[list[int]],
    draft_tokens: int = DRAFT_TOKENS,
    cut: bool = False,
    generation: Generation | None = None,
    progress: Callable[[int], None] = lambda done: None,
) -> Predictions:
    """Return the tokens and the verification steps that a decoder would count for each request.

    Args:
        target: The resolved `target` settings.
        algorithm: The `draft` settings.
        folder: The draft's checkpoint. None means the one at `algorithm.path`.
        requests: The prompts, each with its sampling settings, length limit and any grammar. The
            draft does not see the grammar.
        replies: As from `write_replies`.
        draft_tokens: The length of the chain that it drafts in each step.
        cut: Whether a last step counts only the tokens that fit into the length limit.
        generation: Its `backend` and `batch_size` say how to run the target.
        progress: Called with the number of requests that are done.
    """
    if any(request.images for request in requests):
        algorithm.check_images()
    scorer = _GuessScorer(target, algorithm, folder, draft_tokens)
    pairs = list(zip(requests, replies, strict=True))
    sequences = [TargetInput(request.prompt + reply, request.images) for request, reply in pairs]
    predictions: Predictions = {method: [] for method in get_args(DraftSampleMethod)}
    max_length = max(len(sequence.tokens) for sequence in sequences)
    with _backends(target, generation, max_length, requests) as backends:
        all_states = backends.extractor(scorer.layers).states(sequences)
        for done, ((request, reply), stored) in enumerate(zip(pairs, all_states, strict=True), 1):
            for method, chances in scorer.chances(request, reply, decode_states(stored)).items():
                expected = expected_steps(
                    chances.tolist(), draft_tokens, request.max_new_tokens, cut
                )
                predictions[method].append(expected)
            progress(done)
    return predictions


def _backends(
    target: Target, generation: Generation | None, max_length: int, requests: Sequence[Request]
) -> Backends:
    """Run the target on this machine, and keep its hidden states as it computes them."""
    settings = Generation()
    if generation:
        settings = Generation(backend=generation.backend, batch_size=generation.batch_size)
    check_backend(target, settings)
    has_images = any(request.images for request in requests)
    if has_images:
        check_backend_images(target, settings)
    return Backends(target, settings, max_length, has_images)


class _GuessScorer:
    """A draft with the target's head, which tells how likely each guess is to be accepted."""

    def __init__(
        self, target: Target, algorithm: Algorithm, folder: Path | None, draft_tokens: int
    ) -> None:
        self.draft_tokens = draft_tokens
        self.device = torch.device("cuda" if target.on_gpu() else "cpu")
        self.mixed_precision = target.on_gpu() and target.compute_dtype() != "float32"
        self.grammars = Grammars(target)

        head = load_head(target)
        moved: Any = {
            name: value.to(self.device)
            for name, value in vars(head).items()
            if isinstance(value, Tensor)
        }
        self.head = replace(head, **moved)

        header, weights = algorithm.read(target, Repository(str(folder)) if folder else None)
        self.layers: list[int] = header.architecture["layer_ids"]
        self.draft = algorithm.build(header.architecture)
        self.draft.restore(weights)
        self.draft.to(self.device).eval()
        self.draft.share_embedding(self.head.embedding)

    @torch.no_grad()
    def chances(
        self, request: Request, reply: list[int], states: Tensor
    ) -> dict[DraftSampleMethod, Tensor]:
        """Return `expected_steps`' chances, [reply tokens, draft tokens], for each way of drafting.

        `states` are the target's, for the prompt and the reply.
        """
        if len(reply) < 2:  # the first token comes with the prompt's pass, and takes no step
            return dict.fromkeys(get_args(DraftSampleMethod), torch.zeros(len(reply), 0))
        tokens, start = torch.tensor(request.prompt + reply), len(request.prompt)
        pack = pack_tokens([(0, tokens, torch.arange(len(tokens)) >= start)]).to(self.device)
        pack = pack.with_states(states.to(self.device, torch.float32))
        if not pack.usable.all():
            raise UserError("The target's hidden states are not finite. Set target.dtype=float32.")

        is_likeliest, draft_probs = self._draft_pass(pack, request.temperature)
        if not request.temperature:
            return dict.fromkeys(get_args(DraftSampleMethod), is_likeliest[start:])
        # Guess k of the step that starts after reply token i is at reply token i + 1 + k.
        padded = torch.cat(
            [self._target_probs(request, reply, pack), torch.ones(self.draft_tokens)]
        )
        target_probs = padded[1:].unfold(0, self.draft_tokens, 1)
        # Rounding can put a token of the reply just outside top-p, and so make the ratio 0 / 0.
        ratios = (draft_probs[start:] / target_probs).nan_to_num(0)
        return {"greedy": is_likeliest[start:], "probabilistic": ratios.clamp(max=1)}

    def _draft_pass(self, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        """Return whether each true token is the draft's likeliest, and its probability q.

        Both are [T, draft tokens], by the token after which drafting starts and by the depth.
        """
        is_likeliest = torch.zeros(len(pack.tokens), self.draft_tokens)
        draft_probs = torch.zeros_like(is_likeliest)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            guesses = self.draft(pack, self.draft_tokens)
            for rows in torch.arange(len(guesses.token)).split(_CHUNK_ROWS):
                features, guessed = guesses.features[rows], guesses.token[rows]
                logits = self.draft.adjust_logits(
                    self.draft.lm_head(features), features, pack.tokens[guessed - 1]
                ).float()
                true_ids = self.draft.draft_ids(pack.tokens[guessed])
                cells = (guessed - 1 - guesses.depth[rows], guesses.depth[rows])
                is_likeliest[cells] = (logits.argmax(-1) == true_ids).float().cpu()
                if temperature:
                    probs = (logits / temperature).softmax(-1)
                    true_probs = probs.gather(1, true_ids.clamp(min=0)[:, None])[:, 0]
                    draft_probs[cells] = true_probs.where(true_ids >= 0, 0).cpu()
        return is_likeliest, draft_probs

    def _target_probs(self, request: Request, reply: list[int], pack: Pack) -> Tensor:
        """Return the probability p [reply tokens] with which each token was sampled."""
        grammar = self.grammars.start(request.grammar) if request.grammar else None
        probs = []
        for positions in torch.arange(len(reply)).split(_CHUNK_ROWS):
            indices = len(request.prompt) + positions
            choices = [next_token(request, reply[:end], grammar) for end in positions.tolist()]
            distribution = target_distribution(self.head.logits(pack.last[indices - 1]), choices)
            probs.append(distribution.gather(1, pack.tokens[indices, None])[:, 0].cpu())
        return torch.cat(probs)
