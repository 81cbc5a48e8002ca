"""The two games, with VAGEN's own keys for each."""

from dataclasses import dataclass, field
from typing import ClassVar

from claw.config.schema import number
from claw.envs import frozenlake
from claw.envs.sokoban import Sokoban, views
from claw.envs.vagen.pictures import Look
from claw.envs.vagen.states import Legend
from claw.envs.vagen.tagged import Tagged

MOVES_PER_BOX = 5


@dataclass
class VagenSokoban(Tagged):
    dim_room: list[int] = field(default_factory=lambda: [6, 6])
    num_boxes: int = number(1, at_least=1, at_most=16)

    cell_pixels = 16
    legend = Legend({"player": "PS", "box": "X√", "target": "O√S"}, {"box": 0.5, "target": 0.5}, half_credit=False)
    looks: ClassVar[dict[str, Look]] = {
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
        game = Sokoban(
            height,
            boxes,
            walls,
            1,
            longest,
            width,
            solved_reward=10,
            box_reward=1,
            move_reward=-0.1,
            end_when_stuck=False,
        )
        rules = (
            "You play Sokoban. Push each box onto a target. You cannot pull a box, or push one into a wall.\n"
            f"In text: {views.LEGEND}. In a picture you are green, boxes yellow, targets red and walls grey."
        )
        self.play(game, rules, "box", "X")


@dataclass
class VagenFrozenLake(Tagged):
    size: int = number(4, at_least=2, at_most=64)
    p: float = number(0.8, above=0, at_most=1)
    is_slippery: bool = False
    desc: list[str] | None = None
    goal_reward: float = 10.0  # RAGEN has 1

    cell_pixels = 64
    legend = Legend({"player": "PX√", "target": "G√", "hole": "OX"}, {"target": 0.7, "hole": 0.3}, half_credit=True)
    looks: ClassVar[dict[str, Look]] = {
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
        self.play(game, rules, "goal", "G")
