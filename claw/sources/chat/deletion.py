"""Deletes a conversation from everything in the run folder that holds its text.

A client that names no session leaves one conversation under several ids: by regenerating its first reply, or by going
on from a reply that two sessions have. So a session goes too if it holds no request that the deleted one did not make.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from claw.results.files import remove
from claw.results.folder import RunFolder
from claw.services.http.bodies import ApiError
from claw.sources.chat.database import LISTED, Row
from claw.sources.chat.recorder import TurnRecorder
from claw.sources.chat.store import Store
from claw.sources.chat.tombstones import Cause, Tombstones

COLUMNS = "id, session_id, turn, named, system_key, history_key, reply_key, side_key, earlier_keys, next_state"

Asked = set[tuple[str, str]]  # requests, each by its system key and its history key


def delete_session(session_id: str, recorder: TurnRecorder, folder: RunFolder) -> dict[str, Any]:
    """The database comes last, so the request can be repeated after a crash."""
    store, tombstones = recorder.store, Tombstones(recorder.store)
    with store.transaction():
        own = _turns(store, [session_id])
        known = (
            own or tombstones.has_session(session_id) or any(one.session == session_id for one in recorder.under_way)
        )
        if not known:
            raise ApiError(404, f"There is no conversation '{session_id}'. /turns lists them.")
        asked = _asked([row for row in own if not row["named"]])
        repeats, _ = _look_alikes(store, session_id, asked)
    _delete_episodes(folder, {row["id"] for row in _turns(store, [session_id, *repeats])})
    with store.transaction():
        repeats, look_alikes = _look_alikes(store, session_id, asked)  # one may have gone on meanwhile
        sessions = [session_id, *repeats]
        for exchange in recorder.under_way:
            if exchange.session == session_id:
                exchange.deleted = Cause.asked
            elif exchange.unnamed_request in asked:
                exchange.deleted = Cause.look_alike
        for row in (rows := _turns(store, sessions)):
            cause = Cause.asked if row["session_id"] == session_id else Cause.look_alike
            if reply_key := row["reply_key"] or row["side_key"]:
                tombstones.add_turn(cause, row["system_key"], row["history_key"], reply_key)
        recorder.responses.forget(sessions)
        for repeat in repeats:
            tombstones.add_session(repeat)
        lessons = recorder.lessons.remove_where(f"session_id IN {LISTED}", json.dumps(sessions))
        store.query(f"DELETE FROM turns WHERE session_id IN {LISTED}", json.dumps(sessions))
        store.samples.forget_unused()
        if folder.pictures.folder.exists():
            folder.pictures.keep_only(store.samples.pictures_needed() | _recorded_pictures(folder))
    store.erase_traces()
    return {"deleted_turns": len(rows), "deleted_lessons": len(lessons), "look_alikes": look_alikes}


def _look_alikes(store: Store, session_id: str, asked: Asked) -> tuple[list[str], list[str]]:
    """The sessions that only repeat these requests, and those that share one and may be somebody else's."""
    sql = f"SELECT DISTINCT session_id FROM turns WHERE history_key IN {LISTED} AND NOT named AND session_id != ?"
    found = [row[0] for row in store.query(sql, json.dumps([key for _, key in asked]), session_id)]
    sessions = defaultdict(list)
    for row in _turns(store, found):
        sessions[row["session_id"]].append(row)
    sharing = {name: rows for name, rows in sessions.items() if _asked(rows) & asked}
    distinct = {name: rows for name, rows in sharing.items() if not _only_repeats(rows, asked)}
    # A session that began mid-conversation may have come from any of these, so they are its text too.
    origins = set[tuple[str, str]]().union(*(_earlier(rows) for rows in distinct.values()))
    repeats = [name for name, rows in sharing.items() if name not in distinct and not _asked(rows) <= origins]
    return repeats, sorted(sharing.keys() - repeats)


def _only_repeats(rows: Sequence[Row], asked: Asked) -> bool:
    last = max(row["turn"] for row in rows)
    went_on = any(row["turn"] == last and row["next_state"] for row in rows)  # its next reply is not stored yet
    comparable = all(row["system_key"] and not row["named"] for row in rows)  # format 1 has no system keys
    return _asked(rows) <= asked and comparable and not went_on


def _asked(rows: Sequence[Row]) -> Asked:
    return {(row["system_key"], row["history_key"]) for row in rows} | _earlier(rows)


def _earlier(rows: Sequence[Row]) -> Asked:
    return {(row["system_key"], key) for row in rows for key in json.loads(row["earlier_keys"])}


def _turns(store: Store, sessions: Sequence[str]) -> list[Row]:
    return store.query(f"SELECT {COLUMNS} FROM turns WHERE session_id IN {LISTED}", json.dumps(sessions))


def _recorded_pictures(folder: RunFolder) -> set[str]:
    messages = (message for row in folder.episodes() for turn in row["turns"] for message in turn["messages"])
    return {mark for message in messages for mark in message.get("pictures", ())}


def _delete_episodes(folder: RunFolder, turn_ids: Collection[int]) -> None:
    """Rehearsals go too, since their replies may quote a lesson."""

    def stays(row: dict[str, Any]) -> bool:
        rehearsed = any(turn.get("demonstrated") for turn in row["turns"])
        return row["kind"] != "train" or not (rehearsed or row["task"] in turn_ids)

    folder.episode_log.keep_only(stays)
    remove(folder.path / "report.html")
