"""Finds the answer in a reply, or in a worked solution."""

import re
from functools import lru_cache

from claw import markup

BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
BETWEEN_BOXES = re.compile(r"[$ ]*+(?:,|,? ?or|,? ?and)[$ ]*+")
TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.IGNORECASE | re.DOTALL)
BLANK = r"(?:\s|\$\$|\\\[)*+"
# Answer markers, most reliable first. The answer is the last match of the first pattern that matches.
OPEN_ENDED = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"####(?!#)[ \t]*+((?:(?!####)[^\n])++\Z|[-$\d.,/ ]++(?=\n))",  # anything else is a heading
        r"\banswer\**:\**+[ \t]*+(?!\n|\$\$\n|\\\[\n)((?:(?!\banswer\**:).)++)",
        rf"\banswer is\b:?{BLANK}((?:(?!\banswer is\b).)++)",
        rf"\banswer\**:\**+{BLANK}((?:(?!\banswer\**:).)++)",  # it may also just lead in to the working
    )
]
# LaTeX that changes no value: text in a formula, the formula's brackets, spaces and degrees.
TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\{([^{}]*+)\}")
COSMETIC_LATEX = re.compile(r"(\\\\)|\\[()\[\]!,; ]|\$\$|\^\{\\circ\}|\^\\circ|\\(?=[$%_&#])|\\(?:left|right)\b")


def marked(reply: str, lines: int = 1) -> str | None:
    """Returns the answer that the reply marks outside its reasoning. An open marker ("Answer:") covers `lines`."""
    text = without_reasoning(reply)
    if (found := boxed(text)) is not None:
        return found
    if tagged := TAGS.findall(text):
        return tagged[-1].strip()
    for mark in OPEN_ENDED:
        if rests := mark.findall(text):
            return "\n".join(rests[-1].strip().split("\n")[:lines]).strip()
    return None


def final_answer(reply: str, reference: str = "") -> str:
    return marked(reply, reference.strip().count("\n") + 1) or without_reasoning(reply)


def without_reasoning(reply: str) -> str:
    """Returns the reply without its reasoning, even if the chat template wrote the opening <think>."""
    return markup.parse(reply, tools=False, final=True).content.rpartition(markup.END_THINK)[2].strip()


@lru_cache(maxsize=32)  # one check calls this several times
def boxed(text: str) -> str | None:
    """Returns the last box's content. Adjacent boxes count as one answer, so that two guesses earn no reward."""
    opened: list[re.Match[str]] = []
    boxes: list[slice] = []
    end = 0
    for brace in BRACES.finditer(text):
        if brace[0] != "\\{" and brace[0].endswith("{"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())[0] != "{" and box.start() >= end:
            boxes = boxes if BETWEEN_BOXES.fullmatch(text, end, box.start()) else []
            boxes.append(slice(box.end(), brace.start()))
            end = brace.end()
    return ", ".join(dict.fromkeys(text[box].strip() for box in boxes)) if boxes else None


def strip_latex(text: str) -> str:
    return COSMETIC_LATEX.sub(r"\1", TEXT.sub(r"\1", text))
