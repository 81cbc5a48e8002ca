"""The lessons in the database. A user's words wait there, without a topic, until the judge has read them."""

import json
import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from claw.rewards.scorer import Scorer, Topic, Wish
from claw.services.http.bodies import ApiError
from claw.sources.chat.database import LISTED
from claw.sources.chat.store import Store

log = logging.getLogger(__name__)

MAX_LESSONS, MAX_CHARS = 16, 300
READ_AT_ONCE = 8  # with more unread than this, the judge is behind, and no request waits for it
MAX_WAIT_S = 5.0
UNDOABLE = 4  # the newest deleted lessons, for which the version before them is kept
FULL = f"There are {MAX_LESSONS} lessons already. Delete one first."
# Markup, code, a quotation, or a program's report that a client sends in the user's name.
NOT_OWN_WORDS = re.compile(r"(?im)<[\w/|<]|[{}]|```|^\s*([>\[]|(observation|result|output|tool|error|system)\b[\w ]*:)")


@dataclass(frozen=True)
class Lesson:
    id: int
    text: str
    words: str  # as the user said it
    topic: str
    session_id: str | None
    version: int  # served when it was said, so the newest that has not rehearsed it
    learned: bool  # by the served version

    def shown(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("id", "text", "words", "topic", "session_id", "version")}
        return fields | {"state": "weights" if self.learned else "prompt"}


