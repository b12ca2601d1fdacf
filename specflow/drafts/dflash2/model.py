"""The DFlash2 network: DFlash's layers between convolutions, and a selector on top.

The convolutions hand each slot the state of the one before it, which attention would otherwise
have to learn. The selector takes a slot's best candidates, and ranks them again by how well each
follows the token that was chosen before it.

Shapes: n blocks of B slots, hidden size H, K candidates, rank r.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from specflow.drafts.dflash.model import DFlashDraft
from specflow.drafts.dflash2.config import DFlash2, DFlash2Architecture
from specflow.drafts.draft import ParameterGroup, ScoredGuesses
from specflow.drafts.nn.attention import Attend
from specflow.drafts.nn.layers import look_up
from specflow.runtime.cpu.linear import Linear

_SELECTOR_STD = 0.02
_BEFORE, _AFTER = 0, 1  # the two convolutions around a sublayer


class Convolutions(nn.Module):
    """Two causal convolutions along a block, whose kernels change with the sublayer's input."""

    def __init__(self, shape: DFlash2Architecture) -> None:
        super().__init__()
        self.taps = shape.conv_kernel_size
        self.groups = shape.hidden_size // shape.conv_group_size
        # Both start as the identity.
        self.base_kernel = nn.Parameter(torch.zeros(2, self.taps, shape.hidden_size))
        self.base_kernel.data[:, 0] = 1
        self.kernel_projection = Linear(shape.hidden_size, 2 * self.taps * self.groups)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, x: Tensor, block_size: int, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Convolve `x` [n * B, H], apply the sublayer, and convolve its output."""
        changes = self.kernel_projection(x).view(-1, block_size, 2, self.taps, self.groups, 1)
        output = sublayer(self._convolve(x, _BEFORE, changes))
        return self._convolve(output, _AFTER, changes)

    def _convolve(self, x: Tensor, side: int, changes: Tensor) -> Tensor:
        blocks, block_size = changes.shape[:2]
        grouped = x.view(blocks, block_size, self.groups, -1)
        base = self.base_kernel[side].view(self.taps, self.groups, -1)
        output = grouped * (base[0] + changes[:, :, side, 0])
        for tap in range(1, self.taps):
            earlier = pad(grouped, (0, 0, 0, 0, tap, 0))[:, :block_size]  # zeros before the anchor
            output = output + earlier * (base[tap] + changes[:, :, side, tap])
        return output.view_as(x)


class CandidateSelector(nn.Module):
    def __init__(self, shape: DFlash2Architecture) -> None:
        super().__init__()
        self.top_k, rank = shape.selector_top_k, shape.selector_rank
        self.predecessor_codebook = nn.Parameter(torch.empty(shape.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(shape.vocab_size, rank))
        self.hidden_projection = Linear(shape.hidden_size, rank)
        for weight in self.parameters():
            nn.init.normal_(weight, std=_SELECTOR_STD)

    def forward(
        self, logits: Tensor, features: Tensor, previous_tokens: Tensor, candidates: Tensor
    ) -> Tensor:
        """Return the scores [n, K] of the candidates [n, K]: their logits, plus how they follow."""
        previous = look_up(self.predecessor_codebook, previous_tokens)
        wanted = previous * self.hidden_projection(features)  # [n, r]
        fit = (look_up(self.successor_codebook, candidates) * wanted[:, None]).sum(-1)
        return logits.gather(1, candidates) + fit.to(logits.dtype)


class DFlash2Draft(DFlashDraft):
    settings: DFlash2
    distils_adjusted_logits = False  # the selector learns from `extra_loss` alone

    def __init__(self, shape: DFlash2Architecture, settings: DFlash2) -> None:
        super().__init__(shape, settings)
        for layer in self.layers:
            layer.attention_conv, layer.mlp_conv = Convolutions(shape), Convolutions(shape)
        self.candidate_selector = CandidateSelector(shape)
        self.logit_cap = shape.logit_cap

    def run_layer(self, index: int, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        layer, flat_positions = self.layers[index], positions.flatten()
        block_size = positions.shape[1]

        def attention(x: Tensor) -> Tensor:
            query = layer.self_attn.query(x, flat_positions)
            key_value = layer.self_attn.key_value(x, flat_positions)
            return layer.self_attn.o_proj(attend(index, query, key_value).flatten(1))

        state = state + layer.attention_conv(layer.input_layernorm(state), block_size, attention)
        return state + layer.mlp_conv(layer.post_attention_layernorm(state), block_size, layer.mlp)

    def cap_logits(self, logits: Tensor) -> Tensor:
        return self.logit_cap * (logits / self.logit_cap).tanh() if self.logit_cap else logits

    def adjust_logits(self, logits: Tensor, features: Tensor, previous_tokens: Tensor) -> Tensor:
        """Only the candidates can be guessed."""
        with torch.no_grad():
            candidates = logits.topk(self.candidate_selector.top_k).indices
            capped = self.cap_logits(logits)
            scores = self.candidate_selector(capped, features, previous_tokens, candidates)
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)

    def extra_loss(self, guesses: ScoredGuesses) -> Tensor:
        """The cross-entropy of picking the teacher's best token among the candidates.

        Where it is not one of them, it takes the place of the last.
        """
        candidates = guesses.head_logits.topk(self.candidate_selector.top_k).indices
        best = guesses.teacher_log_probs.argmax(-1, keepdim=True)
        is_candidate = (candidates == best).any(-1, keepdim=True)
        candidates[:, -1:] = candidates[:, -1:].where(is_candidate, best)
        scores = self.candidate_selector(
            self.cap_logits(guesses.head_logits),
            guesses.features,
            guesses.previous_tokens,
            candidates,
        )
        labels = (candidates == best).int().argmax(-1)
        return self.settings.selector_weight * cross_entropy(
            scores.float(), labels, reduction="none"
        )

    def parameter_groups(self) -> list[ParameterGroup]:
        """Muon suits hidden matrices, and not tables with a row for each token."""
        selector = self.candidate_selector
        tables = [selector.predecessor_codebook, selector.successor_codebook]
        group = ParameterGroup(tables, optimizer="adamw", weight_decay=0.0)
        return [*super().parameter_groups(), group]
