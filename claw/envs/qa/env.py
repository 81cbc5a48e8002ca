"""The question-answering environment."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from claw.config.checks import locate
from claw.data.taskfiles import Row, cache
from claw.data.taskfiles.messages import as_messages, is_conversation
from claw.data.taskfiles.values import as_text, normalize_text
from claw.envs.base import UNCHECKED, Observation, Transition
from claw.envs.from_file import FileEnvironment
from claw.envs.functions import Functions
from claw.envs.hosting.wire import EnvError
from claw.envs.qa import gym
from claw.envs.qa.answers import MAX_LABELS, Answers, are_all_common, distinct_labels, kind_of
from claw.envs.qa.checks import CHECKS, automatic
from claw.envs.qa.marks import final_answer, marks_in, without_reasoning
from claw.envs.qa.quantities import as_quantity
from claw.envs.qa.statements import AnswerReader
from claw.envs.tools import answer_calls, shown_results
from claw.errors import ClawError
from claw.markup import as_list
from claw.runtime.workers import WorkerLostError

WRAPPERS = {"ground_truth", "answer_start"}  # an object with one of these only wraps an answer, as in verl and SQuAD
SAMPLED_ROWS = 2000  # rows that are read to tell what kind of answers a file has


@dataclass
class QA(FileEnvironment):
    """Asks one question and checks the reply against a reference. `tasks` is a file, or reasoning_gym:NAME."""

    generator: dict[str, Any] = field(default_factory=dict)  # reasoning-gym's settings, for tasks=reasoning_gym:NAME
    check: str = "auto"  # auto, exact, numeric, math, or a module.function(reply, answer) that returns 0 to 1
    hint: str | None = "The answer is {answer}."  # the teacher's hint; null gives none
    system_prompt: str = ""  # the system message of tasks that have none of their own
    prefill: str = ""  # text that every reply begins with
    choices: Any = field(default_factory=list)  # the only endings of a reply, as [yes,no]; `auto` is the file's labels
    tools: list[str] = field(default_factory=list, kw_only=True)  # functions that the policy may call first
    tool_timeout_s: float = field(default=20.0, kw_only=True, metadata={"above": 0})  # a slower call fails its episode

    local_options = ("tasks", "test_tasks", "check", "generator", "tools")

    @classmethod
    def may_freeze(cls, options: Mapping[str, Any]) -> bool:
        return super().may_freeze(options) or options.get("check", cls.check) not in CHECKS

    def __post_init__(self) -> None:
        if self.check not in CHECKS and "." not in self.check:
            raise ValueError(f"check is one of {', '.join(CHECKS)}, or module.function, and not '{self.check}'.")
        self._check = CHECKS.get(self.check) or locate(self.check)
        if self.choices != "auto" and not isinstance(self.choices, list):
            raise ValueError(f"choices is a list such as [yes,no], or auto, and not '{self.choices}'.")
        if self.tools and (self.choices or self.prefill):
            raise ValueError("a reply with choices or a prefill cannot call a tool. Leave those out, or the tools.")
        self._functions = Functions(self.tools, self.tool_timeout_s)
        self._gym = None
        if self.tasks and self.tasks.startswith(gym.PREFIX):
            self._gym = gym.open_gym(self.tasks.removeprefix(gym.PREFIX), json.dumps(self.generator))
            if self.test_tasks or self.test_split or self.split or self.prompt:
                raise ValueError("reasoning-gym generates its own tasks. Leave out env.prompt, test files and splits.")
        self.read_files(None if self._gym else self.tasks)
        if self.choices == "auto" and not 0 < len(self._labels) <= MAX_LABELS:
            raise ValueError(
                f"choices=auto needs a file with 1 to {MAX_LABELS} different answers, and not {len(self._labels)}. "
                "Name the column of labels with env.answer, or leave env.choices out."
            )

    def sample(self) -> list[tuple[str, str]]:
        """Some of the file's questions, each with its answer. They are the same every time."""
        numbers = random.Random(0).sample(range(len(self.rows)), min(len(self.rows), SAMPLED_ROWS))
        rows = (self.rows[number] for number in numbers)
        asked = ((self._questions.read(row)[0][-1]["content"], self._answers_of(row.values)) for row in rows)
        return [(question, answers[0]) for question, answers in asked if answers]

    def kind_of_answers(self) -> Answers | None:
        pairs = self.sample()
        return kind_of(pairs) if pairs else None

    def has_fixed_labels(self) -> bool:
        return are_all_common(Counter(map(normalize_text, self._first_answers())))

    def rows_with_several_answers(self) -> int:
        return sum(len(self._answers_of(row.values)) > 1 for row in self.rows)

    def check_row(self, row: Row) -> None:
        given = row.values[self.answer] if self.answer and self.check in CHECKS else None
        if isinstance(given, dict) and given.keys() & WRAPPERS:
            remedy = f"Reach inside it with env.answer={self.answer}.NAME, or give a function for env.check."
            raise ClawError(f"{row.place}: the answer is an object that only wraps one. {remedy}")
        if self.check == "numeric" and any(as_quantity(final_answer(answer)) is None for answer in _answers(given)):
            raise ClawError(f"{row.place}: {given!r} is not a number. Fix it, or use env.check=auto.")

    def reset(self, seed: int) -> Observation:
        if not self._gym:
            return super().reset(seed)
        self._task = self._gym.task(seed)
        self._references = _answers(self._task["answer"])
        self._question = as_text(self._task["question"])
        key = normalize_text(self._question)
        return Observation(self._question, self._choices, self.prefill, key, tools=self._functions.tools)

    def reference_reply(self) -> str | None:
        if not self._references:
            return None
        reference = self._references[0]
        if self.choices:  # a reply can only have the choice's spelling
            reference = self._labels.get(normalize_text(self._without_prefill(reference)), reference)
        return reference if reference.startswith(self.prefill.rstrip(" ")) else self.prefill + reference

    def start(self, task: dict[str, Any]) -> Observation:
        if self._gym:
            raise TypeError("reasoning-gym's scorers trust their tasks, so those can only be chosen by seed.")
        start = self.first_observation(task, choices=self._choices, prefill=self.prefill, tools=self._functions.tools)
        self._references = self._answers_of(start.row or {})
        self._question = start.text
        if not (self._labels and self._references):
            return start
        label = self._without_prefill(self._references[0])
        return replace(start, label=self._labels.get(normalize_text(label), label))

    def step(self, reply: str) -> Transition:
        try:
            results = answer_calls(reply, self._functions.call) if self.tools else []
        except WorkerLostError as error:
            raise EnvError("tool_crash", 500, f"A tool gave no result: {error}.") from None
        except TimeoutError as error:
            raise EnvError("tool_timeout", 504, f"A tool gave no result: {error}. See env.tool_timeout_s.") from None
        if not results:
            return self._score(reply)
        info: dict[str, Any] = {}
        if any(result.failed for result in results):
            info["verdict"] = -1
        if not (self._references or self._gym):
            info[UNCHECKED] = True
        return Transition(shown_results(results, self._functions.tools), 0.0, False, info=info)

    @property
    def _choices(self) -> tuple[str, ...]:
        return tuple(self._labels.values()) if self.choices == "auto" else tuple(map(str, self.choices))

    @cached_property
    def _labels(self) -> dict[str, str]:
        """The tasks' classes, as `distinct_labels` gives them. There are none unless the answers are classes."""
        if self.choices and self.choices != "auto":
            return distinct_labels(self._choices)
        if self._gym or not self.tasks:
            return {}

        def read() -> dict[str, str]:
            if not self.choices and self.kind_of_answers() not in (Answers.labels, Answers.closed):
                return {}
            labels = distinct_labels(map(self._without_prefill, self._first_answers()))
            return labels if self.choices or len(labels) <= MAX_LABELS else {}

        return cache.once(self.tasks, ("labels", repr(self)), read)

    def _first_answers(self) -> Iterator[str]:
        return (answer for row in self.rows for answer in self._answers_of(row.values)[:1])

    def _answers_of(self, values: Mapping[str, Any]) -> list[str]:
        return _answers(values.get(self.answer) if self.answer else None)

    def _without_prefill(self, text: str) -> str:
        return text.removeprefix(self.prefill.rstrip(" ")).strip()

    def _class_named(self, reply: str) -> str | None:
        named = (label for label in self._labels.values() if automatic(reply, label, self._question))
        return self._labels.get(normalize_text(reply)) or next(named, None)

    def _score(self, reply: str) -> Transition:
        answers = self._references
        if not marks_in(without_reasoning(reply)):  # a prefill such as "Answer:" is a mark, and stays
            reply = reply.removeprefix(self.prefill.rstrip(" "))
        if self._gym and self.check == "auto":
            stated = AnswerReader(answers[0] if answers else "", self._question).committed(reply)
            # Its scorers give part of a point to wrong answers, such as any text that contains the right one.
            score = float(bool(stated) and all(self._gym.score(one.strip(), self._task) >= 1 for one in stated))
        elif answers or self._gym:
            question = [self._question] if self.check in CHECKS else []  # a user's own takes (reply, answer)
            score = max(float(self._check(reply, answer, *question)) for answer in answers or ["null"])
        else:
            return Transition(Observation(""), 0.0, True, info={UNCHECKED: True})  # another reward scores it
        info = {"hint": self.hint.replace("{answer}", answers[0])} if self.hint and answers else {}
        predicted = self._class_named(reply)
        if predicted:
            info["predicted"] = predicted
        return Transition(Observation("Right." if score >= 1 else "Wrong."), score, True, score >= 1, info)


def _answers(given: Any) -> list[str]:
    """Returns the accepted answers: every item of a list, or the last message of a conversation."""
    if is_conversation(given):
        return [as_messages(given, "The answer")[-1]["content"]]
    return [] if given is None else [as_text(one) for one in as_list(given)]