class LessonBook:
    def __init__(self, store: Store, enabled: bool, served: Callable[[], int], scorer: Callable[[], Scorer]) -> None:
        self._store, self.enabled, self._served, self._scorer = store, enabled, served, scorer
        self._wait_until = 0.0

    def all(self) -> list[Lesson]:
        """Oldest first."""
        learned = "EXISTS (SELECT 1 FROM holds WHERE lesson_id = id AND holds.version = ?)"
        columns = f"id, text, words, topic, session_id, version, {learned}"
        sql = f"SELECT {columns} FROM lessons WHERE topic NOTNULL ORDER BY id"
        return [Lesson(*row) for row in self._store.query(sql, self._served())] if self.enabled else []

    def up_to_date(self) -> list[Lesson]:
        """Gives the judge a moment for what it has not read, so that a wish counts from the very next request."""
        unread, deadline = self._unread(), self._wait_until
        if len(unread) <= READ_AT_ONCE:
            while unread.keys() & self._unread() and time.monotonic() < deadline:
                time.sleep(0.02)
        return self.all()

    def for_prompt(self) -> list[Lesson]:
        return [lesson for lesson in self.up_to_date() if not lesson.learned]

    def has_all(self, lessons: Collection[Lesson]) -> bool:
        return {lesson.id for lesson in lessons} <= {lesson.id for lesson in self.all()}

    def hear(self, words: str, session_id: str, turn_id: int | None) -> None:
        """Queues the first paragraph for the judge. What follows it is often pasted."""
        text = re.split(r"\n\s*\n", words.strip(), maxsplit=1)[0]
        own = 0 < len(text) <= MAX_CHARS and not NOT_OWN_WORDS.search(text)
        if own and self.enabled and self._scorer().finds_wishes:
            self._insert(text, session_id, turn_id)
            self._wait_until = time.monotonic() + MAX_WAIT_S

    def work(self, closed: threading.Event) -> None:
        if not (unread := dict(list(self._unread().items())[:READ_AT_ONCE])):
            return
        wishes = self._scorer().find_wishes(list(unread.values()))
        if closed.is_set():
            return
        with self._store.transaction():
            for id_, wish in zip(unread, wishes, strict=True):
                if wish and (lesson := self._adopt(id_, wish)):
                    log.info("Lesson %d, about %s, is in the prompt.", lesson, wish.topic)
                elif self._store.query("DELETE FROM lessons WHERE id = ? RETURNING id", id_) and wish:
                    log.warning("A wish was not made a lesson. %s", FULL)

    def add(self, text: str, topic: Topic | None) -> Lesson:
        """For a lesson that the user writes down. It goes into the prompt as it is."""
        if not self.enabled:
            raise ApiError(409, "Lessons are turned off. Start the chat with env.lessons=true.")
        if not 0 < len(text := text.strip()) <= MAX_CHARS:
            raise ApiError(400, f"A lesson has from 1 to {MAX_CHARS} characters.", "invalid_value", "text")
        if not topic:
            (wish,) = self._scorer().find_wishes([text])
            topic = wish.topic if wish else Topic.other
        with self._store.transaction():
            if not (id_ := self._adopt(self._insert(text, None, None), Wish(topic, text))):
                raise ApiError(409, FULL)
            return next(lesson for lesson in self.all() if lesson.id == id_)

    def forget(self, where: str, *values: Any) -> list[int]:
        """`remove_where` at the user's request, who may then want to roll back what was rehearsed."""
        rows = self._store.query(f"SELECT DISTINCT version FROM lessons WHERE topic NOTNULL AND {where}", *values)
        older = self._store.note("before_forgotten", [])
        versions = older + [row["version"] for row in rows if row["version"] not in older]
        self._store.set_note("before_forgotten", versions[-UNDOABLE:])
        self._store.update_spoilt |= bool(rows)  # every update's teacher reads the lessons
        return self.remove_where(where, *values)

    def versions_before(self) -> set[int]:
        """Those to roll back to, to undo a lesson."""
        with self._store.lock:
            return {lesson.version for lesson in self.all()} | set(self._store.note("before_forgotten", []))

    def remove_where(self, where: str, *values: Any) -> list[int]:
        """Call it within a transaction. Returns the ids of those that the judge had read."""
        rows = self._store.query(f"DELETE FROM lessons WHERE {where} RETURNING id, topic", *values)
        for id_ in (ids := [row["id"] for row in rows if row["topic"]]):
            self._store.drop_samples_with(id_)
            self._store.query("DELETE FROM holds WHERE lesson_id = ?", id_)
        return ids

    def mark_learned(self, lessons: Sequence[Lesson], version: int) -> None:
        sql = f"INSERT OR IGNORE INTO holds SELECT id, ? FROM lessons WHERE id IN {LISTED}"
        self._store.query(sql, version, json.dumps([lesson.id for lesson in lessons]))

    def keep_versions(self, versions: Sequence[int]) -> None:
        """After a restart, a step that was never saved is made again, with other weights."""
        self._store.query(f"DELETE FROM holds WHERE version NOT IN {LISTED}", json.dumps(versions))

    def _insert(self, text: str, session_id: str | None, turn_id: int | None) -> int:
        sql = "INSERT INTO lessons (words, session_id, turn_id, version) VALUES (?, ?, ?, ?) RETURNING id"
        return self._store.query(sql, text, session_id, turn_id, self._served())[0][0]

    def _unread(self) -> dict[int, str]:
        sql = "SELECT id, words FROM lessons WHERE topic ISNULL ORDER BY id LIMIT ?"
        return {row["id"]: row["words"] for row in self._store.query(sql, READ_AT_ONCE + 1)}

    def _adopt(self, id_: int, wish: Wish) -> int | None:
        """Replaces the lesson on the same topic. Returns its id, or None if there is no room or the words are gone."""
        if not self._store.query("SELECT id FROM lessons WHERE id = ?", id_):
            return None
        text = " ".join(wish.instruction.split())[:MAX_CHARS]
        if said_before := self._store.query("SELECT id FROM lessons WHERE lower(text) = lower(?)", text):
            self._store.query("DELETE FROM lessons WHERE id = ?", id_)
            self._store.query("DELETE FROM holds WHERE lesson_id = ?", said_before[0]["id"])  # it seems not to hold
            return said_before[0]["id"]
        self.remove_where("topic = ? AND topic != 'other'", wish.topic)
        room = "(SELECT count(topic) FROM lessons) < ?"
        sql = f"UPDATE lessons SET topic = ?, text = ? WHERE id = ? AND {room} RETURNING id"
        return id_ if self._store.query(sql, wish.topic, text, id_, MAX_LESSONS) else None
