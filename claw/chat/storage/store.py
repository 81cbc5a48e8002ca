"""Every turn and update of a chat. A turn goes from waiting to judged to trained, or at any point to skipped.

An update claims its turns by writing its step on them. They count as trained once that step's checkpoint is on disk.
A restart goes back to the newest checkpoint and releases all later claims, so each turn is in the weights once.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from claw.chat.storage.database import LISTED, Database, Row
from claw.chat.storage.samples import Samples
from claw.records import ClientCall, Completion, Ending, Episode, Group, Message, Metrics, Prompt, Turn

# Late feedback reopens turns that were skipped for these reasons.
REVIVABLE = "reason IN ('doubtful_link', 'expired', 'session_done', 'no_signal', 'judge_failed', 'lesson')"
OPEN = f"(sample NOTNULL AND (state != 'skipped' AND step ISNULL OR state = 'skipped' AND {REVIVABLE}))"
WORDLESS = "judged_by = 'user' AND verdict < 0 AND hint ISNULL AND score ISNULL AND state = 'judged'"
UNCLAIMED = "state = 'judged' AND step ISNULL"
# Words that become a lesson are learned as one. An update from them too could weaken it, and would outlast Forget.
WISHED = "judged_by = 'reward' AND score ISNULL AND id IN (SELECT turn_id FROM wishes WHERE turn_id NOTNULL AND {})"
NO_ROOM = "SELECT id FROM lessons WHERE text NOTNULL AND NOT in_use AND replaced_by ISNULL"
ADOPTED = f"lesson_id NOTNULL AND lesson_id NOT IN ({NO_ROOM})"
LINKING = "id, session_id, turn, request, history_key, system_key, side_key, next_state"
SHOWN = (
    "session_id, turn, completion_id, choice, created, version, request, reply, cut_off, next_state, next_role, "
    f"score, verdict, votes, hint, judged_by, state, reason, step, {OPEN} AS open"
)
QUEUED = "id, completion_id, created_step, version, score, measures, verdict, votes, hint, hints"
MAX_CRASHES = 3
CANDIDATES = 256  # the newest turns with one reply that a link may go to


class Store(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.samples = Samples(self, path.parent)
        self.update_spoilt = False  # whether the update under way learns from something that has been deleted

    def add(self, turn: Turn, measures: Metrics, /, **fields: Any) -> None:
        fields |= {"created": time.time(), "version": turn.completion.version}
        state = "waiting"
        if turn.reward is not None:  # a candidate has been judged already
            fields |= {"score": turn.reward, "measures": measures, "judged_by": "reward"}
            fields |= {"verdict": turn.verdict, "hint": turn.hint}
            state = "judged"
        fields |= {"state": "skipped" if turn.skipped else state, "reason": turn.skipped}
        with self.transaction():
            fields["sample"] = self.samples.pack(turn) if turn.skipped is None else None
            names, places = ", ".join(fields), ", ".join("?" * len(fields))
            self.query(f"INSERT INTO turns ({names}) VALUES ({places})", *fields.values())

    def with_reply(self, reply_key: str, session_id: str | None) -> list[Row]:
        """Returns the turns that have this reply, newest first."""
        where = "(reply_key = ?1 OR side_key = ?1) AND (?2 IS NULL OR session_id = ?2)"
        sql = f"SELECT {LINKING} FROM turns WHERE {where} ORDER BY id DESC LIMIT ?3"
        return self.query(sql, reply_key, session_id, CANDIDATES)

    def last_exchange(self, session_id: str) -> list[Row]:
        """The choices of the session's newest completion that can be linked to."""
        newest = "SELECT completion_id FROM turns WHERE session_id = ? AND reply_key NOTNULL ORDER BY id DESC LIMIT 1"
        sql = f"SELECT {LINKING} FROM turns WHERE completion_id = ({newest}) AND reply_key NOTNULL"
        return self.query(sql, session_id)

    def last_turn(self, session_id: str) -> int:
        return self.value("SELECT coalesce(max(turn), 0) FROM turns WHERE session_id = ?", session_id)

    def copy_one(self, ids: list[int], messages: list[Message], session_id: str) -> Row | None:
        """Begins a session with one of these turns, if any can be trained on and holds no text but `messages`."""
        sql = f"SELECT id, sample FROM turns WHERE id IN {LISTED} AND sample NOTNULL AND score ISNULL ORDER BY id DESC"
        own = (id_ for id_, sample in self.query(sql, ids) if self.samples.holds_only(sample, messages))
        same = "version, created_step, request, reply, cut_off, history_key, system_key, reply_key, lessons, sample"
        sql = (
            f"INSERT INTO turns (session_id, completion_id, created, turn, choice, state, {same}) "
            f"SELECT ?, ?, ?, 1, 0, 'waiting', {same} FROM turns WHERE id = ? RETURNING {LINKING}"
        )
        return next(iter(self.query(sql, session_id, f"copy-{session_id}", time.time(), next(own, None))), None)

    def link(self, id_: int, next_state: str, role: str, own_thumb: bool) -> bool:
        """Stores what followed a reply, and returns whether it could.

        If the user edits that message before the turn is trained on, the turn is judged anew. A verdict of their own is
        kept, unless it came from a thumb in the old message, which `own_thumb` says.
        """
        from_next_state = f"next_state NOTNULL AND score ISNULL AND (judged_by = 'reward' OR ?) AND {OPEN}"
        unjudged = "verdict = NULL, votes = '[]', hint = NULL, hints = '[]', judged_by = NULL"
        self.query(f"UPDATE turns SET {unjudged} WHERE id = ? AND {from_next_state}", id_, own_thumb)
        changeable = f"(next_state ISNULL OR {OPEN})"
        sql = f"UPDATE turns SET next_state = ?, next_role = ? WHERE id = ? AND {changeable} RETURNING id"
        linked = bool(self.query(sql, next_state, role, id_))
        if linked:
            sql = f"UPDATE turns SET state = 'waiting', reason = NULL WHERE id = ? AND judged_by ISNULL AND {OPEN}"
            self.query(sql, id_)
            if role == "user":  # after a 👎 with no words, the judge says whether these are its words or a new topic
                self.query(f"UPDATE turns SET state = 'waiting' WHERE id = ? AND {WORDLESS} AND {OPEN}", id_)
        return linked

    def skip_waiting(self, reason: str, where: str, *values: Any) -> None:
        """Skips turns that still wait for a next state."""
        waiting = "state = 'waiting' AND next_state ISNULL"
        self.query(f"UPDATE turns SET state = 'skipped', reason = ? WHERE {waiting} AND {where}", reason, *values)

    def unjudged(self, limit: int) -> list[Group]:
        """Turns that have a next state, without any verdict of the user's."""
        # Of two columns with one name, a row gives the first.
        sql = "SELECT NULL AS verdict, * FROM turns WHERE state = 'waiting' AND next_state NOTNULL ORDER BY id LIMIT ?"
        return self._groups(sql, limit)

    def judge(self, id_: int, turn: Turn, measures: Metrics) -> None:
        """Stores the judge's result. A user's verdict is kept, and gets the judge's hint only if the two agree."""
        unchanged = "id = ? AND next_state = ? AND state = 'waiting'"  # the user may have edited their message since
        self.query(
            "UPDATE turns SET hint = CASE verdict WHEN ? THEN ? END, hints = ?, state = 'judged' "
            f"WHERE {unchanged} AND judged_by = 'user'",
            *(turn.verdict, turn.hint, list(turn.hints), id_, turn.next_state),
        )
        self.query(
            "UPDATE turns SET verdict = ?, votes = ?, hint = ?, hints = ?, measures = ?, judged_by = ?, state = ?, "
            f"reason = ? WHERE {unchanged}",
            *(turn.verdict, turn.votes, turn.hint, list(turn.hints), measures),
            *((None, "skipped", turn.skipped) if turn.skipped else ("reward", "judged", None)),
            *(id_, turn.next_state),
        )

    def set_user_verdict(self, id_: int, verdict: int, hint: str | None) -> bool:
        """Returns whether the turn could still be changed.

        Changing to a good or neutral verdict takes the hint out of use. `kept_hint` restores it if a bad one follows.
        """
        sql = (
            "UPDATE turns SET verdict = ?1, kept_hint = coalesce(?2, hint, kept_hint), "
            "hint = coalesce(?2, CASE WHEN ?1 < 0 THEN coalesce(hint, kept_hint) WHEN verdict = ?1 THEN hint END), "
            f"judged_by = 'user', state = 'judged', reason = NULL, step = NULL WHERE id = ?3 AND {OPEN} RETURNING id"
        )
        return bool(self.query(sql, verdict, hint, id_))

    def skip_lessons(self) -> None:
        """Skips the turns whose only feedback has become a lesson."""
        wished = WISHED.format(ADOPTED)
        self.query(f"UPDATE turns SET state = 'skipped', reason = 'lesson' WHERE {UNCLAIMED} AND {wished}")

    def queue(self) -> list[Group]:
        """The judged turns that an update may claim, oldest first. Their messages and ids are not read."""
        wished = WISHED.format(f"(lesson_id ISNULL OR {ADOPTED})")
        return self._groups(f"SELECT {QUEUED} FROM turns WHERE {UNCLAIMED} AND NOT ({wished})")

    def drop_hints(self, ids: list[int]) -> None:
        """For turns whose words were taken back. A thumb's verdict still counts."""
        sql = f"UPDATE turns SET hint = NULL, kept_hint = NULL, hints = '[]' WHERE id IN {LISTED} AND step ISNULL"
        self.query(sql, ids)

    def skip(self, id_: int, reason: str) -> None:
        self.query("UPDATE turns SET state = 'skipped', reason = ? WHERE id = ?", reason, id_)

    def claim(self, ids: list[int], step: int) -> list[Group]:
        return self._groups(f"UPDATE turns SET step = ? WHERE id IN {LISTED} RETURNING *", step, ids)

    def release(self, step: int) -> None:
        """Queues the turns of this update and later ones again. One with no sample had a lesson that was deleted."""
        with self.transaction():
            lost = "state = 'skipped', reason = 'lesson_removed', step = NULL"
            self.query(f"UPDATE turns SET {lost} WHERE step >= ? AND state = 'judged' AND sample ISNULL", step)
            released = "state = 'judged', reason = NULL, step = NULL"
            self.query(f"UPDATE turns SET {released} WHERE step >= ? AND sample NOTNULL", step)

    def record_update(self, step: int, version: int, outcome: str, detail: str, turns: dict[int, Turn]) -> None:
        with self.transaction():
            self.query("INSERT INTO updates VALUES (?, ?, ?, ?, ?)", step, version, time.time(), outcome, detail)
            for id_, turn in turns.items():
                self.query("UPDATE turns SET reason = ? WHERE id = ?", turn.skipped, id_)

    def commit_step(self, step: int) -> int:
        """`step` is the newest on disk. Returns the version that it serves."""
        with self.transaction():
            self.query("DELETE FROM updates WHERE step > ?", step)
            self.release(step + 1)
            fate = "CASE WHEN reason ISNULL THEN 'trained' ELSE 'skipped' END"
            self.query(f"UPDATE turns SET state = {fate} WHERE state = 'judged' AND step NOTNULL")
            return self.value("SELECT version FROM updates ORDER BY step DESC LIMIT 1")

    def skip_crashing_batch(self, step: int) -> bool:
        """Called at start-up. Skips a batch that has crashed the run MAX_CRASHES times, and returns whether it did."""
        claimed = "state = 'judged' AND step > ?"
        crashed = self.value(f"SELECT count(*) > 0 FROM turns WHERE {claimed}", step)
        crashed_at, earlier = self.note("crashes", [None, 0])
        count = crashed + (earlier if crashed_at == step else 0)
        self.set_note("crashes", [step, count])
        sql = f"UPDATE turns SET state = 'skipped', reason = 'update_failed', step = NULL WHERE {claimed} RETURNING id"
        return count >= MAX_CRASHES and bool(self.query(sql, step))

    def drop_samples(self, trained_before: int, written_before: int) -> None:
        """Frees the stored prompts and ids of turns that no restart or late feedback can bring into training."""
        over = "step < ? OR state = 'skipped' AND step ISNULL AND created_step < ?"
        self._drop_samples(f"sample NOTNULL AND ({over})", trained_before, written_before)

    def drop_samples_with(self, lesson_id: int) -> None:
        """Their prompts hold the lesson's text."""
        saw_it = "sample NOTNULL AND ? IN (SELECT value FROM json_each(lessons))"
        untrained = "state != 'skipped' AND step ISNULL"
        skipped = "state = 'skipped', reason = 'lesson_removed'"
        self.query(f"UPDATE turns SET {skipped} WHERE {saw_it} AND {untrained}", lesson_id)
        self._drop_samples(saw_it, lesson_id)

    def counts(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"received": 0, "waiting": 0, "judged": 0, "trained": 0, "skipped": {}}
        for state, reason, count in self.query("SELECT state, reason, count(*) FROM turns GROUP BY state, reason"):
            counts["received"] += count
            if state == "skipped":
                counts["skipped"][reason] = count
            else:
                counts[state] += count
        return counts

    def shown(self, newest: int = -1, session_id: str | None = None) -> list[dict[str, Any]]:
        where = "?2 ISNULL" if session_id is None else "session_id = ?2"
        rows = self.query(f"SELECT {SHOWN} FROM turns WHERE {where} ORDER BY id DESC LIMIT ?1", newest, session_id)
        return list(map(shown_turn, reversed(rows)))

    def requests(self, newest: int) -> list[dict[str, Any]]:
        columns = "completion_id AS request_id, completion_id AS task_id, request AS query"
        sql = f"SELECT {columns} FROM turns WHERE choice = 0 AND request != '' ORDER BY id DESC LIMIT ?"
        return list(map(dict, reversed(self.query(sql, newest))))

    def updates(self, steps: Iterable[int]) -> list[dict[str, Any]]:
        """Returns these updates, each with the counts of good and bad verdicts on its version's replies."""
        count = "SELECT count(*) FROM turns WHERE turns.version = updates.step AND verdict ="
        sql = f"SELECT *, ({count} 1) AS good, ({count} -1) AS bad FROM updates WHERE step IN {LISTED} ORDER BY step"
        return list(map(dict, self.query(sql, list(steps))))

    def _groups(self, sql: str, *values: Any) -> list[Group]:
        with self.lock:
            return _grouped(self.query(sql, *values), self.samples)

    def _drop_samples(self, where: str, *values: Any) -> None:
        with self.transaction():
            if self.query(f"UPDATE turns SET sample = NULL WHERE {where} RETURNING id", *values):
                self.samples.forget_unused()


