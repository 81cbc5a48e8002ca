"""Finds the rows that a file marks as bad. A column `label` may do that, or may hold a task's class."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from claw.envs.taskfiles.columns import ABSENT, find, has
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.values import as_text, is_blank, normalize_text
from claw.errors import ClawError
from claw.messages import LEARNED, truth_of

LABEL, MARKS = "label", (*LEARNED, "kto_tag")
REPLIES = "answer", "completion", "output", "response", "reply"  # unlike `label_text`, these may be good or bad
KTO = "completion", "messages", "conversations"  # beside these, true and false are always verdicts
SIDES = {"positive": True, "negative": False}


def label_is_verdict(rows: Iterable[Row], reply_of: Callable[[Row], Any], column: str = REPLIES[0]) -> bool:
    """Whether `label` says how good each reply is. `column` names the replies."""
    replies: dict[bool, list[str]] = {True: [], False: []}
    varied, bad = False, None
    for row in rows:
        if (label := find(row.values, LABEL)) is ABSENT or is_blank(label):
            continue
        if (good := truth_of(label)) is None:
            varied = True
        elif (reply := reply_of(row)) is not None:
            replies[good].append(normalize_text(as_text(reply)))
            bad = bad if good else bad or row
    if bad is None:
        return False
    numeric = as_text(find(bad.values, LABEL))[0].isdigit()
    if not numeric and any(has(bad.values, name) for name in KTO):
        return True
    repeats = all(SIDES.get(reply, truth_of(reply)) is good for good, some in replies.items() for reply in some)
    if (numeric and varied) or (repeats and replies[True]):  # 0 is one class of several, or the label is the answer
        return False
    is_class = all(len(some) > 1 and len(set(some)) == 1 for some in replies.values())
    if is_class and not has(REPLIES, column):
        return False
    if is_class and numeric:
        problem = f"{bad.place} has the label 0, as has every row with its reply. That may be a class, or a bad reply."
        raise ClawError(f"{problem} Rename the column if it is a class, and otherwise remove those rows.")
    return True


def why_marked(row: Row, judged: bool, used: Collection[str] = ()) -> str | None:
    """`judged` is what `label_is_verdict` said of the file. The `used` columns are the task's own, and no marks."""
    for name in (LABEL, *MARKS) if judged else MARKS:
        if truth_of(find(row.values, name)) is False and not has(used, name):
            return f"has a '{name}' that marks it as bad"
    return None
