"""Reads what a judge writes."""

import re

HINT = re.compile(r"(?s)<hint>((?:(?!<hint>).)*?)</hint>")
BOXED = re.compile(r"\s*\\[a-z]+\{([^{}]*)\}\s*\}|([^{}]*)\}")  # perhaps inside \text{}


def conclusion(text: str) -> str:
    """Nothing inside the reasoning counts."""
    return "" if "<think>" in text and "</think>" not in text else text.rpartition("</think>")[2]


def last_hint(text: str) -> str:
    return "".join(HINT.findall(conclusion(text))[-1:]).strip()


def last_box(text: str) -> str:
    """One in a hint does not count. If the last cannot be read, an earlier one is no stand-in."""
    _, opened, rest = HINT.sub("", conclusion(text)).rpartition("\\boxed{")
    return (found[1] or found[2] or "").strip() if opened and (found := BOXED.match(rest)) else ""
