"""FrozenLake: walk over the ice to the goal, and into no hole."""

import random
from collections import deque
from dataclasses import dataclass, field
from itertools import product
from typing import Any, ClassVar

from claw.config.schema import number
from claw.envs.drawing import Tile
from claw.envs.grid import MOVES, Cell, GridGame, HoldOut, View, directions, neighbour

LEGEND = "_ ice, O hole, G goal, P you, X you in a hole, √ you on the goal"
SIDEWAYS = dict.fromkeys(("up", "down"), ("left", "right")) | dict.fromkeys(("left", "right"), ("up", "down"))
ATTEMPTS = 1000


@dataclass
class FrozenLake(GridGame):
    size: int = number(4, at_least=2, at_most=64)  # cells per side of a random map
    p: float = number(0.8, above=0, at_most=1)  # the chance that a cell of a random map is ice and not a hole
    is_slippery: bool = False  # a move goes as intended or to either side, with equal chance
    desc: list[str] | None = None  # one fixed map for every seed: rows of S start, F ice, H hole and G goal
    view: View = View.relative  # how the board is shown: relative (directions from the player), grid or picture
    choices: bool = True  # restrict the reply to the four moves; false allows free-form replies
    goal_reward: float = 1.0  # the reward for reaching the goal
    format_penalty: float = 0.1  # subtracted for a reply that names no move
    hold_out: HoldOut = field(default=HoldOut.layout, kw_only=True)  # or shown, under which shifted boards differ
    grounding: bool = field(default=False, kw_only=True)  # a free-form reply says where things are, and then moves

    tiles: ClassVar[dict[str, Tile]] = {
        "_": Tile("aliceblue"),
        "O": Tile("navy"),
        "G": Tile("aliceblue", "rectangle", "gold"),
        "P": Tile("aliceblue", "ellipse", "limegreen"),
        "X": Tile("navy", "ellipse", "limegreen"),
        "√": Tile("gold", "ellipse", "limegreen"),
    }

    def __post_init__(self) -> None:
        if self.desc is not None:
            tiles = "".join(self.desc)
            square = len(set(map(len, self.desc))) == 1 and len(tiles) <= 64**2
            if not (square and set(tiles) <= set("SFHG") and tiles.count("S") == tiles.count("G") == 1):
                raise ValueError("desc needs rows of one length, of F and H, with one S and one G.")
        legend = self.legend(LEGEND, "You are green, the goal yellow and holes dark blue.")
        slipping = " The ice is slippery, so you may slide sideways." * self.is_slippery
        self.system_prompt = f"Cross the ice to the goal. Avoid holes.{slipping}{legend} Move up, down, left or right."

    def new_board(self, seed: int) -> None:
        self._rng = random.Random(seed)
        for _ in range(ATTEMPTS):
            rows = self.desc or self._random_map()
            self._tiles = {(r, c): tile for r, row in enumerate(rows) for c, tile in enumerate(row)}
            self._rows, places = rows, {tile: cell for cell, tile in self._tiles.items()}
            self._player, self._goal = places["S"], places["G"]
            if self.desc or self.best_moves():
                return
        raise ValueError("no map with a way to the goal was found. Raise p.")

    def move(self, move: str) -> float:
        ahead = neighbour(self._player, self._rng.choice((move, *SIDEWAYS[move])) if self.is_slippery else move)
        self._player = ahead if ahead in self._tiles else self._player
        return self.goal_reward * self.won()

    def cells(self) -> list[str]:
        def symbol(cell: Cell) -> str:
            return ("PPX√" if cell == self._player else "__OG")["SFHG".index(self._tiles[cell])]

        return ["".join(symbol((r, c)) for c in range(len(row))) for r, row in enumerate(self._rows)]

    def relative(self) -> tuple[str, str]:
        """Returns text such as "Hole left. Goal 1 up 2 left". Only the holes next to the player are mentioned."""
        holes = "".join(f"Hole {move}. " for move in MOVES if self._tiles.get(neighbour(self._player, move)) == "H")
        text = f"{holes}Goal {directions((self._goal[0] - self._player[0], self._goal[1] - self._player[1]))}"
        return text, text

    def landmarks(self) -> list[tuple[str, Cell]]:
        return [("Goal", self._goal)]

    def best_moves(self) -> tuple[str, ...]:
        paths: dict[Cell, tuple[str, ...]] = {self._player: ()}
        queue = deque([] if self.lost() else paths)
        while queue and self._goal not in paths:
            cell = queue.popleft()
            for move in MOVES:
                if (ahead := neighbour(cell, move)) not in paths and self._tiles.get(ahead, "H") != "H":
                    paths[ahead] = (*paths[cell], move)
                    queue.append(ahead)
        return paths.get(self._goal, ())

    def player(self) -> Cell:
        return self._player

    def won(self) -> bool:
        return self._player == self._goal

    def lost(self) -> bool:
        return self._tiles[self._player] == "H"

    def _feedback(self, best: tuple[str, ...] | None, move: str | None) -> dict[str, Any]:
        """Skips the feedback on slippery ice, where a verdict would reward luck and the shortest path may be unsafe."""
        return {} if self.is_slippery else super()._feedback(best, move)

    def reference_reply(self) -> str | None:
        return None if self.is_slippery else super().reference_reply()

    def _random_map(self) -> list[str]:
        side = range(self.size)
        tiles = {cell: "F" if self._rng.random() < self.p else "H" for cell in product(side, side)}
        tiles |= zip(self._rng.sample(list(tiles), 2), "SG", strict=True)
        return ["".join(tiles[row, column] for column in side) for row in side]
