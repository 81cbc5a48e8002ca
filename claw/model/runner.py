"""What claw asks of a model: the states before its output head, and the head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from claw.records import Ids


class Span(NamedTuple):
    """A sequence, of which the last `wanted` positions' states are asked for."""

    ids: Ids
    wanted: int


# (indices into all wanted positions in order, their states) -> the loss's gradient at those states, when training
Visitor = Callable[[list[int], Tensor], Tensor | None]


class Cache(Protocol):
    """Reads growing sequences without gradients. It is valid for one version of the weights."""

    def __len__(self) -> int:
        """The tokens held."""

    def add(self, ids: Sequence[int], after: Any = None) -> Any:
        """A cursor at the end of `ids`, which continue the cursor `after`."""

    def states(self, cursors: Sequence[Any]) -> Tensor:
        """[cursors, hidden]"""


class ModelRunner(Protocol):
    chunk_tokens: int  # computed at once. 0 where that cannot be chosen

    def new_cache(self) -> Cache: ...

    def run(self, spans: Sequence[Span], visit: Visitor) -> int:
        """Shows `visit` each wanted state once and backpropagates what it returns. Gives the tokens computed."""

    def logits(self, states: Tensor, allowed: Ids | None) -> Tensor:
        """[states, allowed tokens]"""
