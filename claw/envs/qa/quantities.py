"""Parses plain numbers with their currency, scale or unit. Formulas are left to `mathematics`."""

import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from claw.envs.qa.marks import strip_latex

MAX_CHARS = 2000
CURRENCIES = "$£€¥₹"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "k": 10**3, "lakh": 10**5, "crore": 10**7}
SCALES |= {"万": 10**4, "亿": 10**8}
SCALES |= {"million": 10**6, "M": 10**6, "billion": 10**9, "bn": 10**9, "B": 10**9, "trillion": 10**12}
# The names of each unit. Plurals that only add an s are not listed.
NAMES = (
    "% percent,$ dollar usd,€ euro eur,£ gbp,¥ yen,₹ rupee,¢ cent,° degree deg,"
    "mm millimeter millimetre,cm centimeter centimetre,m meter metre,km kilometer kilometre,"
    "inch inches,ft foot feet,yd yard,mi mile,mph,km/h kph kmh,m/s,"
    "mg milligram,g gram,kg kilogram,lb pound,oz ounce,ml milliliter millilitre,l liter litre,gal gallon,"
    "ms millisecond,sec second,min minute,h hr hour,day,week,month,yr year"
)
UNITS = {name: names.split()[0] for names in NAMES.split(",") for name in names.split()}

DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d{1,3}(?: \d{3})+(?![\d/.,])|\d++(?:[.,]\d++)?|\.\d++"
NUMBER = re.compile(
    rf"(?<![A-Za-z\d_.])(?P<sign>(?:[-+]?[{CURRENCIES}] ?-?|[-+])?)(?:(?P<whole>\d++) (?=\d++/\d))?"
    rf"(?P<top>(?>{DIGITS})(?:[eE][-+]?\d++)?)(?: ?/ ?(?P<bottom>\d++(?!\.\d)))?"
    rf"(?: ?(?P<scale>(?i:{'|'.join(name for name in SCALES if len(name) > 2)})s?\b|[万亿])|(?P<short>k|K|M|B|bn)\b)?"
    rf"(?:(?P<gap> ?)(?P<unit>[%¢{CURRENCIES}]|°|[A-Za-z]++(?:/[a-z]++)?)(?P<power>\^\{{?[23]\}}?|[²³])?)?"
)
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
FRACTION = re.compile(r"(\d?) ?\\[dt]?frac(?:\{(-?\d++)\}|(\d))(?:\{(\d++)\}|(\d))")
VULGAR = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4"}
FORMULA = re.compile(r"(?<![\w\\])\$([^$\n]++)\$(?!\d)")
ASIDE = re.compile(rf"(?<=[\w%°]) \((?!or\b|{'|'.join(name for name in SCALES if len(name) > 2)})[^()]*+\)")
# These match the context that makes a number part of a formula, a bound, a negation or a list of guesses.
OPERAND = r"(?:[\d)}π%]|\b[a-z])"
BEFORE = re.compile(
    rf"(?:[√∛^_×÷·±<>≤≥≠π] ?\(?|\S\{{|\\(?!approx)[a-z]++[ (]?|{OPERAND} ?[-+*/]\*? ?"  # noqa: RUF001
    r"|\d[: ]|\w\(|\d,? (?:or|and) |^\d+ to "
    r"|(?:\b(?:not|than|at least|at most|minus|negative|plus|times|root(?: of)?|sqrt|log|ln|sin|cos|tan)|n't) )\Z",
    re.IGNORECASE,
)
AFTER = re.compile(
    r" ?[√^_\\×÷·±π²³⁴-⁹⁰¹⁻<>≤≥]|[(\d]|[.:]\d| ?[-+*/]\*? ?(?:[\d(\\√]|[a-z]\b)"  # noqa: RUF001
    r"| (?:squared|cubed|factorial|root|hundred|thousand|million|billion|pi"
    r"|sqrt|halves|thirds|fourths|fifths|tenths|hundredths|and a half|or more|or less|is wrong|is incorrect)\b"
)
LISTED = re.compile(r"\d[,;] ?\Z|(?:\A|\n)\d++\n\Z|\d[,;] (?:or )?(?:maybe|perhaps) \Z")
RESULT = re.compile(r"=|\b(?:makes?|gives?|equals?|is)(?= \W?\d)")
GUESSES = re.compile(r"\b(?:or|maybe|perhaps)\b")


