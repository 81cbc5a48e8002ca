"""Sokoban and FrozenLake with VAGEN's config keys."""

from dataclasses import dataclass, field
from typing import ClassVar

from claw.config.schema import number
from claw.envs import frozenlake
from claw.envs.sokoban import Sokoban, board
from claw.envs.vagen.states import Legend
from claw.envs.vagen.tagged import TileStyle, VagenGame

MOVES_PER_BOX = 5


@dataclass
class VagenSokoban(VagenGame):
    dim_room: list[int] = field(default_factory=lambda: [6, 6])  # the board's height and width, with the walls
    num_boxes: int = number(1, at_least=1, at_most=16)  # the number of boxes, and of targets

    cell_pixels = 16
    legend = Legend({"player": "PS", "box": "X√", "target": "O√S"}, {"box": 0.5, "target": 0.5}, half_credit=False)
    tile_styles: ClassVar[dict[str, TileStyle]] = {
        "#": ("dimgray", "", ""),
        "_": ("white", "", ""),
        "O": ("red", "", ""),
        "X": ("white", "rectangle", "gold"),
        "√": ("red", "rectangle", "gold"),
        "P": ("white", "ellipse", "limegreen"),
        "S": ("red", "ellipse", "limegreen"),
    }

    def __post_init__(self) -> None:
        if len(self.dim_room) != 2 or not all(5 <= side <= 64 for side in self.dim_room):
            raise ValueError("dim_room is a height and a width, each from 5 to 64.")
        (height, width), boxes = self.dim_room, self.num_boxes
        longest = max(self.min_actions_to_succeed, MOVES_PER_BOX * boxes * (boxes > 1))
        walls = (height - 2) * (width - 2) // 5
        game = Sokoban(height, boxes, walls, max_moves=longest, width=width, end_when_stuck=False)
        game.solved_reward, game.box_reward, game.move_reward = 10, 1, -0.1  # gym-sokoban's rewards
        rules = (
            "You play Sokoban. Push each box onto a target. You cannot pull a box, or push one into a wall.\n"
            f"In text: {board.LEGEND}. In a picture you are green, boxes yellow, targets red and walls grey."
        )
        self.set_up(game, rules, "box", "X")


@dataclass
class VagenFrozenLake(VagenGame):
    size: int = number(4, at_least=2, at_most=64)  # cells per side of a random map
    p: float = number(0.8, above=0, at_most=1)  # the chance that a cell of a random map is ice and not a hole
    is_slippery: bool = False  # a move goes as intended or to either side, with equal chance
    desc: list[str] | None = None  # one fixed map for every seed: rows of S start, F ice, H hole and G goal
    goal_reward: float = 10.0  # the reward for reaching the goal (RAGEN uses 1)

    cell_pixels = 64
    legend = Legend({"player": "PX√", "target": "G√", "hole": "OX"}, {"target": 0.7, "hole": 0.3}, half_credit=True)
    tile_styles: ClassVar[dict[str, TileStyle]] = {
        "_": ("aliceblue", "", ""),
        "O": ("navy", "", ""),
        "G": ("aliceblue", "rectangle", "gold"),
        "P": ("aliceblue", "ellipse", "limegreen"),
        "X": ("navy", "ellipse", "limegreen"),
        "√": ("gold", "ellipse", "limegreen"),
    }

    def __post_init__(self) -> None:
        game = frozenlake.FrozenLake(self.size, self.p, self.is_slippery, self.desc, goal_reward=self.goal_reward)
        slipping = " The ice is slippery, so a move may take you sideways." * self.is_slippery
        rules = (
            f"You play FrozenLake. Cross the ice to the goal, and fall into no hole.{slipping}\n"
            f"In text: {frozenlake.LEGEND}. In a picture you are green, the goal yellow and holes dark blue."
        )
        self.set_up(game, rules, "goal", "G")
