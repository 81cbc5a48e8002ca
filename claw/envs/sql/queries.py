"""Reads SQL out of text."""

import re

# Strings, quoted names and comments, inside which nothing is syntax. One that is left open runs to the end.
QUOTED = r"'[^']*+'?|\"[^\"]*+\"?|`[^`\n]*+`|\[[^\]\[]*+\]|--[^\n]*+|/\*.*?(?:\*/|\Z)"
PIECES = re.compile(rf"```|{QUOTED}|[();]|\border\s++by\b", re.IGNORECASE | re.DOTALL)
OPENING = r"(?:select\b|with\s++(?:recursive\s++)?+\w++\s*+(?:\([^()]*+\)\s*+)?+as\s*+\()"
# The surest first: in a code block, at the start of a line, in backticks, and in capitals anywhere.
STARTS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"(?i)```(?:sql(?:ite)?)?\s*+(?:--.*+\s*+){{0,20}}(?={OPENING})",
        rf"(?i)^[ \t]*+(?={OPENING})",
        rf"(?i)`(?={OPENING})",
        r"\b(?=SELECT\b)",
    )
]


def query_in(reply: str) -> str | None:
    """The first statement of a reply, without the words around it."""
    start = next(filter(None, (pattern.search(reply) for pattern in STARTS)), None)
    if start is None:
        return None
    text = reply[start.end() :]
    if start[0] == "`":
        text = text.partition("`")[0]
    end = next((piece.start() for piece in PIECES.finditer(text) if piece[0] in (";", "```")), None)
    return text[:end].strip()


def is_query(text: str) -> bool:
    """For a cell that may hold either a query or an answer, such as "Select Comfort"."""
    return bool(re.match(rf"(?is)\s*+{OPENING}.*\bfrom\b", text))


def is_ordered(query: str) -> bool:
    """Whether the outermost statement sorts its rows."""
    depth = 0
    for piece in PIECES.findall(query):
        depth += (piece == "(") - (piece == ")")
        if depth == 0 and piece.lower().startswith("order"):
            return True
    return False