class Quantity(NamedTuple):
    """A number, and the unit or the word that follows it."""

    value: Fraction
    unit: str = ""

    def matches(self, wanted: "Quantity") -> bool:
        """A unit may be omitted but not changed. Rounding is tolerated only if the reference is not an integer."""
        if self.unit != wanted.unit and {self.unit, wanted.unit} <= set(UNITS.values()):
            return False
        values = [(self.value, wanted.value)]
        if (self.unit == "%") != (wanted.unit == "%"):
            values.append((self.share, wanted.share))
        return any(abs(a - b) <= (0 if b.denominator == 1 else abs(b) / 10**6) for a, b in values)

    @property
    def share(self) -> Fraction:
        return self.value / 100 if self.unit == "%" else self.value


def as_quantity(text: str) -> Quantity | None:
    """Parses text that is only a quantity. `9 apples` is one; `12 Angry Men`, `3 pm` and `2x` are not."""
    if len(text) > MAX_CHARS or not (found := NUMBER.fullmatch(ASIDE.sub("", _cleaned(text)).removesuffix("."))):
        return None
    word = found["unit"] or ""
    counted = found["gap"] and len(word) > 3 and word.islower() and word.endswith("s")
    return _read(found) if not word or _unit(word) in UNITS or counted else None


def stated_quantity(text: str, is_marked: bool) -> Quantity | None:
    """Returns the number that the text states as its answer, if it stands on its own.

    That is the last number, unless a marked answer begins with one, as in `18 eggs in 3 days`.
    """
    if len(text) > MAX_CHARS:
        text = text[-MAX_CHARS:].partition(" ")[2]
    text = ASIDE.sub("", _cleaned(text))
    text = RESULT.split(text)[-1].strip() if is_marked else text
    if not (numbers := list(NUMBER.finditer(text))):
        return None
    if is_marked and len(numbers) > 1 and GUESSES.search(text):
        return None
    first = numbers[0]
    leads = is_marked and not first.start() and first["unit"] and first["unit"] not in ("and", "to", "times", "plus")
    found = first if leads and not text.startswith((",", ";"), first.end()) else numbers[-1]
    return _read(found) if _stands_alone(found, is_marked) else None


def _cleaned(text: str) -> str:
    """Normalises minus signs, fractions and spaces, and removes emphasis."""
    text = strip_latex(FORMULA.sub(r"\1", text.replace("{,}", ",")))
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", re.sub(r"[^\S\n]+", " ", text))
    text = re.sub(r"[-=]>|</?[bi]>|<\|\w++\|>", " ", text.replace("!=", "≠").replace("<=", "≤").replace(">=", "≥"))
    text = re.sub(r"(?<!\w)\*\*(?! \d)|\*\*(?![\w(]| \d)|(?<=:)\*\*|`|(?<=°)[CF]\b", "", text)
    text = re.sub(rf"(\d?) ?([{''.join(VULGAR)}])", lambda found: f"{found[1]} {VULGAR[found[2]]}", text)
    return FRACTION.sub(_fraction_as_text, text).strip()


def _fraction_as_text(fraction: re.Match[str]) -> str:
    whole, top, bottom = fraction[1], fraction[2] or fraction[3], fraction[4] or fraction[5]
    return f"{whole}{' ' * bool(whole or fraction[0].startswith(' '))}{top}/{bottom}"


def _stands_alone(found: re.Match[str], is_marked: bool) -> bool:
    text, word = found.string, found["unit"] or ""
    before = text[max(0, found.start() - 20) : found.start("top") if found["sign"] == "+" else found.start()]
    if BEFORE.search(before) or (found["sign"] == "-" and re.search(rf"{OPERAND} ?\Z", before)):
        return False
    if LISTED.search(before) and (is_marked or not word):
        return False
    if not word or _unit(word) in UNITS:
        return not AFTER.match(text, found.end())
    is_factor = len(word) < 3 and not found["gap"] and word not in ("st", "nd", "rd", "th", "s")
    return not (is_factor or word in ("x", "y", "z", "i") or AFTER.match(text, found.start("gap")))


def _read(found: re.Match[str]) -> Quantity | None:
    """A comma is a thousands separator where it can be, as in 1,250, and otherwise a decimal point, as in 1,25."""
    top, scale = found["top"].replace(" ", ""), found["scale"] or found["short"] or ""
    with suppress(ArithmeticError):
        digits = Decimal(top.replace(",", "" if THOUSANDS.match(top) else "."))
        if abs(digits.adjusted()) < 10_000:
            value = int(found["whole"] or 0) + Fraction(digits) / int(found["bottom"] or 1)
            value *= SCALES.get(scale) or SCALES.get(scale.lower().removesuffix("s"), 1)
            unit = found["sign"].strip("+- ") or _unit(found["unit"] or "")
            return Quantity(-value if "-" in found["sign"] else value, unit)
    return None


def _unit(word: str) -> str:
    return UNITS.get(word.lower()) or UNITS.get(word.lower().removesuffix("s"), word)
