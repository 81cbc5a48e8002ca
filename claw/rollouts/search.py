"""Searches over partial episodes. A partial episode is reached again by replaying it, so no environment is copied."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from statistics import fmean
from typing import NamedTuple

from claw.data.identity import Task
from claw.records import Episode
from claw.rollouts.source import EnvSource, Start

EXPLORATION = 0.5  # UCB's constant, for returns that span 1


class BeamResult(NamedTuple):
    best: list[Episode]  # one for each task
    sampled_tokens: int


def beam_search(source: EnvSource, tasks: Sequence[Task], width: int, expand: int, version: int) -> BeamResult:
    """At each turn, every kept episode gets `expand` replies, and the reward keeps the best `width` of them all."""
    beams, tokens = [[Episode(task.seed, paused=True)] * width for task in tasks], 0
    for depth in count():
        growing = [[one.turns for one in beam if one.paused and not one.failure] for beam in beams]
        if not any(growing):
            break
        places = [place for place, some in enumerate(growing) if some]
        starts = [[(tasks[at], turns) for turns in growing[at] for _ in range(expand)] for at in places]
        groups = source.play_on(starts, ("beam", depth), version, source.config.sampling.temperature, turns=1)
        for place, group in zip(places, groups, strict=True):
            tokens += sum(len(turn.completion.ids) for one in group.episodes for turn in one.turns[depth:])
            candidates = [one for one in beams[place] if not one.paused] + group.episodes
            distinct = {_replies(one): one for one in sorted(candidates, key=score_of)}
            beams[place] = sorted(distinct.values(), key=score_of, reverse=True)[:width]
    return BeamResult([beam[0] for beam in beams], tokens)


def score_of(episode: Episode) -> float:
    return -math.inf if episode.outcome is None else episode.outcome


@dataclass
class Node:
    """A partial episode, and the returns of all the episodes that have passed through it."""

    episode: Episode
    returns: list[float] = field(default_factory=list)
    children: dict[str, "Node"] = field(default_factory=dict)  # by their last reply
    expanded: bool = False

    @property
    def value(self) -> float:
        return fmean(self.returns)

    @property
    def can_grow(self) -> bool:
        return self.episode.paused and (not self.expanded or any(one.can_grow for one in self.children.values()))

    def add(self, episode: Episode, outcome: float) -> None:
        """Call it on the root."""
        node = self
        node.returns.append(outcome)
        for number, turn in enumerate(episode.turns, 1):
            partial = replace(episode, turns=episode.turns[:number], paused=number < len(episode.turns))
            node = node.children.setdefault(turn.reply, Node(partial))
            node.returns.append(outcome)
            node.episode.held_out &= episode.held_out  # false if any episode through it showed no held-out task

    def select(self) -> "Node":
        """Goes down from the root by the upper confidence bound, to a node that has not been expanded."""
        node, spread = self, (max(self.returns, default=0) - min(self.returns, default=0)) or 1.0

        def bound(child: Node) -> float:
            return child.value / spread + EXPLORATION * math.sqrt(math.log(len(node.returns)) / len(child.returns))

        while node.expanded:
            node = max((child for child in node.children.values() if child.can_grow), key=bound)
        return node

    def descendants(self) -> Iterator["Node"]:
        for child in self.children.values():
            yield child
            yield from child.descendants()


def grow_trees(source: EnvSource, tasks: Sequence[Task], rounds: int, expand: int, version: int) -> list[Node]:
    """Monte Carlo tree search. Each round plays `expand` continuations of one node of each tree to their end."""
    roots = [Node(Episode(task.seed, paused=True)) for task in tasks]
    for round_ in range(rounds):
        chosen = [(task, root, root.select()) for task, root in zip(tasks, roots, strict=True) if root.can_grow]
        starts: list[list[Start]] = [[(task, node.episode.turns)] * expand for task, _, node in chosen]
        groups = source.play_on(starts, ("tree", round_), version, source.config.sampling.temperature)
        for (_, root, node), group in zip(chosen, groups, strict=True):
            node.expanded = True
            for episode in group.scored:
                root.add(episode, score_of(episode))
    return roots


def _replies(episode: Episode) -> tuple[str, ...]:
    return tuple(turn.reply for turn in episode.turns)
