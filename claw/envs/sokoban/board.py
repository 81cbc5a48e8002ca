"""The Sokoban board and the rules for moving on it."""

from collections.abc import Iterator
from typing import NamedTuple

from claw.envs.grid import MOVES, Cell, neighbour


class Board(NamedTuple):
    shape: Cell  # rows and columns, with the outer walls
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    @property
    def placed(self) -> int:
        return len(self.boxes & self.targets)

    def after(self, move: str) -> "Board":
        """Returns the board after a move. A move into a wall or a blocked box changes nothing."""
        if (ahead := neighbour(self.player, move)) not in self.boxes:
            return Board(self.shape, self.floor, self.targets, self.boxes, ahead) if ahead in self.floor else self
        if not self._free(beyond := neighbour(ahead, move)):
            return self
        return self._replace(player=ahead, boxes=self.boxes - {ahead} | {beyond})

    def predecessors(self) -> Iterator["Board"]:
        """Yields the boards that one move turns into this one."""
        for move in MOVES:
            behind, ahead = neighbour(self.player, move, -1), neighbour(self.player, move)
            if self._free(behind):
                yield self._replace(player=behind)
                if ahead in self.boxes:
                    yield self._replace(player=behind, boxes=self.boxes - {ahead} | {self.player})

    def _free(self, cell: Cell) -> bool:
        return cell in self.floor and cell not in self.boxes
