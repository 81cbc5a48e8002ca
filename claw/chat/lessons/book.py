"""The lessons in the database, and the wishes that they come from.

A lesson lasts while one of its wishes stands. A forgotten one keeps its row, without text: queued turns still have it
in their prompts, and must go if the conversations that asked for it are deleted.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from claw.chat.storage.database import LISTED
from claw.chat.storage.store import Store
from claw.rewards.judge.claims import Claim, claims, contradict
from claw.rewards.scorer import Topic, Wish
from claw.runtime.http.bodies import ApiError

MAX_LESSONS, MAX_CHARS = 16, 300
ASIDE_SHOWN = 32
FULL = f"There are {MAX_LESSONS} lessons already. Forget one first."
STANDING = "SELECT 1 FROM wishes WHERE lesson_id = lessons.id AND words NOTNULL"


@dataclass(frozen=True)
class Lesson:
    id: int
    text: str
    topic: str
    version: int  # served when the user asked for it. Only later versions can have learned it
    in_use: bool
    replaced_by: int | None
    tries: int  # rehearsals since it last came into the prompt
    marks: str | None  # as JSON, once it has been rehearsed. Formats before 5 have none
    learned: bool  # by the served version

    @property
    def state(self) -> str:
        if self.in_use:
            return "weights" if self.learned else "prompt"
        return "replaced" if self.replaced_by else "no_room"


class LessonBook:
    """Change it within a transaction."""

    def __init__(self, store: Store, enabled: bool, served: Callable[[], int]) -> None:
        self._store, self.enabled, self._served = store, enabled, served

    def all(self) -> list[Lesson]:
        """Those in use, oldest first."""
        return self._where("in_use ORDER BY id")

    def set_aside(self) -> list[Lesson]:
        """Those that can be brought back, the last to be set aside first."""
        return self._where("NOT in_use ORDER BY coalesce(replaced_by, id) DESC LIMIT ?", ASIDE_SHOWN)

    def followed_in(self, turn_id: int) -> list[Lesson]:
        """Those that were in the turn's prompt, and those in the served weights."""
        prompted = self._where("id IN (SELECT value FROM json_each((SELECT lessons FROM turns WHERE id = ?)))", turn_id)
        return prompted + [lesson for lesson in self.all() if lesson.learned and lesson not in prompted]

    def find(self, lesson_id: int | str) -> Lesson:
        found = self._where("CAST(id AS TEXT) = ?", str(lesson_id))
        if found:
            return found[0]
        raise ApiError(404, f"There is no lesson '{lesson_id}'. /lessons lists them.")

    def shown(self, lesson: Lesson) -> dict[str, Any]:
        """Call it with the store's lock. `words` and `session_id` are those of its first wish."""
        sql = (
            "SELECT words, wishes.session_id, turn FROM wishes LEFT JOIN turns ON turns.id = turn_id "
            "WHERE lesson_id = ? AND words NOTNULL ORDER BY wishes.id"
        )
        asked = list(map(dict, self._store.query(sql, lesson.id)))
        fields = {name: getattr(lesson, name) for name in ("id", "text", "topic", "version", "replaced_by", "state")}
        first = {name: asked[0][name] for name in ("words", "session_id")}
        return fields | first | {"asked": asked}

    def may_keep(self, lessons: Collection[Lesson]) -> bool:
        """Whether a prompt with these lessons may be stored."""
        sql = f"SELECT count(*) FROM lessons WHERE id IN {LISTED}"
        return self._store.value(sql, _ids(lessons)) == len(lessons)

    def adopt(self, wish_id: int, wish: Wish, instead_of: Lesson | None = None) -> Lesson:
        """Makes a lesson of a stored wish. If there is no room, the lesson is set aside."""
        query = self._store.query
        text = " ".join(wish.instruction.split())[:MAX_CHARS]
        same = [one.id for one in self.all() if _same(one.text, text) and one != instead_of]
        if same:
            id_ = same[0]
            query("DELETE FROM holds WHERE lesson_id = ?", id_)  # said again, so back into the prompt
        else:
            sql = "INSERT INTO lessons (text, topic, version, in_use) VALUES (?, ?, ?, 0) RETURNING id"
            id_ = self._store.value(sql, text, wish.topic, self._served())
        query("UPDATE wishes SET lesson_id = ? WHERE id = ?", id_, wish_id)
        if instead_of and instead_of.in_use:
            self._replace(instead_of, id_)
        self.use(self.find(id_))
        return self.find(id_)

    def use(self, lesson: Lesson) -> bool:
        """Puts it in the place of those that it contradicts. Returns whether there was room."""
        rivals = self._rivals(lesson)
        if not (lesson.in_use or rivals) and len(self.all()) >= MAX_LESSONS:
            return False
        for rival in rivals:
            self._replace(rival, lesson.id)
        self._store.query("UPDATE lessons SET in_use = 1, replaced_by = NULL, tries = 0 WHERE id = ?", lesson.id)
        return True

    def forget(self, where: str, *values: Any) -> list[Lesson]:
        """Takes these wishes back. Returns the lessons that nobody else had asked for."""
        query = self._store.query
        query(f"DELETE FROM wishes WHERE lesson_id ISNULL AND {where}", *values)
        turn_ids = self._store.column(f"UPDATE wishes SET words = NULL WHERE {where} RETURNING turn_id", *values)
        self._store.drop_hints(turn_ids)
        unwanted = f"text NOTNULL AND NOT EXISTS ({STANDING})"
        gone = self._where(unwanted)
        query(f"UPDATE lessons SET text = NULL, marks = NULL, in_use = 0 WHERE {unwanted}")
        self._store.update_spoilt |= any(lesson.in_use for lesson in gone)  # the update may be teaching it
        return gone

    def undo(self, where: str, *values: Any) -> list[Lesson]:
        """`forget`, which also brings back what those lessons had replaced."""
        gone = self.forget(where, *values)
        ids = _ids(lesson for lesson in gone if lesson.in_use)
        for lesson in self._where(f"replaced_by IN {LISTED}", ids):
            if not self._rivals(lesson):
                self.use(lesson)
        return gone

    def erase(self, session_id: str) -> list[Lesson]:
        """`undo` for a deleted conversation, whose lessons also leave every stored prompt."""
        query = self._store.query
        gone = self.undo("session_id = ?", session_id)
        query("DELETE FROM wishes WHERE session_id = ?", session_id)
        unasked = "NOT EXISTS (SELECT 1 FROM wishes WHERE lesson_id = lessons.id)"
        for id_ in self._store.column(f"DELETE FROM lessons WHERE {unasked} RETURNING id"):
            self._store.drop_samples_with(id_)
            query("DELETE FROM holds WHERE lesson_id = ?", id_)
            self._store.update_spoilt = True
        return gone

    def set_tries(self, tries: int, *lessons: Lesson) -> None:
        self._store.query(f"UPDATE lessons SET tries = ? WHERE id IN {LISTED}", tries, _ids(lessons))

    def set_marks(self, lesson: Lesson, marks: str) -> None:
        self._store.query("UPDATE lessons SET marks = ? WHERE id = ? AND in_use", marks, lesson.id)

    def record_rehearsal(self, lessons: Sequence[Lesson], version: int, before: int) -> None:
        """`lessons` are all that the new version follows."""
        with self._store.transaction():
            self.mark_learned(lessons, version)
            for lesson in lessons:
                if not lesson.learned:
                    self._store.query("INSERT INTO rehearsals VALUES (?, ?, ?)", lesson.id, version, before)

    def mark_learned(self, lessons: Sequence[Lesson], version: int) -> None:
        sql = f"INSERT OR IGNORE INTO holds SELECT id, ? FROM lessons WHERE id IN {LISTED}"
        self._store.query(sql, version, _ids(lessons))

    def keep_versions(self, versions: list[int]) -> None:
        """Drops what is known of other versions. After a crash, a step's number is used again for other weights."""
        self._store.query(f"DELETE FROM holds WHERE version NOT IN {LISTED}", versions)
        self._store.query("DELETE FROM rehearsals WHERE version > ?", max(versions, default=0))

    def _where(self, where: str, *values: Any) -> list[Lesson]:
        learned = "EXISTS (SELECT 1 FROM holds WHERE lesson_id = id AND holds.version = ?)"
        columns = f"id, text, topic, version, in_use, replaced_by, tries, marks, {learned}"
        sql = f"SELECT {columns} FROM lessons WHERE text NOTNULL AND {where}"
        return [Lesson(*row) for row in self._store.query(sql, self._served(), *values)] if self.enabled else []

    def _rivals(self, lesson: Lesson) -> list[Lesson]:
        own = _claims(lesson)
        others = (one for one in self.all() if one.id != lesson.id)
        return [one for one in others if _same(one.text, lesson.text) or contradict(own, _claims(one))]

    def _replace(self, lesson: Lesson, by: int) -> None:
        self._store.query("UPDATE lessons SET in_use = 0, replaced_by = ? WHERE id = ?", by, lesson.id)


def _same(first: str, second: str) -> bool:
    return first.casefold().rstrip(".!") == second.casefold().rstrip(".!")


def _ids(lessons: Iterable[Lesson]) -> list[int]:
    return [lesson.id for lesson in lessons]


def _claims(lesson: Lesson) -> list[Claim]:
    """Only those on its topic: "Never suggest long walks" is not about the length of replies."""
    found = [claim for claim in claims(lesson.text) if claim.topic == lesson.topic]
    if lesson.topic == Topic.language and not found:  # it names a language that has no keyword
        return [Claim(Topic.language, "language", lesson.text, True)]
    return found
