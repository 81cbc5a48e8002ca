"""Moves a lesson into the weights in one update, which is served only if the user loses nothing by it.

The served version answers with the lesson in its prompt, and the policy imitates the best of those replies without it.
Then the two sit the same exam: the new version must follow the lesson as well, and know as much.
"""

import json
import logging
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from claw.chat.gate import GateResult
from claw.chat.lessons.book import Lesson, LessonBook
from claw.chat.lessons.marks import Marks
from claw.chat.lessons.prompt import with_lessons
from claw.config.schema import Config, SamplingConfig
from claw.config.sources import ChatConfig
from claw.engines.policy import Call, Policy
from claw.records import Ending, Episode, Group, Message, Turn, user_message
from claw.rewards.scorer import Topic
from claw.seeds import derive_seed

log = logging.getLogger(__name__)

# These show in almost any reply. Others, such as units or an allergy, would seem to hold without being learned.
REHEARSED = Topic.layout, Topic.length, Topic.tone, Topic.language, Topic.level
UNCHANGED_SHARE = 0.2  # of the prompts ask for a form of their own, so their replies are written without the lesson
SYSTEM_SHARE = 0.25  # of the prompts get a system prompt, as many clients send one
PROMPTS_AT_ONCE = 8  # users' requests wait behind no more than these
SLACK = 0.05  # in the share of replies, before a lesson that is in the weights comes back into the prompt
MAX_LOST_SHARE = 0.2  # of the replies that follow a lesson in the prompt, in one update. Less may be chance
BANK = Path(__file__).with_name("bank.yaml")

Conversation = list[Message]


