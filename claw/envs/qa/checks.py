"""Ways to hold a reply against a reference answer."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal

from claw import markup
from claw.envs.qa import mathematics

DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d++(?:[.,]\d++)?|\.\d++"
NUMBER = re.compile(rf"(?<![A-Za-z\d_.,^{{])-?\$?(?>{DIGITS})(?:[eE][-+]?\d+|(?: \d+)?/\d+)?(?![\^\\])")
THOUSANDS, CODE = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"), re.compile(r"0\d+")
FRACTION, ASIDE = re.compile(r"(\d?)\\[dt]?frac\{(\d+)\}\{(\d+)\}"), re.compile(r"(?<=\w) \([^()]*\)")
# LaTeX that changes no value: text in a formula, the formula's brackets, spaces and units.
TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
DRESSING = re.compile(r"\\[()\[\]!,; %]|\$\$|\^\{?\\circ\}?|\\(?=\$)")
OPENING, CLOSING = "\"'*`$ “‘«„「¿¡", "\"'*`$ .!”’»“」。"  # noqa: RUF001
BRACKETED = re.compile(r"\((\w+)\)")
BLANK = r"(?:\s|\$\$|\\\[)*+"
# The surest first. The last match of the first that has any is the answer.
MARKS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}",
        r"<answer>((?:(?!</?answer>).)*+)</answer>",
        r"####(?!#)[ \t]*+([^\n]++\Z|[-$\d.,/ ]++(?=\n))",  # anything else is a heading
        r"\banswer\**:\**+[ \t]*+(?!\n|\$\$\n|\\\[\n)((?:(?!\banswer\**:).)++)",
        rf"\banswer is\b:?{BLANK}((?:(?!\banswer is\b).)++)",
        rf"\banswer\**:\**+{BLANK}((?:(?!\banswer\**:).)++)",  # it may also just lead in to the working
    )
]


def marked(reply: str, lines: int = 1) -> str | None:
    """What the reply marks as its answer, outside its reasoning. A mark with no end reaches over so many lines."""
    for mark in MARKS:
        if found := mark.findall(_said(reply)):
            return "\n".join(found[-1].strip().split("\n")[: None if mark in MARKS[:2] else lines]).strip()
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
    """Digits with a zero in front are a code, such as a postcode."""
    is_text = as_number(answer) is None or CODE.fullmatch(answer)
    return exact(reply, answer) if is_text else numeric(reply, answer)


def as_number(text: str) -> Decimal | None:
    """A comma sets thousands apart where it can, as in 1,250, and is a decimal point elsewhere, as in 1,25."""
    if NUMBER.fullmatch(text := _unified(final_answer(text))):
        units, _, fraction = text.replace("$", "").rpartition(" ")  # as in 2 1/2
        top, _, bottom = fraction.partition("/")
        with suppress(ArithmeticError):
            value = Decimal(top.replace(",", "" if THOUSANDS.match(top) else "."))
            if abs(value.adjusted()) < 10_000:
                value, whole = value / Decimal(bottom) if bottom else value, Decimal(units or 0)
                return whole + value.copy_sign(whole) if units else value
    return None


def _said(reply: str) -> str:
    return markup.parse(reply, tools=False, whole=True).content.strip()


def _as_latex(text: str) -> str:
    text = re.sub(r"\\[()\[\]]|\$\$", "", text)
    return text if "$" in text else f"${text.rstrip('.')}$"


def _undressed(text: str) -> str:
    return DRESSING.sub("", TEXT.sub(r"\1", text))


def _unified(text: str) -> str:
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", _undressed(text.replace("{,}", ",")))
    return FRACTION.sub(lambda found: f"{found[1]} {found[2]}/{found[3]}".lstrip(), text).strip()


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", _undressed(text)).casefold().split())
    bare = text.lstrip(OPENING).rstrip(CLOSING) or text
    return found[1] if (found := BRACKETED.fullmatch(bare)) else bare


CHECKS = {"auto": automatic, "exact": exact, "numeric": numeric, "math": mathematical}
