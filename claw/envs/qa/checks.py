"""Ways to hold a reply against a reference answer."""

import logging
import math
import re
import unicodedata

from claw import markup

NUMBER = re.compile(
    r"(?<![\w.,])-?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+|/\d+)?"
)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
MARKED = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*+\})*+)\}|<answer>([^<]*+)</answer>|(?:####|\banswer(?: is\b:?|:))\s*+([^\n]++)",
    re.IGNORECASE,
)
MAX_MATH_CHARS = 2000


def final_answer(reply: str) -> str:
    """What the reply marks last as its answer, or else all that it says outside its reasoning."""
    text = markup.parse(reply, tools=False, whole=True).content
    for _ in range(2):  # as in "The answer is \boxed{4}"
        if marked := MARKED.findall(text):
            text = "".join(marked[-1])
    return text.strip()


def exact(reply: str, answer: str) -> bool:
    """But for case, spacing, and the punctuation around it."""
    return _plain(answer) in (_plain(reply), _plain(final_answer(reply)))


def numeric(reply: str, answer: str) -> bool:
    """The last number in the reply's answer."""
    said, wanted = NUMBER.findall(_unified(final_answer(reply))), as_number(answer)
    given = as_number(said[-1]) if said else None
    return given is not None and wanted is not None and math.isclose(given, wanted, rel_tol=1e-6)


def mathematical(reply: str, answer: str) -> bool:
    import math_verify

    # Its time limits are signals, which work in the main thread alone. The server's deadline stands in for them.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    reference = answer if "$" in answer or "\\boxed" in answer else f"${final_answer(answer)}$"
    wanted, given = (math_verify.parse(text[-MAX_MATH_CHARS:], parsing_timeout=None) for text in (reference, reply))
    return bool(math_verify.verify(wanted, given, timeout_seconds=None))


def automatic(reply: str, answer: str) -> bool:
    return exact(reply, answer) if as_number(answer) is None else numeric(reply, answer)


def as_number(text: str) -> float | None:
    """A comma sets thousands apart where it can, as in 1,250, and is a decimal point elsewhere, as in 1,25."""
    text = _unified(final_answer(text))
    if not NUMBER.fullmatch(text):
        return None
    top, _, bottom = text.replace("$", "").partition("/")
    value = float(top.replace(",", "" if THOUSANDS.match(top) else "."))
    return value / (float(bottom or 1) or math.nan)


def _unified(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.lstrip("\"'*` ").rstrip(".!\"'*` ") or text


CHECKS = {"auto": automatic, "exact": exact, "numeric": numeric, "math": mathematical}
