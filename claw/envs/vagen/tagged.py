"""A grid game behind VAGEN's options, prompts and rewards."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

from claw.config.schema import number
from claw.envs.base import Environment, Observation, Transition
from claw.envs.grid import MOVES, GridGame, spaced
from claw.envs.vagen import replies
from claw.envs.vagen.pictures import Look, picture
from claw.envs.vagen.states import Legend, state_score

ACTIONS = {move.title(): move for move in MOVES}


class RenderMode(StrEnum):
    text = "text"
    vision = "vision"


@dataclass
class Tagged(Environment):
    env_name: str = ""  # VAGEN's configs repeat it here
    render_mode: RenderMode = RenderMode.vision
    prompt_format: str = "grounding_worldmodeling"
    max_actions_per_step: int = number(3, at_least=1, at_most=1000)
    min_actions_to_succeed: int = number(5, at_least=1, at_most=1000)  # despite its name, the most
    action_sep: str = ","
    special_token_list: list[str] | None = field(
        default_factory=lambda: ["<think>", "</think>", "<answer>", "</answer>"]
    )
    image_placeholder: str = "<image>"
    format_reward: float = 0.5
    use_state_reward: bool = False
    grounding_reward_weight: float = 0.5
    worldmodeling_reward_weight: float = 0.5

    # These are not VAGEN's. They give RAGEN's rules.
    format_penalty: float = 0.0
    max_steps: int = number(100, at_least=1)  # moves in an episode
    cell_format: str = " {} \t"

    looks: ClassVar[dict[str, Look]]
    cell_pixels: ClassVar[int]
    legend: ClassVar[Legend]

    def play(self, game: GridGame, rules: str, thing: str, symbol: str) -> None:
        """`thing` and its symbol stand in the prompt's example."""
        if self.prompt_format not in replies.FORMATS:
            raise ValueError(f"prompt_format is one of {', '.join(replies.FORMATS)}.")
        if not self.action_sep or self.cell_format.count("{}") != 1 or len(self.cell_format) > 16:
            raise ValueError("action_sep may not be empty, and cell_format is a few characters around one {}.")
        if self.use_state_reward and not replies.FORMATS[self.prompt_format][0]:
            raise ValueError("use_state_reward needs a prompt_format with grounding or worldmodeling.")
        self._game, self._format = game, (self.prompt_format, self.action_sep, self.max_actions_per_step)
        self._instructions = replies.instructions(*self._format)
        example = replies.example(self.prompt_format, thing, symbol)
        self.system_prompt = (
            f"{rules}\nThe moves are {', '.join(ACTIONS)}.\n{self._instructions}\nFor example:\n{example}"
        )

    def reset(self, seed: int) -> Observation:
        self._game.deal(seed)
        self._moves_left = self.max_steps
        return self._observe("")

    def step(self, reply: str) -> Transition:
        game, text = self._game, reply.replace(self.image_placeholder, "")
        info = replies.read(text, *self._format, self.special_token_list or ())
        start, made, reward, valid = game.player(), [], 0.0, bool(info["actions"])
        before = game.cells() if self.use_state_reward else []
        for action in info["actions"]:
            if self._over() or not (valid := action in ACTIONS):
                break
            reward += game.move(ACTIONS[action])
            made.append(action)
            self._moves_left -= 1
        info["is_format_rewarded"] = well_formed = valid and info["format_correct"]
        info["turn_metrics"] = {"action_is_valid": valid, "action_is_effective": game.player() != start}
        reward += self.format_reward if well_formed else -self.format_penalty
        if self.use_state_reward:
            reward += self._reward_states(info, before)
        observation = self._observe(f"Moves made: {', '.join(made) or 'none'}.\n")
        return Transition(observation, reward, self._over(), game.won(), info)

    def _reward_states(self, info: dict[str, Any], before: list[str]) -> float:
        """Also notes its parts in `info`. A reply in the wrong format gets none."""
        (parts, style), metrics = replies.FORMATS[self.prompt_format], {}
        for part, name, cells, weight in (
            ("observation", "grounding_reward", before, self.grounding_reward_weight),
            ("prediction", "worldmodeling_reward", self._game.cells(), self.worldmodeling_reward_weight),
        ):
            if part in (parts or ()):
                said, info[f"{part}_state"] = info[f"{part}_content"], cells
                metrics[name] = info["is_format_rewarded"] * weight * state_score(said, style, cells, self.legend)
        info |= {"use_state_reward": True, "turn_metrics": info["turn_metrics"] | metrics}
        return sum(metrics.values())

    def _over(self) -> bool:
        return self._game.won() or self._game.lost() or not self._moves_left

    def _observe(self, news: str) -> Observation:
        cells, (before, after) = self._game.cells(), self.cell_format.split("{}")
        shown, images = "\n".join(before + (after + before).join(row) + after for row in cells), {}
        if self.render_mode is RenderMode.vision:
            shown = self.image_placeholder
            images = {shown: [picture(cells, self.looks, self.cell_pixels)]}
        text, board = f"{news}The board:\n{shown}\nWhat are your next moves?\n{self._instructions}", spaced(cells)
        return Observation(text, key=board, board=board, images=images)
