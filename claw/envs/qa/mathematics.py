"""Compares formulas with math-verify. It runs in a worker process, because 9^9^9 in a thread would hang the server."""

import re
import unicodedata

from claw.envs.qa.marks import TEXT, strip_latex
from claw.envs.qa.quantities import FORMULA, MAX_CHARS, UNITS
from claw.services.workers import Workers

TIMEOUT_S = 5.0

FUNCTIONS = r"(?:sqrt|sin|cos|tan|log|ln|exp|pi)(?![a-z])"
SIGNS = re.compile(rf"\\[a-z]{{2}}|[√π∞^]|\b{FUNCTIONS} ?\(")
ALGEBRA = re.compile(r"(?:[-+*/=<>≤≥²³,.!()\[\] \d]|[a-z]{1,2}+(?![a-z]))++")
OPERATION = re.compile(
    r"[\w)] ?[+*=<>≤≥] ?[-\w(]|\w[²³]|\d!|\d[a-rt-z]\b|\b[a-z] ?[-/] ?\d|\w - [a-z]\b|^-[a-z]$|^[(\[].*,.*[)\]]$"
)
ARITHMETIC = re.compile(r"(?:[-+*/×÷·(). \d]|\\times|\\cdot|\\div)++")  # noqa: RUF001
WORD = re.compile(rf"(?<![^ \n])(?!{FUNCTIONS}|and |or )(?:[A-Za-z']{{3,}}+|is|be|to|of|so|So)[,:]?[ \n]")
UNIT = re.compile(
    rf"(?:\\(?:text|mbox|mathrm)\{{ ?(?:square |cubic )?| )(?:{'|'.join(name for name in UNITS if len(name) > 1)}|unit)"
    r"s?\}?(?:\^\{?[23]\}?)?$|°$"
)
SYMBOLS = {"π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "·": r"\cdot ", "÷": "/", "−": "-", "**": "^"}  # noqa: RUF001
SYMBOLS |= {"!=": r"\ne ", "≠": r"\ne ", "<=": r"\le ", ">=": r"\ge "}
SYMBOLS |= {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "∪": r"\cup ", "√": "sqrt", r"\$": "", "$": ""}  # noqa: RUF001

_workers = Workers("claw.envs.qa.verifier")


def is_formula(text: str) -> bool:
    """Rejects dates, scores, lists and names such as H2O, although math-verify would calculate with them."""
    text = strip_latex(text).strip("$ ")
    return len(text) <= MAX_CHARS and bool(SIGNS.search(text) or (ALGEBRA.fullmatch(text) and OPERATION.search(text)))


def formula_in(text: str) -> str:
    """Returns the formula at the end of the text, in LaTeX."""
    text = re.sub(r"(?<!\\)\\[()\[\]]|\$\$", "$", text[-MAX_CHARS:]).strip()
    text = UNIT.sub("", text.removesuffix(".").removeprefix("**").removesuffix("**"))
    words = list(WORD.finditer(TEXT.sub(lambda found: "_" * len(found[0]), text)))
    for span in list(FORMULA.finditer(text))[-1:]:
        is_hedged = text.endswith(("$ or ", "$ and ", "$, ", "not "), 0, span.start())
        if words and not is_hedged and not re.search(r"[\d\\]", text[span.end() :]):
            return _as_latex(span[1])
    return _as_latex(text[words[-1].end() :] if words and words[-1][0] != "not " else text)


def is_unevaluated(formula: str) -> bool:
    """Detects arithmetic that was not carried out, such as 17 * 23, which may just repeat the question."""
    return bool(ARITHMETIC.fullmatch(formula) and re.search(r"[\d)] *+[-+*/\\]", formula))


def equal(given: str, wanted: str) -> bool:
    """A comparison that times out counts as unequal, as it does in math-verify."""
    if not given or _compact(given) == _compact(wanted):
        return bool(given)
    try:
        return _workers.call(TIMEOUT_S, _verify, given, wanted)
    except TimeoutError:
        return False


def _verify(given: str, wanted: str) -> bool:
    from claw.envs.qa.verifier import verify  # imported here, so that only workers load sympy

    return verify(given, wanted)


def _as_latex(text: str) -> str:
    for symbol, latex in SYMBOLS.items():
        text = text.replace(symbol, latex)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = re.sub(r"(?<![\\a-z])sqrt ?(?:\(([^()]*+)\)|([\d.]++|[a-z]))", r"\\sqrt{\1\2}", text)
    text = re.sub(rf"(?<![\\a-z])(?={FUNCTIONS})", r"\\", text).replace("\N{MINUS SIGN}", "-")
    return re.sub(r",? (?:or|and) ", ", ", " ".join(text.split())).removesuffix(".")


def _compact(formula: str) -> str:
    return re.sub(r"\\[dt]frac", r"\\frac", strip_latex(formula)).replace(" ", "")
