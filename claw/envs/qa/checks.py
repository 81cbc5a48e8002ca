"""Ways to hold a reply against a reference answer."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal

from claw import markup
from claw.envs.qa import mathematics

DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d++(?:[.,]\d++)?|\.\d++"
NUMBER = re.compile(rf"(?<![\w.,^{{])-?\$?(?>{DIGITS})(?:[eE][-+]?\d+|/\d+)?(?![\^\\])")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
FRACTION, ASIDE = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}"), re.compile(r"(?<=\w) \([^()]*\)")
# The surest first. The last match of the first that has any is the answer.
MARKS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}",
        r"<answer>((?:(?!</?answer>).)*+)</answer>",
        r"(?:####|\banswer\**:\**)\s*+((?:(?!####|\banswer\**:).)++)",
        r"\banswer is\b:?\s*+([^\n]++)",
    )
]


def marked(reply: str, lines: int = 1) -> str | None:
    """What the reply marks as its answer, outside its reasoning. A mark with no end reaches over so many lines."""
    for mark in MARKS:
        if found := mark.findall(_said(reply)):
            return "\n".join(found[-1].strip().split("\n")[: lines if mark is MARKS[2] else None]).strip()
    return None


def final_answer(reply: str, reference: str = "") -> str:
    return marked(reply, reference.strip().count("\n") + 1) or _said(reply)


def exact(reply: str, answer: str) -> bool:
    """But for case, spacing, and the punctuation around it."""
    return _plain(answer) in (_plain(reply), _plain(final_answer(reply, answer)))


def numeric(reply: str, answer: str) -> bool:
    """The last number in the reply's answer, asides apart. Only a reference with a fraction allows for rounding."""
    said, wanted = NUMBER.findall(ASIDE.sub("", _unified(final_answer(reply)))), as_number(answer)
    if wanted is None or not said or (given := as_number(said[-1])) is None:
        return False
    return abs(given - wanted) <= (0 if wanted == wanted.to_integral_value() else abs(wanted) / 10**6)


def mathematical(reply: str, answer: str) -> bool:
    given = marked(reply)
    return mathematics.equal(_as_latex(given) if given else _said(reply), _as_latex(final_answer(answer)))


def automatic(reply: str, answer: str) -> bool:
    return exact(reply, answer) if as_number(answer) is None else numeric(reply, answer)


def as_number(text: str) -> Decimal | None:
    """A comma sets thousands apart where it can, as in 1,250, and is a decimal point elsewhere, as in 1,25."""
    if NUMBER.fullmatch(text := _unified(final_answer(text))):
        top, _, bottom = text.replace("$", "").partition("/")
        with suppress(ArithmeticError):
            value = Decimal(top.replace(",", "" if THOUSANDS.match(top) else "."))
            if abs(value.adjusted()) < 10_000:
                return value / Decimal(bottom) if bottom else value
    return None


def _said(reply: str) -> str:
    return markup.parse(reply, tools=False, whole=True).content.strip()


def _as_latex(text: str) -> str:
    return text if "$" in text else f"${text.rstrip('.')}$"


def _unified(text: str) -> str:
    return FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.lstrip("\"'*` ").rstrip(".!\"'*` ") or text


CHECKS = {"auto": automatic, "exact": exact, "numeric": numeric, "math": mathematical}
