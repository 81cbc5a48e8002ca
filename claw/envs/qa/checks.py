"""Ways to hold a reply against a reference answer."""

import re
from decimal import Decimal

from claw.envs.qa import labels, mathematics
from claw.envs.qa.marks import boxed, final_answer, marked, said
from claw.envs.qa.quantities import Quantity, as_quantity, stated

__all__ = ["CHECKS", "as_number", "automatic", "exact", "final_answer", "marked", "mathematical", "numeric"]

CODE = re.compile(r"0\d{3,}")  # such as a postcode. AIME pads its answers to three digits
EXPLANATION = re.compile(r"(?:(?<=\S\S)|(?<=\d))\. (?=[A-Z])|,? (?:because|since|which)\b|, as\b")
COMMA = re.compile(r" ?, ?")


def exact(reply: str, answer: str) -> bool:
    """But for case, spacing, and the punctuation around it."""
    wanted = {labels.plain(answer), labels.plain(_reference(answer))}
    return not wanted.isdisjoint(map(labels.plain, (reply, final_answer(reply, _reference(answer)))))


def numeric(reply: str, answer: str) -> bool:
    """The number that the reply gives is the reference, and is no mere part of a formula."""
    wanted, given = as_quantity(final_answer(answer)), _number_in(reply)
    return wanted is not None and given is not None and given.matches(wanted)


def mathematical(reply: str, answer: str) -> bool:
    """Two plain numbers are compared here, and all else by math-verify."""
    reference = final_answer(answer)
    wanted, formula = as_quantity(reference), mathematics.formula_in(_claim(reply) or said(reply))
    if wanted is None:
        return mathematics.equal(formula, mathematics.formula_in(reference))
    if given := _number_in(reply):
        return given.matches(wanted)
    if as_quantity(formula) or not any(map(str.isdigit, formula)):
        return False  # the words before this number took it back, as in "less than 5"
    return mathematics.equal(formula, str(wanted.value))


def automatic(reply: str, answer: str) -> bool:
    """The reference decides: it is a number, a formula, or words."""
    reference = _reference(answer)
    if said(reply) == answer.strip() or CODE.fullmatch(reference):
        return exact(reply, answer)
    if as_quantity(reference) or as_quantity(final_answer(answer)):
        formula = mathematics.formula_in(_claim(reply) or said(reply))
        return numeric(reply, answer) if mathematics.is_unworked(formula) else mathematical(reply, answer)
    given = final_answer(reply, reference)
    if mathematics.is_formula(reference) or (boxed(answer) and any(map(str.isdigit, reference))):
        return (exact(reply, answer) and not reference.endswith("!")) or mathematical(reply, answer)
    claims = {given, _claim(reply) or given}
    return exact(reply, answer) or any(labels.same(COMMA.sub(", ", one), COMMA.sub(", ", reference)) for one in claims)


def as_number(text: str) -> Decimal | None:
    quantity = as_quantity(final_answer(text))
    return quantity and Decimal(quantity.value.numerator) / quantity.value.denominator


def _reference(answer: str) -> str:
    """What a worked solution comes to. Text that only happens to say "the answer is" stays whole."""
    return final_answer(answer) if re.search(r"\\boxed|\\fbox|####|<answer>|(?m:^Answer:.*\Z)", answer) else answer


def _claim(reply: str) -> str | None:
    """The marked answer, without an explanation that follows it."""
    given = marked(reply)
    return given and EXPLANATION.split(given, maxsplit=1)[0]


def _number_in(reply: str) -> Quantity | None:
    claim = _claim(reply)
    if claim and re.search(r"\d!", claim) and boxed(said(reply)):
        return None  # in a box it is a factorial, and elsewhere just joy
    if claim and not any(map(str.isdigit, claim)):
        return stated(marked(reply) or "", True)
    return stated(claim or said(reply), bool(claim))


CHECKS = {"auto": automatic, "exact": exact, "numeric": numeric, "math": mathematical}
