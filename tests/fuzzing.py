"""Strategies for what a client, a model or a file might say. CLAW_FUZZ=20 tries twenty times as many examples."""

import os

from hypothesis import settings
from hypothesis import strategies as st

from claw.markup import MARKS

FUZZ = settings(max_examples=300 * int(os.environ.get("CLAW_FUZZ", "1")))

FIELDS = ["role", "content", "type", "text", "function", "name", "arguments", "tool_calls", "id", "parameters"]
FIELDS += ["env_name", "env_config", "seed", "size"]
WORDS = ["user", "assistant", "tool", "function", "text", "sokoban", "bandit", "a", "", "\ud83d", "\0", "${x}"]
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.sampled_from([*WORDS, 2**70, 1e308])
    | st.floats()
    | st.text(max_size=4)
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=8,
)
PIECES = [
    *sorted(MARKS),
    *(f"<{end}{tag}>" for tag in ("answer", "hint", "observation", "reasoning", "prediction") for end in ("", "/")),
]
PIECES += [r"\boxed{", '"name":', '"query"', '"arguments":', "-1", "Up", "1e999", "/0", "SELECT ", *"}{[, \n\0"]


def texts(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=14).map("".join)


@st.composite
def spoilt(draw, body):
    """A sound body with one value, at any depth, replaced."""
    if not isinstance(body, dict | list) or not body or not draw(st.integers(0, 5)):
        return draw(VALUES)
    place = draw(st.sampled_from(list(body) if isinstance(body, dict) else range(len(body))))
    copy = body.copy()
    copy[place] = draw(spoilt(body[place]))
    return copy