def shown_turn(row: Row) -> dict[str, Any]:
    return dict(row) | {"votes": json.loads(row["votes"]), "open": bool(row["open"])}


def _grouped(rows: Iterable[Row], samples: Samples) -> list[Group]:
    """A turn is an episode whose task is its id. Candidates for one reply make a group, and other turns stand alone."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["id"]):
        turn = _unpack(dict(row), samples)
        key, outcome = row["completion_id"], row["score"]
        if outcome is None:
            key, outcome = row["id"], turn.verdict or 0
        episode = Episode(row["id"], [turn], Ending.DONE, turn.verdict == 1, outcome, None, json.loads(row["measures"]))
        groups[key].append(episode)
    for episodes in groups.values():
        worst = min(episode.outcome or 0.0 for episode in episodes)
        for episode in episodes:
            if episode.turns[0].verdict == -1:  # the user outranks the scorer
                episode.outcome = worst
    return list(map(Group, groups.values()))


def _unpack(row: dict[str, Any], samples: Samples) -> Turn:
    turn = Turn([], Prompt(()), Completion((), (), 1.0, row["version"], "stop"), "")
    turn.client = ClientCall(served_step=row["created_step"])
    turn.reward, turn.verdict, turn.hint = row["score"] or 0.0, row["verdict"], row["hint"]
    turn.votes, turn.hints = json.loads(row["votes"]), json.loads(row["hints"])
    turn.feedback.checked = row["verdict"] is not None  # or nothing has said whether it succeeded
    if "sample" not in row:
        return turn
    said = {name: row[name] for name in ("reply", "next_state", "next_role")}
    turn.client = replace(turn.client, user_text=row["request"])
    return samples.unpack(row["sample"], replace(turn, **said))
