"""Draft tokens as a tree, of which a chain is the simplest, and the rule that accepts them.

A draft that offers "x y", "x z" and "w" to follow the reply so far is this tree:

    ROOT - x - y        node      0     1  2  3
      |    |            tokens    x     y  z  w
      |    + - z        parents   ROOT  0  0  ROOT
      + - w

If the target chooses x after ROOT, z after x, and q after z, then `verify` accepts the nodes
[0, 2], and the step adds the tokens [x, z, q].
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

ROOT = -1  # the node that stands for the last token of the reply so far


class DrawnGuess(NamedTuple):
    """A draft token that was sampled, with the distribution that it came from."""

    token: int
    probabilities: "Tensor"  # [draft vocabulary]
    vocabulary: "Tensor"  # [draft vocabulary], the target's token ids


@dataclass
class Tree:
    """One sequence's draft. Nodes are numbered as they are added, so parents come first."""

    tokens: list[int] = field(default_factory=list)  # by node
    parents: list[int] = field(default_factory=list)  # by node
    # Of a chain that was sampled, by how many draft tokens come before each.
    drawn: dict[int, DrawnGuess] = field(default_factory=dict)
    _children: dict[tuple[int, int], int] = field(default_factory=dict)  # (node, token) -> child

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that holds `token`, if there is one."""
        return self._children.get((node, token))

    def extend(self, node: int, tokens: Iterable[int]) -> int:
        """Add a chain of tokens below `node`, sharing nodes that exist. Returns its last node."""
        for token in tokens:
            if (node, token) not in self._children:
                self._children[node, token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(node)
            node = self._children[node, token]
        return node

    def path(self, node: int) -> list[int]:
        """The nodes from below the root down to `node`, inclusive."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path_tokens(self, node: int) -> list[int]:
        """The tokens along `path(node)`."""
        return [self.tokens[step] for step in self.path(node)]


def verify(
    tree: Tree, choose: Callable[[int, list[int]], int], stop_ids: Container[int]
) -> tuple[list[int], list[int]]:
    """Follow the target's choices down the tree. Returns the accepted nodes and the new tokens.

    `choose(node, new tokens so far)` is the token that the target picks after a node. A draft token
    is accepted if it is that very token. For a draft that always offers its best guesses, this is
    rejection sampling: x is accepted with probability p(x), and after a rejection the token
    follows p without x. Where the guess was sampled, `choose` does the rejection sampling itself.

    The new tokens end with one that the draft did not offer, or with a stop token.
    """
    accepted_nodes: list[int] = []
    new_tokens: list[int] = []
    node = ROOT
    while True:
        token = choose(node, new_tokens)
        new_tokens.append(token)
        child = tree.child(node, token)
        if child is None:
            break
        accepted_nodes.append(child)
        if token in stop_ids:
            break
        node = child
    return accepted_nodes, new_tokens
