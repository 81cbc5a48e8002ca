"""`env.prompt`: text with columns' names in braces. It is not `str.format`, which would reach attributes."""

import re
from collections.abc import Mapping
from typing import Any

from claw.envs.taskfiles.values import as_text, is_blank

PIECE = re.compile(r"\{(?P<literal>\{[^{}]*\})\}|\{(?P<column>\w[\w .-]*)\}|(?P<escape>\\\\n|\\n)")


def columns_in(prompt: str) -> list[str]:
    return list(dict.fromkeys(found["column"] for found in PIECE.finditer(prompt) if found["column"]))


def fill(prompt: str, values: Mapping[str, Any]) -> str:
    """In one pass, so braces in the values stay as they are."""

    def piece(found: re.Match[str]) -> str:
        if found["column"]:
            return _shown(values[found["column"]])
        if found["escape"] and "\n" not in prompt:  # a shell passes \n on as two characters
            return "\n" if found[0] == r"\n" else r"\n"
        return found["literal"] or found[0]

    return PIECE.sub(piece, prompt).strip()


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return "" if is_blank(value) else as_text(value)
