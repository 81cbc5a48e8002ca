"""Where expert iteration spends its samples: on which tasks, how many on each, how hot, and with which examples."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from claw.config.schema import Config, Tuning
from claw.data.identity import Task
from claw.learn.examples import most_alike
from claw.learn.memory import Key, Memory, Record
from claw.messages import Message
from claw.seeds import derive_seed

RETRY_SHARE = 1 / 2  # for each new task in a step, at most this many unsolved ones get their first search
REVIEW_SHARE = 1 / 8  # of the places that new tasks leave free, while enough tasks are unsolved
OWN_TRIES = 2  # by the policy as it is. Its replies are much alike, so more would find little
HEAT = 0.1  # added to the temperature of a task's search, for each step that failed to solve it
NOISE = 0.5  # in the choice of examples for a task that has been searched before


class Attempt(NamedTuple):
    """Tries at one task under one prompt. They make a group."""

    task: Task
    size: int
    temperature: float
    examples: Sequence[Message] = ()  # solved tasks, shown as earlier turns
    is_faded: bool = False  # it is played with the adapter at a part of its strength


@dataclass
class Search:
    """Plans a step from the memory, and changes nothing in it."""

    memory: Memory
    config: Config

    def choose(self, upcoming: Sequence[Task]) -> tuple[list[Task], list[Key]]:
        """Returns the upcoming tasks that are new, and the tasks to try again, beside them or in the others' places."""
        known = {(env, record.content) for (env, _), record in self.memory.records.items()}
        new, free = [], Counter[str]()
        for task in upcoming:
            if (task.env, task.content) in known:
                free[task.env] += 1
            else:
                known.add((task.env, task.content))
                new.append(task)
        again = []
        for env, places in Counter(task.env for task in upcoming).items():
            again += self._again(env, free[env], math.ceil(RETRY_SHARE * (places - free[env])))
        return new, again

    def attempts(self, task: Task, room: int) -> list[Attempt]:
        """Most tasks need few tries, so only one that comes again gets a search.

        `room` is the tokens that a prompt with examples may have.
        """
        group = self.config.train.episodes_per_task
        size = group if self.config.method.rl_weight else min(group, OWN_TRIES)
        own = Attempt(task, size, self.config.sampling.temperature)
        record = self.memory.records.get((task.env, task.seed))
        return [own, *self._search(task, record, room)] if record else [own]

    def _search(self, task: Task, record: Record, room: int) -> list[Attempt]:
        config = self.config
        usual = config.sampling.temperature
        failures = 0 if record.merit else record.failures
        temperature = max(usual, min(usual + HEAT * failures, config.method.max_temperature))
        can_fade = config.model.tuning is Tuning.lora and not config.hardware.hosted
        plain = Attempt(task, config.train.episodes_per_task, temperature, is_faded=can_fade)

        shown = self._examples_for(task, room)
        helped = math.floor(plain.size * config.method.example_share) if shown else 0
        rng = random.Random(derive_seed(self.memory.seed, "examples", self.memory.step, task.env, task.seed))
        noise = NOISE if record.failures + record.reviews > 1 else 0
        chosen = most_alike(task.content, shown, config.method.examples, noise, rng)
        examples = [message for key in chosen for message in self.memory.records[key].example]
        attempts = plain._replace(size=plain.size - helped), plain._replace(size=helped, examples=examples)
        return [attempt for attempt in attempts if attempt.size]

    def _again(self, env: str, free: int, extra: int) -> list[Key]:
        """The `free` places are always filled. The `extra` ones are for first searches, since later ones find less."""
        records = {key: record for key, record in self.memory.records.items() if key[0] == env}
        unsolved = sorted((key for key in records if not records[key].merit), key=lambda key: _hardness(records[key]))
        solved = sorted((key for key in records if records[key].merit), key=lambda key: _certainty(records[key]))
        chance = random.Random(derive_seed(self.memory.seed, "reviews", self.memory.step, env)).random()
        reviewed = solved[: max(math.floor(free * REVIEW_SHARE + chance), free - len(unsolved))]
        places = free - len(reviewed)
        unsearched = [key for key in unsolved[places:] if records[key].failures <= 1]
        return unsolved[:places] + unsearched[:extra] + reviewed

    def _examples_for(self, task: Task, room: int) -> dict[Key, str]:
        """The other solved tasks of its environment, if a prompt has room for several of their length."""
        count = self.config.method.examples
        return {
            (env, seed): record.content
            for (env, seed), record in self.memory.records.items()
            if count and record.example and env == task.env and seed != task.seed
            if (count + 1) * max(record.lengths) <= room
        }


def _hardness(record: Record) -> tuple[float, ...]:
    return record.failures, -record.closest, len(record.content)


def _certainty(record: Record) -> tuple[float, ...]:
    """An episode that was unlikely when it was found is the likeliest to be right by luck."""
    assert record.merit
    return record.reviews, record.merit.logprob
