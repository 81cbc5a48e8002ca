"""Records each request: links its feedback to an earlier turn, and stores its own replies."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flask import request

from claw.endpoint.request import ChatRequest
from claw.endpoint.response import MODELS, ChatResponse
from claw.endpoint.routes import RequestHooks
from claw.sources.chat.history import History, Rules, message_hash
from claw.sources.chat.linking import Link, find_link
from claw.sources.chat.scoring import CandidateRanker
from claw.sources.chat.store import Store

THUMB = re.compile("([👍👎])[\U0001f3fb-\U0001f3ff\ufe0f]*")  # with its skin tone
THUMBS = {"👍": 1, "👎": -1}


@dataclass
class TurnRecorder:
    store: Store
    rules: Rules
    current_step: Callable[[], int]
    ranker: CandidateRanker

    def receive(self, chat_request: ChatRequest) -> RequestHooks:
        """Feedback is linked before the reply is written, so it counts even if that fails."""
        session = _header_or_field(chat_request, "session_id", "X-Session-Id", "X-Session-Affinity") or None
        kind = _header_or_field(chat_request, "turn_type", "X-Turn-Type").lower()
        history = self.rules.read(chat_request.plain_messages())
        side = history.side if not kind else None if kind == "main" else "side_turn"
        done = _header_or_field(chat_request, "session_done", "X-Session-Done").lower() in ("1", "true", "yes", "on")
        learning = side is None and MODELS.get(chat_request.model) is None
        with self.store.transaction():
            if learning:
                link = find_link(history, session, self.store)
                self._link_feedback(history, link)
                session = session or (link.turn["session_id"] if link.turn else None)
        session = session or uuid.uuid4().hex[:12]
        # Greedy candidates would all be alike.
        ranked = learning and self.ranker.candidates > 1 and chat_request.temperature != 0
        record = partial(self._record, history, session, side, done, ranked)
        return RequestHooks({"session_id": session}, record, candidates=self.ranker.candidates if ranked else 1)

    def _link_feedback(self, history: History, link: Link) -> None:
        if not history.next_state:
            return
        for row in link.doubtful:
            self.store.skip_waiting("doubtful_link", "id = ?", row["id"])
        if link.turn and self.store.link(link.turn["id"], history.next_state, history.next_role):
            # Only at either end of the user's own words: one in a pasted text is no verdict.
            text = history.next_state
            thumbs = {found[1] for found in THUMB.finditer(text) if found.start() == 0 or found.end() == len(text)}
            if history.next_role == "user" and len(thumbs) == 1:
                verdict, words = THUMBS[thumbs.pop()], THUMB.sub("", text).strip()
                self.store.set_user_verdict(link.turn["id"], verdict, words if words and verdict < 0 else None)

    def _record(
        self, history: History, session: str, side: str | None, done: bool, ranked: bool, response: ChatResponse
    ) -> None:
        scoring = ranked and not response.disconnected
        measures = self.ranker.rank(response, history.request) if scoring else [{} for _ in response.turns]
        with self.store.transaction():
            number = self.store.last_turn(session) + 1
            for choice, turn, measured in zip(response.choices, response.turns, measures, strict=True):
                linkable = side is None and turn.skipped != "base_model" and choice in response.shown
                turn.skipped = side or turn.skipped or ("greedy" if self.ranker.candidates > 1 and not ranked else None)
                self.store.add(
                    turn,
                    measured,
                    completion_id=response.id,
                    choice=choice.index,
                    session_id=session,
                    turn=number,
                    created_step=self.current_step(),
                    request="" if side else history.request,
                    reply="" if side else turn.reply,  # a summary would outlive the deletion of its conversation
                    history_key=history.key,
                    reply_key=message_hash(choice.message()) if linkable else None,
                )
            if done:
                self.store.skip_waiting("session_done", "session_id = ?", session)


def _header_or_field(chat_request: ChatRequest, field: str, *headers: str) -> str:
    values = [*map(request.headers.get, headers), (chat_request.model_extra or {}).get(field)]
    return next((str(value).strip() for value in values if value), "")
