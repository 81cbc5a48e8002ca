"""A trie of token sequences. A token's position is its depth, and it attends to its ancestors."""

from collections.abc import Sequence

ROOT = -1


class TokenTree:
    """Nodes are numbered as they are added, so a parent comes before its children.

    Adding sequences in sorted order numbers the nodes depth first.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, ids: Sequence[int], after: int = ROOT) -> list[int]:
        """The node of each id, continuing from the node `after`."""
        nodes = []
        for token in ids:
            node = self._children.setdefault((after, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(after)
                self.depths.append(0 if after == ROOT else self.depths[after] + 1)
            nodes.append(node)
            after = node
        return nodes

    def ancestors(self, node: int) -> list[int]:
        """From the first token down to the node's parent."""
        path = []
        while (node := self.parents[node]) != ROOT:
            path.append(node)
        return path[::-1]
