"""Deletes a conversation from everything in the run folder that holds its text."""

import json

from claw.results.files import atomic_write, remove
from claw.results.folder import RunFolder
from claw.services.http.bodies import ApiError
from claw.sources.chat.store import Store


def delete_session(session_id: str, store: Store, folder: RunFolder) -> int:
    """Returns the number of turns deleted. The database comes last, so the request can be repeated after a crash."""
    ids = {row[0] for row in store.query("SELECT id FROM turns WHERE session_id = ?", session_id)}
    if not ids:
        raise ApiError(404, f"There is no conversation '{session_id}'. /turns lists them.")
    with atomic_write(folder.episodes_file) as draft:
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8") as file:
            others = (row for row in folder.episodes() if row["kind"] != "train" or row["task"] not in ids)
            file.writelines(json.dumps(row) + "\n" for row in others)
    remove(folder.path / "report.html")
    store.query("DELETE FROM turns WHERE session_id = ?", session_id)
    store.query("PRAGMA wal_checkpoint(TRUNCATE)")
    return len(ids)
