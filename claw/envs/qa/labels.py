"""Compares answers in words: names, class labels and multiple-choice letters."""

import re
import unicodedata

from claw.envs.qa.marks import strip_latex

OPENING, CLOSING = "\"'*`$ “‘«„「¿¡", "\"'*`$ .!”’»“」。"  # noqa: RUF001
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


def plain(text: str) -> str:
    """Normalises case and spacing, and strips the surrounding punctuation."""
    text = unicodedata.normalize("NFKC", EXPONENT.sub("^", strip_latex(text)))  # or 2² would become 22
    text = " ".join(text.casefold().split())
    bare = text.lstrip(OPENING).rstrip(CLOSING) or text
    return found[1] if (found := BRACKETED.fullmatch(bare)) else bare


def same(given: str, wanted: str) -> bool:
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
    return JOINT.sub(" ", plain(text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")).removeprefix("the ")


def _option(text: str) -> tuple[str, str] | None:
    """Returns an option's letter and text, or None if the text goes on to name another option."""
    found = OPTION.fullmatch(text)
    return (found[1], _label(found[2])) if found and not ANOTHER_OPTION.search(found[2]) else None
