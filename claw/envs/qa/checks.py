"""The checks that compare a reply with a reference answer: a number, a formula, or words such as a class label."""

import re
import unicodedata
from decimal import Decimal

from claw.envs.qa import mathematics
from claw.envs.qa.marks import boxed, final_answer, marked, strip_latex, without_reasoning
from claw.envs.qa.quantities import Quantity, as_quantity, stated_quantity

__all__ = ["CHECKS", "as_number", "automatic", "exact", "final_answer", "marked", "mathematical", "numeric"]

CODE = re.compile(r"0\d{3,}")  # such as a postcode. AIME pads its answers to three digits
EXPLANATION = re.compile(r"(?:(?<=\S\S)|(?<=\d))\. (?=[A-Z])|,? (?:because|since|which)\b|, as\b")
COMMA = re.compile(r" ?, ?")
LEADING, TRAILING = "\"'*`$ “‘«„「¿¡", "\"'*`$ .!”’»“」。"  # noqa: RUF001
BRACKETED = re.compile(r"[(\[](\w+)[)\]]")
EXPONENT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹])")
JOINT = re.compile(r"(?<=\w)_(?=\w)|(?<=[^\W\d])-(?=[^\W\d])")
LEAD_IN = re.compile(r"(?:correct |best )?(?:option|choice|label|class|category|intent|sentiment)(?: is:?|\**:\**)? ")
OPTION = re.compile(r"\(?([a-j])(?:\)[.:]?|[.:]| -)\**+(?: |$)(.*)")
REFERENCE_OPTION = re.compile(r"\(?[A-Ja-j]\) |[A-E][.:] (?![a-z]|[A-Z]\.)")  # and not E. coli, or B. B. King
ANOTHER_OPTION = re.compile(
    r"(?:^|[\s(])[a-j]\)|\s[b-j][.:] |\b(?:or|and|but) \(?[b-j]\b|^is (?:wrong|incorrect|not)\b"
)
YES_OR_NO = re.compile(r"\b(?:yes|no|true|false)\b")


def exact(reply: str, answer: str) -> bool:
    """Compares the texts, ignoring case, spacing and surrounding punctuation."""
    wanted = {_plain_text(answer), _plain_text(_reference(answer))}
    return not wanted.isdisjoint(map(_plain_text, (reply, final_answer(reply, _reference(answer)))))


def numeric(reply: str, answer: str) -> bool:
    """Checks that the reply states the reference number on its own, and not as part of a formula."""
    wanted, given = as_quantity(final_answer(answer)), _number_in(reply)
    return wanted is not None and given is not None and given.matches(wanted)


def mathematical(reply: str, answer: str) -> bool:
    """Compares two plain numbers directly, and anything else with math-verify."""
    reference = final_answer(answer)
    wanted, formula = as_quantity(reference), mathematics.formula_in(_claimed_answer(reply) or without_reasoning(reply))
    if wanted is None:
        return mathematics.equal(formula, mathematics.formula_in(reference))
    if given := _number_in(reply):
        return given.matches(wanted)
    if as_quantity(formula) or not any(map(str.isdigit, formula)):
        return False  # the words before the number qualify it, as in "less than 5"
    return mathematics.equal(formula, str(wanted.value))


def automatic(reply: str, answer: str) -> bool:
    """Chooses the check by whether the reference is a number, a formula or words."""
    reference = _reference(answer)
    if without_reasoning(reply) == answer.strip() or CODE.fullmatch(reference):
        return exact(reply, answer)
    if as_quantity(reference) or as_quantity(final_answer(answer)):
        formula = mathematics.formula_in(_claimed_answer(reply) or without_reasoning(reply))
        return numeric(reply, answer) if mathematics.is_unevaluated(formula) else mathematical(reply, answer)
    given = final_answer(reply, reference)
    if mathematics.is_formula(reference) or (boxed(answer) and any(map(str.isdigit, reference))):
        return (exact(reply, answer) and not reference.endswith("!")) or mathematical(reply, answer)
    claims = {given, _claimed_answer(reply) or given}
    return exact(reply, answer) or any(_same_label(COMMA.sub(", ", one), COMMA.sub(", ", reference)) for one in claims)


def as_number(text: str) -> Decimal | None:
    quantity = as_quantity(final_answer(text))
    return quantity and Decimal(quantity.value.numerator) / quantity.value.denominator


def _reference(answer: str) -> str:
    """Returns the final answer of a worked solution. Text that merely contains "the answer is" stays whole."""
    return final_answer(answer) if re.search(r"\\boxed|\\fbox|####|<answer>|(?m:^Answer:.*\Z)", answer) else answer


def _claimed_answer(reply: str) -> str | None:
    """Returns the marked answer, without any explanation that follows it."""
    given = marked(reply)
    return given and EXPLANATION.split(given, maxsplit=1)[0]


def _number_in(reply: str) -> Quantity | None:
    claim = _claimed_answer(reply)
    if claim and re.search(r"\d!", claim) and boxed(without_reasoning(reply)):
        return None  # inside a box, "5!" is a factorial; elsewhere it is an exclamation
    if claim and not any(map(str.isdigit, claim)):
        return stated_quantity(marked(reply) or "", True)
    return stated_quantity(claim or without_reasoning(reply), bool(claim))


def _plain_text(text: str) -> str:
    """Normalises case and spacing, and strips the surrounding punctuation."""
    text = unicodedata.normalize("NFKC", EXPONENT.sub("^", strip_latex(text)))  # or 2² would become 22
    text = " ".join(text.casefold().split())
    bare = text.lstrip(LEADING).rstrip(TRAILING) or text
    return found[1] if (found := BRACKETED.fullmatch(bare)) else bare


def _same_label(given: str, wanted: str) -> bool:
    """Checks whether two labels match. A multiple-choice option matches by its letter, its text, or both."""
    label, candidate = _label(wanted), _label(given)
    if candidate != label and (lead_in := LEAD_IN.match(candidate)):
        candidate = _label(candidate[lead_in.end() :])
    if candidate == label:
        return True
    if label in ("yes", "no", "true", "false") and candidate.startswith((f"{label},", f"{label}.")):
        return set(YES_OR_NO.findall(candidate)) == {label}
    chosen = _option(candidate)
    if REFERENCE_OPTION.match(wanted) and (option := _option(label)):
        return candidate in option or chosen == option
    return chosen is not None and label == chosen[0 if len(label) == 1 and label.isalpha() else 1]


def _label(text: str) -> str:
    return JOINT.sub(" ", _plain_text(text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")).removeprefix("the ")


def _option(text: str) -> tuple[str, str] | None:
    """Returns an option's letter and text, or None if the text goes on to name another option."""
    found = OPTION.fullmatch(text)
    return (found[1], _label(found[2])) if found and not ANOTHER_OPTION.search(found[2]) else None


CHECKS = {"auto": automatic, "exact": exact, "numeric": numeric, "math": mathematical}
