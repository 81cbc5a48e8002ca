"""Takes in what users say or type. Their words wait in the database until the judge has looked for a wish in them."""

import logging
import re
import threading
import time

from claw.chat.lessons.book import FULL, MAX_CHARS, Lesson, LessonBook
from claw.chat.storage.store import Store
from claw.rewards.judge.claims import claims
from claw.rewards.scorer import Remark, Scorer, Topic, Wish
from claw.runtime.http.bodies import ApiError

log = logging.getLogger(__name__)

READ_AT_ONCE = 8  # with more unread than this, the judge is behind, and no request waits for it
MAX_WAIT_S = 5.0
# Markup, code, a quotation, or a program's report that a client sends in the user's name.
NOT_OWN_WORDS = re.compile(r"(?im)<[\w/|<]|[{}]|```|^\s*([>\[]|(observation|result|output|tool|error|system)\b[\w ]*:)")


class Listener:
    def __init__(self, store: Store, book: LessonBook, scorer: Scorer) -> None:
        self._store, self.book, self._scorer = store, book, scorer
        self._wait_until = 0.0

    def catch_up(self) -> None:
        """Gives the judge a moment for what it has not read, so that a wish counts from the very next request."""
        unread, deadline = self._unread(), self._wait_until
        if len(unread) <= READ_AT_ONCE:
            while unread.keys() & self._unread() and time.monotonic() < deadline:
                time.sleep(0.02)

    def for_prompt(self) -> list[Lesson]:
        self.catch_up()
        return [lesson for lesson in self.book.all() if not lesson.learned]

    def hear(self, words: str, session_id: str, turn_id: int | None) -> None:
        """Queues the first paragraph for the judge. What follows it is often pasted."""
        text = re.split(r"\n\s*\n", words.strip(), maxsplit=1)[0]
        own = 0 < len(text) <= MAX_CHARS and not NOT_OWN_WORDS.search(text)
        if own and self.book.enabled and self._scorer.finds_wishes:
            self._insert(text, session_id, turn_id)
            self._wait_until = time.monotonic() + MAX_WAIT_S

    def work(self, closed: threading.Event) -> None:
        unread = self._unread(READ_AT_ONCE)
        if not unread:
            return
        # Words may be left from before lessons were turned off, and their turns wait until they are read.
        wishes = self._scorer.find_wishes(list(unread.values())) if self.book.enabled else [None] * len(unread)
        if closed.is_set():
            return
        with self._store.transaction():
            for id_, wish in zip(unread, wishes, strict=True):
                if not wish or id_ not in self._unread():  # its conversation may have been deleted meanwhile
                    self._store.query("DELETE FROM wishes WHERE id = ?", id_)
                    continue
                lesson = self.book.adopt(id_, wish)
                if lesson.in_use:
                    log.info("Lesson %d, about %s, is in the prompt.", lesson.id, lesson.topic)
                else:
                    log.warning("Lesson %d is set aside. %s", lesson.id, FULL)

    def add(self, text: str, topic: Topic | None, instead_of: str | None = None) -> Lesson:
        """For a lesson that the user writes down, perhaps in the place of another. It goes into the prompt as it is."""
        if not self.book.enabled:
            raise ApiError(409, "Lessons are turned off. Start the chat with env.lessons=true.")
        text = text.strip()
        if not 0 < len(text) <= MAX_CHARS:
            raise ApiError(400, f"A lesson has from 1 to {MAX_CHARS} characters.", "invalid_value", "text")
        wish = Wish(topic or self._topic_of(text), text)
        with self._store.transaction():
            old = self.book.find(instead_of) if instead_of else None
            if old and (old.topic, old.text) == wish:
                return old
            lesson = self.book.adopt(self._insert(text, None, None), wish, old)
            if not lesson.in_use:
                raise ApiError(409, FULL)
            return lesson

    def _topic_of(self, text: str) -> Topic:
        """The judge may take a bare instruction for an edit of one reply, and find no wish in it."""
        (wish,) = self._scorer.find_wishes([Remark(text)])
        return wish.topic if wish else next((claim.topic for claim in claims(text)), Topic.other)

    def _insert(self, words: str, session_id: str | None, turn_id: int | None) -> int:
        sql = "INSERT INTO wishes (words, session_id, turn_id) VALUES (?, ?, ?) RETURNING id"
        return self._store.value(sql, words, session_id, turn_id)

    def _unread(self, limit: int = READ_AT_ONCE + 1) -> dict[int, Remark]:
        sql = (
            "SELECT wishes.id, words, request FROM wishes LEFT JOIN turns ON turns.id = turn_id "
            "WHERE lesson_id ISNULL ORDER BY wishes.id LIMIT ?"
        )
        rows = self._store.query(sql, limit)
        return {row["id"]: Remark(row["words"], row["request"] or "") for row in rows}
