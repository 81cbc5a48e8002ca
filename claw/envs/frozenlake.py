"""FrozenLake: walk over the ice to the goal, and into no hole."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import product
from typing import Any

from claw.config.schema import number
from claw.envs.grid import MOVES, Cell, GridGame, View, beside, directions

LEGEND = "_ ice, O hole, G goal, P you, X you in a hole, √ you on the goal"
SIDEWAYS = dict.fromkeys(("up", "down"), ("left", "right")) | dict.fromkeys(("left", "right"), ("up", "down"))
ATTEMPTS = 1000


@dataclass
class FrozenLake(GridGame):
    size: int = number(4, at_least=2, at_most=64)
    p: float = number(0.8, above=0, at_most=1)  # the chance that a cell is ice
    is_slippery: bool = False  # a move then goes its own way or to either side, with equal chance
    desc: list[str] | None = None  # one map for every seed: rows of S start, F ice, H hole and G goal
    view: View = View.relative
    choices: bool = True
    goal_reward: float = 1.0
    format_penalty: float = 0.1

    def __post_init__(self) -> None:
        if self.desc is not None:
            tiles = "".join(self.desc)
            square = len(set(map(len, self.desc))) == 1 and len(tiles) <= 64**2
            if not (square and set(tiles) <= set("SFHG") and tiles.count("S") == tiles.count("G") == 1):
                raise ValueError("desc needs rows of one length, of F and H, with one S and one G.")
        legend = f" The board shows {LEGEND}." if self.view is View.grid else ""
        slipping = " The ice is slippery, so you may slide sideways." * self.is_slippery
        self.system_prompt = f"Cross the ice to the goal. Avoid holes.{slipping}{legend} Move up, down, left or right."

    def deal(self, seed: int) -> None:
        self._luck = random.Random(seed)
        for _ in range(ATTEMPTS):
            rows = self.desc or self._draw()
            self._tiles = {(r, c): tile for r, row in enumerate(rows) for c, tile in enumerate(row)}
            self._rows, places = rows, {tile: cell for cell, tile in self._tiles.items()}
            self._player, self._goal = places["S"], places["G"]
            if self.desc or self.best_moves():
                return
        raise ValueError("no map with a way to the goal was found. Raise p.")

    def move(self, move: str) -> float:
        ahead = beside(self._player, self._luck.choice((move, *SIDEWAYS[move])) if self.is_slippery else move)
        self._player = ahead if ahead in self._tiles else self._player
        return self.goal_reward * self.won()

    def cells(self) -> list[str]:
        def symbol(cell: Cell) -> str:
            return ("PPX√" if cell == self._player else "__OG")["SFHG".index(self._tiles[cell])]

        return ["".join(symbol((r, c)) for c in range(len(row))) for r, row in enumerate(self._rows)]

    def relative(self) -> tuple[str, str]:
        """Such as "Hole left. Goal 1 up 2 left". Only the holes next to the player are told."""
        holes = "".join(f"Hole {move}. " for move in MOVES if self._tiles.get(beside(self._player, move)) == "H")
        text = f"{holes}Goal {directions((self._goal[0] - self._player[0], self._goal[1] - self._player[1]))}"
        return text, text

    def best_moves(self) -> tuple[str, ...]:
        ways: dict[Cell, tuple[str, ...]] = {self._player: ()}
        queue = deque([] if self.lost() else ways)
        while queue and self._goal not in ways:
            cell = queue.popleft()
            for move in MOVES:
                if (ahead := beside(cell, move)) not in ways and self._tiles.get(ahead, "H") != "H":
                    ways[ahead] = (*ways[cell], move)
                    queue.append(ahead)
        return ways.get(self._goal, ())

    def player(self) -> Cell:
        return self._player

    def won(self) -> bool:
        return self._player == self._goal

    def lost(self) -> bool:
        return self._tiles[self._player] == "H"

    def _review(self, best: tuple[str, ...] | None, move: str | None) -> dict[str, Any]:
        """Where moves slip, a verdict would reward luck, and the shortest way is not the safest."""
        return {} if self.is_slippery else super()._review(best, move)

    def _draw(self) -> list[str]:
        side = range(self.size)
        tiles = {cell: "F" if self._luck.random() < self.p else "H" for cell in product(side, side)}
        tiles |= zip(self._luck.sample(list(tiles), 2), "SG", strict=True)
        return ["".join(tiles[row, column] for column in side) for row in side]
