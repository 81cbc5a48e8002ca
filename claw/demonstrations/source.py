"""Batches of demonstrations. The run's own environment still evaluates."""

import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, islice

from claw.components import Components
from claw.config.schema import Split
from claw.config.sources import part_weight
from claw.data.identity import Task, identity_of_conversation
from claw.demonstrations.encoding import encode, encode_each
from claw.demonstrations.readers import Demonstration, GivenReply, References, open_demonstrations
from claw.errors import ClawError
from claw.pictures import pictures_in
from claw.records import Completion, Ending, Episode, Group, Ids, Metrics, Prompt, Turn
from claw.seeds import derive_seed
from claw.sources.mixed_tasks import apportion
from claw.sources.source import Source
from claw.sources.supply import task_of

log = logging.getLogger(__name__)

HELD_OUT = "shows a held-out task"
TOO_LONG = "is longer than the context"
SET_ASIDE = "is held out to measure the loss"
REMEDIES = {
    HELD_OUT: "Give others, or another env.test_tasks.",
    TOO_LONG: "Raise model.context_tokens, or shorten them.",
}
TEMPLATE_TOKENS = 1024  # more than any chat template adds of its own


class DemonstrationSource(Source):
    """Goes through all demonstrations in a random order before it repeats any."""

    def __init__(self, components: Components, open_evaluator: Callable[[Components], Source]) -> None:
        super().__init__(components)
        self._demonstrations = open_demonstrations(self.config, components.stack)  # before any model loads
        self.evaluator = open_evaluator(components)
        self.tasks = self.evaluator.tasks
        self._digest = hashlib.sha256()
        self._weights = {name: part_weight(self.config, name) for name in self._demonstrations}
        self._held_out: list[tuple[str, int]] = []  # their loss is measured
        self._usable = {name: self._find_usable(name) for name in self._demonstrations}
        if self.config.train.picture_noise and not self._shows_pictures():
            raise ClawError("No demonstration has a picture for train.picture_noise. Set env.view or env.image.")
        self.resume(0)

    def digests(self) -> dict[str, str]:
        return super().digests() | {"demonstrations": self._digest.hexdigest()[:16]}

    def resume(self, step: int) -> int:
        self._upcoming = islice(self._batches(), step, None)
        return step

    def collect(self, step: int) -> list[Group]:
        return [Group([self._episode(name, index, step - 1)]) for name, index in next(self._upcoming)]

    def samples_from(self, step: int) -> bool:
        return self.evaluation_due(step)

    def evaluate(self, version: int) -> list[Group]:
        return self.evaluator.evaluate(version)

    def validate(self, version: int) -> list[Group]:
        return self.evaluator.validate(version)

    def steps_per_pass(self) -> float:
        """In a mix, until the part that takes longest has been seen."""
        per_weight = max(len(usable) / self._weights[name] for name, usable in self._usable.items())
        return per_weight * sum(self._weights.values()) / self.config.train.tasks_per_step

    def measure(self) -> Metrics:
        turns = (turn for name, index in self._held_out for turn in self._episode(name, index, 0).turns)
        replies = [(turn.prompt, turn.completion) for turn in turns if not turn.skipped]
        if not replies:
            return {}
        return {"validation/loss": -self.components.weights.sampled_logprobs(replies).mean().item()}

    def _batches(self) -> Iterator[list[tuple[str, int]]]:
        streams = {name: self._shuffled(name) for name in self._usable}
        for step in count(1):
            sizes = apportion(self._weights, self.config.train.tasks_per_step, derive_seed(self.config.seed, step))
            yield [(name, index) for name, size in sizes.items() for index in islice(streams[name], size)]

    def _shuffled(self, name: str) -> Iterator[int]:
        rng = random.Random(derive_seed(self.config.seed, "demonstrations", name))
        usable = self._usable[name]
        while True:
            yield from rng.sample(usable, len(usable))

    def _find_usable(self, name: str) -> list[int]:
        """The indices of a part's demonstrations that may be trained on. Also picks those that measure the loss."""
        some = self._demonstrations[name]
        usable = []
        validating = []  # those of validation tasks
        prompts = {}  # the identity of each usable one that belongs to no task
        left_out: Counter[str] = Counter()
        cut = 0
        for index in range(len(some)):
            task = self._task_of_row(name, index)
            if task and task.left_out:
                left_out[task.left_out] += 1
                continue
            demonstration = some[index]
            first = demonstration.examples[0]
            last = demonstration.examples[-1]
            self._digest.update(identity_of_conversation(last.messages, with_system=True).encode())
            if self._is_held_out(name, task, demonstration):
                left_out[HELD_OUT] += 1
                if self._is_for_validation(name, task, demonstration):
                    validating.append(index)
            elif self._fits(last):
                usable.append(index)
                if not (task or demonstration.starts):
                    prompts[index] = identity_of_conversation(first.messages[:-1], with_system=True)
            elif first is not last and self._fits(first):
                usable.append(index)
                cut += 1
            else:
                left_out[TOO_LONG] += 1
        aside = self._set_aside(prompts)
        if aside:
            left_out[SET_ASIDE] = len(aside)
            usable = sorted(set(usable).difference(aside))
        most = self.config.eval.demonstrations
        for unseen in (validating, aside):
            measured = random.Random(0).sample(unseen, min(len(unseen), most))
            self._held_out += [(name, index) for index in measured]
        reasons = "".join(f" {number} are left out, since each {why}." for why, number in left_out.items())
        if not usable:
            remedy = REMEDIES.get(TOO_LONG if TOO_LONG in left_out else next(iter(left_out)), "Give others.")
            raise ClawError(f"No demonstration can be learned.{reasons} {remedy}")
        part = f"{name}: " if name else ""
        log.info("%sSFT learns from %d of %d demonstrations.%s", part, len(usable), len(some), reasons)
        if cut:
            log.warning(
                "The last replies of %d demonstrations are past model.context_tokens, and are not learned.", cut
            )
        return usable

    def _set_aside(self, prompts: dict[int, str]) -> list[int]:
        """Picks some demonstrations that belong to no task, to measure the loss. Equal prompts stay together."""
        settings = self.config.eval
        distinct = sorted(set(prompts.values()))
        room = min(settings.demonstrations, int(settings.validation_share * len(distinct)))
        chosen = set(distinct[:room])
        return [index for index, prompt in prompts.items() if prompt in chosen]

    def _is_for_validation(self, name: str, task: Task | None, demonstration: Demonstration) -> bool:
        """The loss is measured at every evaluation, so it is never measured on test tasks."""
        tasks = [task] if task else [task_of(0, start) for start in demonstration.starts]
        return bool(self.tasks and any(self.tasks.part(name).side_of(one) is Split.validation for one in tasks))

    def _is_held_out(self, name: str, task: Task | None, demonstration: Demonstration) -> bool:
        """`withhold` would skip its turns anyway, but finding it beforehand keeps the batches full."""
        starts = [task_of(0, start) for start in demonstration.starts]
        if self.tasks and starts and not any(map(self.tasks.part(name).may_train_on, starts)):
            return True
        names = self._names(name, task, demonstration)
        return self.shows_held_out([example.messages for example in demonstration.examples], names, name)

    def _task_of_row(self, name: str, index: int) -> Task | None:
        if not (self.tasks and isinstance(self._demonstrations[name], References)):
            return None
        (task,) = self.tasks.part(name).look_up([index])
        if not isinstance(task, Task):
            raise ClawError(task.detail)
        return task

    def _names(self, name: str, task: Task | None, demonstration: Demonstration) -> list[str]:
        """The names of the tasks that it shows, beyond those that can be read from its messages."""
        if task:
            return list(task.names)
        names = list(demonstration.shows)
        if self.tasks:
            names += [one for seen in demonstration.shown for one in self.tasks.part(name).names_of(seen)]
        return names

    def _fits(self, example: GivenReply) -> bool:
        """A token has at least one byte, so most examples need not be tokenised to tell."""
        most_tokens = len(json.dumps([example.messages, example.tools], indent=2)) + TEMPLATE_TOKENS
        if most_tokens <= self.components.weights.context_tokens and not pictures_in(example.messages):
            return True
        return not self._turn(example, *encode(self.components.template, example), 0).skipped

    def _shows_pictures(self) -> bool:
        usable = (self._demonstrations[name][index] for name, indices in self._usable.items() for index in indices)
        return any(pictures_in(example.messages) for one in usable for example in one.examples)

    def _episode(self, name: str, index: int, version: int) -> Episode:
        demonstration = self._demonstrations[name][index]
        examples = demonstration.examples
        encoded = encode_each(self.components.template, examples)
        turns = [self._turn(example, *one, version) for example, one in zip(examples, encoded, strict=True)]
        names = self._names(name, self._task_of_row(name, index), demonstration)
        for turn in turns:
            turn.shows = names
        return Episode(index, turns, Ending.DONE, env=name)

    def _turn(self, example: GivenReply, prompt: Prompt, ids: Ids, version: int) -> Turn:
        template = self.components.template
        prefill = example.prefill.rstrip(" ")
        completion = Completion(ids, (0.0,) * len(ids), 1.0, version, "stop")
        reply = template.reply(prompt, ids[:-1], example.tools)
        turn = Turn(example.messages[:-1], prompt, completion, reply, prefill, example.tools, demonstrated=True)
        if len(prompt.ids) + len(ids) > self.components.weights.context_tokens:
            turn.skipped = "context_overflow"
        return turn


class NoEnvSource(Source):
    """`env=none`: demonstrations are learned, and nothing is evaluated."""

    def collect(self, step: int) -> None:
        return None

    def evaluate(self, version: int) -> list[Group]:
        return []
