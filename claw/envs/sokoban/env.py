"""Sokoban as an environment. Its verdicts and hints come from a solver, so they are privileged information."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from claw.config.schema import number
from claw.envs.base import Environment, Observation, Transition
from claw.envs.sokoban import views
from claw.envs.sokoban.board import MOVES, Board
from claw.envs.sokoban.generator import generate
from claw.envs.sokoban.solver import TooHardError, solve

PREFILL = "I move "
MOVE_WORD = re.compile(rf"\b({'|'.join(MOVES)})\b")


class View(StrEnum):
    relative = "relative"
    grid = "grid"


@dataclass
class Sokoban(Environment):
    size: int = number(6, at_least=5, at_most=64)
    boxes: int = number(1, at_least=1)
    inner_walls: int = number(0, at_least=0)
    min_moves: int = number(1, at_least=1)
    max_moves: int = number(4, at_least=1)
    view: View = View.relative
    choices: bool = True
    solved_reward: float = 1.0
    box_reward: float = 0.0
    move_reward: float = 0.0
    format_penalty: float = 0.1
    end_when_stuck: bool = True

    def __post_init__(self) -> None:
        if self.max_moves < max(self.min_moves, self.boxes):
            raise ValueError("max_moves must be at least min_moves, and at least the number of boxes.")
        if 2 * self.boxes + self.inner_walls >= (self.size - 2) ** 2:
            raise ValueError("the boxes, their targets and the inner walls do not fit. Raise size.")
        legend = f" The board shows {views.LEGEND}." if self.view is View.grid else ""
        self.system_prompt = f"You play Sokoban. Push each box onto a target.{legend} Move up, down, left or right."

    def reset(self, seed: int) -> Observation:
        self.board = generate(seed, self.size, self.boxes, self.inner_walls, self.min_moves, self.max_moves)
        return self._observe()

    def step(self, reply: str) -> Transition:
        before, move = self.board, parse_move(reply)
        after = self.board = before.after(move) if move else before
        reward = self.move_reward + self.box_reward * (after.placed - before.placed) + self.solved_reward * after.solved
        feedback, stuck = review(before, move, after)
        metrics = {"action_is_valid": move is not None, "action_is_effective": after != before}
        return Transition(
            self._observe(),
            reward if move else -self.format_penalty,
            done=after.solved or (stuck and self.end_when_stuck),
            success=after.solved,
            info=feedback | {"actions": [move] if move else [], "turn_metrics": metrics},
        )

    def _observe(self) -> Observation:
        board = views.grid(self.board)
        text, key = board, board
        if self.view is View.relative:
            text = views.relative(self.board)
            key = repr([(thing, offset) for thing, offset, _ in views.layout(self.board)])
        if self.choices:
            return Observation(text, tuple(MOVES), PREFILL, key, board)
        return Observation(text, key=key, board=board)


def parse_move(reply: str) -> str | None:
    """The last direction that the reply names."""
    named = MOVE_WORD.findall(reply.lower())
    return named[-1] if named else None


def review(before: Board, move: str | None, after: Board) -> tuple[dict[str, Any], bool]:
    """The verdict (is the solution shorter now?) and the hint (a best move), and whether the board is lost."""
    try:
        best, rest = solve(before), solve(after)
    except TooHardError:
        return {}, False
    if not best:
        return {}, rest is None
    closer = rest is not None and len(rest) < len(best)
    # A hint never says what to avoid: small models do whatever is named.
    return {"verdict": 1 if closer else -1, "hint": f"I should move {move if closer else best[0]}."}, rest is None
