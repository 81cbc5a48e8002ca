"""A stand-in for W&B's server, with just enough of its GraphQL and its file stream for the real client."""

import gzip
import json
import threading

from flask import Flask, request

ANSWERS = {  # one answer to every query. The client reads only the fields that it asked for
    "viewer": {"id": "1", "entity": "team", "username": "user"},
    "serverInfo": {"features": []},
    "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
}


def stand_in():
    """The app keeps the `runs` and `rows` that it gets. Once `stalled` is set, it takes no more rows."""
    app = Flask(__name__)
    app.runs, app.rows, app.keys, app.stalled = [], [], set(), threading.Event()

    def body():
        data = request.get_data()
        return json.loads(gzip.decompress(data) if request.content_encoding == "gzip" else data)

    @app.post("/graphql")
    def graphql():
        asked = body()
        app.keys.add(request.authorization.password)
        if "upsertBucket" not in asked["query"]:
            return {"data": ANSWERS}
        app.runs.append(run := asked["variables"])
        project = {"id": "1", "name": "claw", "entity": {"id": "1", "name": "team"}}
        bucket = {"id": "1", "name": run["name"], "displayName": "run", "project": project}
        return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}

    @app.post("/files/<path:_>")
    def file_stream(_):
        if app.stalled.is_set():
            return {}, 503
        app.rows += map(json.loads, (body().get("files") or {}).get("wandb-history.jsonl", {}).get("content", ()))
        return {"exitcode": None, "limits": {}}

    return app