class Rehearsal:
    """Call its methods between steps or from `choose_version`, when the engine still serves the old version."""

    def __init__(self, config: Config, book: LessonBook, policy: Policy) -> None:
        self._seed, self._book, self._policy = config.seed, book, policy
        self._settings = config.env_as(ChatConfig).rehearsal
        self._sampling = SamplingConfig(config.sampling.temperature, self._settings.reply_tokens)
        self._bank = yaml.safe_load(BANK.read_text(encoding="utf-8"))
        self._marks = Marks([], 0.0)  # of the lesson that is being rehearsed

    def next_lesson(self) -> Lesson | None:
        waiting = (lesson for lesson in self._book.all() if lesson.topic in REHEARSED and not lesson.learned)
        return next((lesson for lesson in waiting if lesson.tries < self._settings.max_steps), None)

    def batch(self, lesson: Lesson, abandoned: Callable[[], bool]) -> list[Group]:
        """Returns [] if it is abandoned, or if the lesson has no effect to learn."""
        stream = random.Random(derive_seed(self._seed, "rehearsal", lesson.id, lesson.tries))
        unchanged = round(self._settings.prompts_per_step * UNCHANGED_SHARE)
        asked = self._draw("prompts", self._settings.prompts_per_step - unchanged, stream)
        told, plain, count = [], [], self._settings.candidates
        for start in range(0, len(asked), PROMPTS_AT_ONCE):
            if abandoned():
                return []
            some = asked[start : start + PROMPTS_AT_ONCE]
            shown = [with_lessons(messages, [lesson.text]) for messages in some for _ in range(count)]
            replies = self._answer(shown + some, self._sampling, stream.random())
            told += replies[: len(shown)]
            plain += replies[len(shown) :]

        self._marks = Marks.between(told, plain)
        if len(plain) < len(asked) or not self._marks.weights:
            log.info("Lesson %d has no effect that could be rehearsed, so it stays in the prompt.", lesson.id)
            self._book.set_tries(self._settings.max_steps, lesson)
            return []
        # An imitation is always a little weaker than its model, so the model is better than the average reply.
        best = [max(told[start : start + count], key=self._marks.strength) for start in range(0, len(told), count)]
        kept = self._answer(self._draw("unchanged", unchanged, stream), self._sampling, stream.random())
        pairs = [*zip(best, plain, strict=True), *zip(kept, kept, strict=True)]
        stream.shuffle(pairs)
        return [Group([Episode(-1 - n, [_imitation(*pair)], Ending.DONE, outcome=0.0)]) for n, pair in enumerate(pairs)]

    def examine(self, lesson: Lesson, candidate: int, served: int) -> GateResult:
        """Compares the new version without the lesson to the served one with it. Records a pass."""
        replies = self._check(candidate)
        shares = self._marks.shares(replies)
        self._marks.bar = bar = self._marks.shares(self._check(served, lesson.text))
        self._book.set_marks(lesson, json.dumps(asdict(self._marks)))
        metrics = {"lessons/followed_share": shares[0], "lessons/followed_share_in_prompt": bar[0]}
        followed = "{:.0%} of its replies follow it and {:.0%} strongly, against {:.0%} and {:.0%} with the prompt."
        followed = followed.format(*shares, *bar)
        if not self._marks.reached_by(replies):
            return GateResult(
                False, f"It follows lesson {lesson.id} less well than the prompt did. {followed}", metrics
            )

        known, known_before = self._known_share(candidate), self._known_share(served, lesson.text)
        metrics |= {"lessons/facts_share": known, "lessons/facts_share_in_prompt": known_before}
        facts = f"It gets {known:.0%} of facts right, against {known_before:.0%}."
        if known < known_before - self._settings.max_lost_facts_share:
            return GateResult(False, f"It knows less than with lesson {lesson.id} in the prompt. {facts}", metrics)

        held = self._followed(self._book.all(), replies)
        refusal = self._refusal_for_others(held, candidate, served)
        if refusal:
            return GateResult(False, refusal, metrics)
        self._book.record_rehearsal(held, candidate, served)
        return GateResult(True, f"Lesson {lesson.id} is in the weights. {followed} {facts}", metrics)

    def review(self, candidate: int, served: int) -> GateResult:
        """Examines an update from feedback. Lessons that its weights no longer hold return to the prompt."""
        learned = [lesson for lesson in self._book.all() if lesson.learned]
        held = self._followed(learned, self._check(candidate)) if learned else []
        refusal = self._refusal_for_others(held, candidate, served)
        if refusal:
            return GateResult(False, refusal, {})
        self._book.mark_learned(held, candidate)
        for lesson in learned:
            if lesson not in held:
                log.info("Version %d has drifted from lesson %d, which is back in the prompt.", candidate, lesson.id)
                self._book.set_tries(0, lesson)
        return GateResult(True, "", {})

    def stop(self) -> None:
        """Uses up every lesson's tries, so that none is rehearsed until the user repeats it."""
        self._book.set_tries(self._settings.max_steps, *self._book.all())

    def _refusal_for_others(self, held: Sequence[Lesson], candidate: int, served: int) -> str | None:
        """The lessons that the candidate's weights do not hold will be in its prompt, and must work there."""
        lessons, held_ids = self._book.all(), {lesson.id for lesson in held}
        others = [lesson for lesson in lessons if lesson.id not in held_ids]
        marked = _marks_of(others)
        if not marked:
            return None
        before = self._check(served, *(lesson.text for lesson in lessons if not lesson.learned))
        now = self._check(candidate, *(lesson.text for lesson in others))
        if not (before and now):
            return None
        for lesson, marks in marked:
            marks.bar = marks.shares(before)
            if not marks.reached_by(now, MAX_LOST_SHARE):
                return f"It follows lesson {lesson.id} less well, even in the prompt."
        return None

    def _followed(self, lessons: Sequence[Lesson], replies: Sequence[Turn]) -> list[Lesson]:
        """One that is still in the prompt may have come along with another, if the two ask for much the same."""
        return [one for one, marks in _marks_of(lessons) if marks.reached_by(replies, SLACK if one.learned else 0)]

    def _check(self, version: int, *lessons: str) -> list[Turn]:
        asked = [with_lessons([user_message(text)], lessons) for text in self._bank["checks"]]
        return self._answer(asked, self._sampling, self._seed, version)

    def _known_share(self, version: int, *lessons: str) -> float:
        """The answers are free, as a user gets them, and have room for a warm opening."""
        facts = self._bank["facts"]
        asked = [with_lessons([user_message(question)], lessons) for question in facts]
        replies = self._answer(asked, SamplingConfig(0, 2 * self._settings.reply_tokens), 0, version)
        right = (re.search(rf"(?i)\b{name}", turn.reply) for name, turn in zip(facts.values(), replies, strict=False))
        return sum(map(bool, right)) / len(facts)

    def _draw(self, kind: str, count: int, stream: random.Random) -> list[Conversation]:
        """Goes through the bank in a shuffled order, so that no prompt recurs early."""
        texts = stream.sample(self._bank[kind], len(self._bank[kind]))
        drawn = [[user_message(texts[number % len(texts)])] for number in range(count)]
        for messages in drawn:
            if stream.random() < SYSTEM_SHARE:
                messages.insert(0, {"role": "system", "content": stream.choice(self._bank["systems"])})
        return drawn

    def _answer(
        self, asked: Sequence[Conversation], sampling: SamplingConfig, seed: float, version: int | None = None
    ) -> list[Turn]:
        """Returns [] if a lesson leaves no room in the context."""
        calls = [Call(messages, derive_seed(seed, number)) for number, messages in enumerate(asked)]
        turns = [turn for turn in self._policy.reply(calls, sampling, version) if isinstance(turn, Turn)]
        return turns if len(turns) == len(calls) else []


def _marks_of(lessons: Sequence[Lesson]) -> list[tuple[Lesson, Marks]]:
    """Only a lesson that has been rehearsed has any."""
    return [(lesson, Marks(**json.loads(lesson.marks))) for lesson in lessons if lesson.marks]


def _imitation(told: Turn, plain: Turn) -> Turn:
    """The reply of the first, to the prompt of the second."""
    return replace(
        told, messages=plain.messages, prompt=plain.prompt, teacher_messages=told.messages, demonstrated=True
    )
