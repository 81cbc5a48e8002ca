"""Finds the stored turn that a request gives feedback on. When in doubt, it finds none."""

from collections.abc import Sequence
from dataclasses import dataclass

from claw.sources.chat.history import History
from claw.sources.chat.store import Row, Store

DISTINCTIVE_LENGTH = 60  # characters. A reply this long is unlikely to be written twice by chance
SHARED_END = 20  # characters that a trimmed request must still have in common with the original


@dataclass(frozen=True)
class Link:
    """The turn that a request follows, or the candidates if that is ambiguous."""

    turn: Row | None = None
    doubtful: Sequence[Row] = ()  # it is one of these, or none


def find_link(history: History, session_id: str | None, store: Store) -> Link:
    alike = store.with_reply(history.reply_key, session_id) if history.reply_key else []
    if exact := [row for row in alike if row["history_key"] == history.key_before]:
        # These are the same reply to the same conversation, so the feedback goes to one that has none yet.
        return Link(next((row for row in exact if row["next_state"] is None), exact[0]))
    related = [row for row in alike if _related(row["request"], history.request_before)]
    trusted = session_id is not None or history.reply_length >= DISTINCTIVE_LENGTH
    candidates = related or (alike if trusted else [])
    if history.reply_is_side and not candidates:
        return Link()
    if session_id is not None:
        return Link(candidates[0]) if candidates else _by_session(history, store.last_exchange(session_id))
    waiting = [row for row in candidates if row["next_state"] is None]
    if len(candidates) == 1 or (len(waiting) == 1 and len({row["session_id"] for row in candidates}) == 1):
        return Link((waiting or candidates)[0])
    return Link(doubtful=candidates or alike)


def _by_session(history: History, last: Sequence[Row]) -> Link:
    """Links by session alone, for a client that has rewritten the reply or sends no history."""
    if not last or last[0]["history_key"] == history.key:  # a first request, or a repeat of the last one
        return Link()
    if history.reply_key is None:
        follows = not _related(last[0]["request"], history.request)  # otherwise it is an edit of that request
    else:  # the reply may also be another model's, or an example in the prompt
        follows = last[0]["history_key"] == history.key_before or last[0]["request"] == history.request_before
    return Link(last[0]) if len(last) == 1 and follows else Link(doubtful=last)


def _related(stored: str, given: str) -> bool:
    size = min(SHARED_END, len(stored), len(given))
    return size > 0 and (stored[:size] == given[:size] or stored[-size:] == given[-size:] or given in stored)
