"""Reading what a judge writes, and asking again."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from claw.rewards.cases import JudgeError

BOX = re.compile(r"\\boxed\{([^{}]*)\}")
FIRST_WAIT_S = 0.25

Answer = TypeVar("Answer")


def insist(ask: Callable[[int], Answer], retries: int) -> Answer | JudgeError:
    """`ask` gets the number of the attempt."""
    for attempt in range(retries + 1):
        time.sleep(attempt and FIRST_WAIT_S * 4 ** (attempt - 1))
        try:
            return ask(attempt)
        except JudgeError as error:
            failure = error
    return failure


def conclusion(text: str) -> str:
    """Nothing inside the reasoning counts."""
    return "" if "<think>" in text and "</think>" not in text else text.rpartition("</think>")[2]


def last_box(text: str) -> str:
    return "".join(BOX.findall(conclusion(text))[-1:]).strip()
