"""Takes note of each request: links its feedback to an earlier turn, and stores its own replies."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flask import request

from claw.chat.contests import Contests
from claw.chat.history import History, Rules, key_of
from claw.chat.linking import Link, find_link
from claw.chat.store import Store
from claw.endpoint.answer import MODELS, Answer
from claw.endpoint.ask import Ask
from claw.endpoint.routes import Ticket

THUMB = re.compile("([👍👎])[\U0001f3fb-\U0001f3ff\ufe0f]*")  # with its skin tone
THUMBS = {"👍": 1, "👎": -1}


@dataclass
class Desk:
    store: Store
    rules: Rules
    current_step: Callable[[], int]
    contests: Contests

    def receive(self, ask: Ask) -> Ticket:
        """Feedback is linked before the reply is written, so it counts even if that fails."""
        session = _marked(ask, "session_id", "X-Session-Id", "X-Session-Affinity") or None
        kind = _marked(ask, "turn_type", "X-Turn-Type").lower()
        history = self.rules.read(ask.plain_messages())
        side = history.side if not kind else None if kind == "main" else "side_turn"
        done = _marked(ask, "session_done", "X-Session-Done").lower() in ("1", "true", "yes", "on")
        learning = side is None and MODELS.get(ask.model) is None
        with self.store.transaction():
            if learning:
                link = find_link(history, session, self.store)
                self._pass_on(history, link)
                session = session or (link.turn["session_id"] if link.turn else None)
        session = session or uuid.uuid4().hex[:12]
        # Greedy candidates would all be alike.
        contest = learning and self.contests.candidates > 1 and ask.temperature != 0
        record = partial(self._record, history, session, side, done, contest)
        return Ticket({"session_id": session}, record, candidates=self.contests.candidates if contest else 1)

    def _pass_on(self, history: History, link: Link) -> None:
        if not history.next_state:
            return
        for row in link.doubtful:
            self.store.give_up("doubtful_link", "id = ?", row["id"])
        if link.turn and self.store.link(link.turn["id"], history.next_state, history.next_role):
            # Only at either end of the user's own words: one in a pasted text is no verdict.
            text = history.next_state
            thumbs = {found[1] for found in THUMB.finditer(text) if found.start() == 0 or found.end() == len(text)}
            if history.next_role == "user" and len(thumbs) == 1:
                verdict, words = THUMBS[thumbs.pop()], THUMB.sub("", text).strip()
                self.store.overrule(link.turn["id"], verdict, words if words and verdict < 0 else None)

    def _record(
        self, history: History, session: str, side: str | None, done: bool, contest: bool, answer: Answer
    ) -> None:
        if contest and not answer.abandoned:
            self.contests.hold(answer, history.request)
        with self.store.transaction():
            number = self.store.last_turn(session) + 1
            for choice, turn in zip(answer.choices, answer.turns, strict=True):
                linkable = side is None and turn.skipped != "base_model" and choice in answer.shown
                turn.skipped = (
                    side or turn.skipped or ("greedy" if self.contests.candidates > 1 and not contest else None)
                )
                self.store.add(
                    turn,
                    completion_id=answer.id,
                    choice=choice.index,
                    session_id=session,
                    turn=number,
                    created_step=self.current_step(),
                    request="" if side else history.request,
                    reply="" if side else turn.reply,  # a summary would outlive the deletion of its conversation
                    history_key=history.key,
                    reply_key=key_of(choice.message()) if linkable else None,
                )
            if done:
                self.store.give_up("session_done", "session_id = ?", session)


def _marked(ask: Ask, field: str, *headers: str) -> str:
    values = [*map(request.headers.get, headers), (ask.model_extra or {}).get(field)]
    return next((str(value).strip() for value in values if value), "")
