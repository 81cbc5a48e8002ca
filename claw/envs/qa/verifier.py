"""math-verify itself. Only the fork server imports this, so that each worker begins with it warm."""

import logging
from typing import Any

import math_verify
from math_verify.parser import NormalizationConfig

# Its list of units would make 2ab equal 2, and it would drop the million from 5\text{ million}.
LATEX = math_verify.LatexExtractionConfig(
    normalization_config=NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True)
)


def verify(given: str, wanted: str) -> bool:
    gold, answer = _parse(wanted), _parse(given)
    return bool(math_verify.verify(gold, answer, timeout_seconds=None)) and not _only_both_tiny(gold[0], answer[0])


def _parse(formula: str) -> list[Any]:
    """All of it or nothing. By default it would go on to look for a part that it can read."""
    return math_verify.parse(f"$${formula}$$", [LATEX], "no_fallback", "first_match", parsing_timeout=None)


def _only_both_tiny(gold: Any, answer: Any) -> bool:
    """It rounds to six decimal places, where all small numbers are one."""
    try:
        wanted, given = float(gold), float(answer)
    except (TypeError, ValueError, OverflowError):
        return False
    return abs(wanted) < 1e-3 and abs(given - wanted) > abs(wanted) / 1e4


logging.getLogger("math_verify").setLevel(logging.ERROR)
verify(r"\frac{\sqrt{2}}{2} + x^{2}", r"(x + 1) \cdot 0.5")
