"""What a file's answers are, such as labels or the results of problems. That decides how they are best learned."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from statistics import fmean

from claw.data.taskfiles.values import normalize_text
from claw.envs.qa.marks import final_answer
from claw.envs.qa.mathematics import is_formula
from claw.envs.qa.objects import as_object
from claw.envs.qa.quantities import as_quantity
from claw.envs.qa.wording import tokens

MOST = 0.75  # the share of rows that decides what the answers are
FEW_CLASSES = 10
MAX_LABELS = 1000
LONE_SHARE = 0.1  # the most rows with an answer of their own, for the answers to count as labels
MIN_ROWS_PER_LABEL = 5  # a rarer label may occur in held-out rows alone, and offering it would give it away
SHORT_WORDS = 12
EMPTY = "{}", "[]"
FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
OPTION = re.compile(r"\(?[A-Ja-j](?:\)?|[).:] .*)")


class Answers(StrEnum):
    """The values complete "The answers are"."""

    labels = "labels"
    closed = "options, verdicts or numbered classes, which may need working"
    objects = "JSON objects"
    spans = "parts of their questions"
    results = "bare results of problems"
    numbers = "numbers, which may need working"
    worked = "worked solutions"
    phrases = "short phrases"
    texts = "whole replies"


def kind_of(pairs: Sequence[tuple[str, str]]) -> Answers:
    """Takes a sample of questions, each with its answer."""

    def mostly(holds: Callable[[str, str], object]) -> bool:
        return fmean(bool(holds(question, answer)) for question, answer in pairs) >= MOST

    if mostly(lambda _, answer: as_object(answer) or answer.strip() in EMPTY):
        return Answers.objects
    if mostly(lambda _, answer: len(answer.split()) - len(final_answer(answer).split()) > SHORT_WORDS / 2):
        return Answers.worked
    counts = Counter(normalize_text(answer) for _, answer in pairs)
    is_short = mostly(lambda _, answer: len(answer.split()) <= SHORT_WORDS)
    repeat = is_short and list(counts.values()).count(1) <= LONE_SHARE * len(pairs)
    are_few = repeat and len(counts) <= FEW_CLASSES
    has_figures = mostly(lambda question, _: len(FIGURE.findall(question)) > 1)
    if mostly(lambda _, answer: OPTION.fullmatch(answer)) or (are_few and has_figures):
        return Answers.closed
    if not are_few and is_short and mostly(_is_copied):
        return Answers.spans
    is_numeric = is_short and mostly(lambda _, answer: _is_mathematical(final_answer(answer)))
    if is_numeric and has_figures and not are_all_common(counts):  # the results of problems have a long tail
        return Answers.results
    if is_numeric and repeat and mostly(lambda question, _: FIGURE.search(question)):
        return Answers.closed
    if repeat:
        return Answers.labels
    if is_numeric:
        return Answers.numbers
    return Answers.phrases if is_short else Answers.texts


def are_all_common(counts: Counter[str]) -> bool:
    """Whether a new task is unlikely to bring another answer."""
    return 1 < len(counts) <= MAX_LABELS and min(counts.values()) >= MIN_ROWS_PER_LABEL


def distinct_labels(answers: Iterable[str]) -> dict[str, str]:
    """The commonest spelling of each label, by its text without case and spacing."""
    spellings = Counter(answer.strip() for answer in answers).most_common()
    return dict(sorted({normalize_text(label): label for label, _ in reversed(spellings)}.items()))


def _is_copied(question: str, answer: str) -> bool:
    """A number may be spelled otherwise in the question, as 84249 is in $84,249.00."""
    wanted = as_quantity(answer)
    figures = filter(None, map(as_quantity, FIGURE.findall(question)))
    return tokens(answer) in tokens(question) or bool(wanted and any(one.value == wanted.value for one in figures))


def _is_mathematical(answer: str) -> bool:
    return bool(as_quantity(answer)) or is_formula(answer)
