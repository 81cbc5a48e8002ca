"""Plain checks on a reply's text."""

import re

RUN = re.compile(r"(\S{1,8}?)\1{9,}")
RULES = "-=_*#|"  # rules and tables repeat these
MAX_REPEATED_SHARE = 0.4


def trigrams(text: str) -> list[tuple[str, str, str]]:
    words = text.lower().split()
    return list(zip(words, words[1:], words[2:], strict=False))


def is_degenerate(text: str) -> bool:
    """Empty, without a word, or going in circles."""
    if not re.search(r"\w", text) or any(run[0].strip(RULES) for run in RUN.finditer(text)):
        return True
    found = trigrams(text)
    return len(found) >= 4 and 1 - len(set(found)) / len(found) > MAX_REPEATED_SHARE
