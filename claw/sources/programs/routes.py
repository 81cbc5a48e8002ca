"""Episodes over HTTP, in the shapes of AgentJet's swarm server."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn

from flask import Flask, Response, g, request
from pydantic import BaseModel, Field

from claw.records import Failure
from claw.services.http.bodies import ApiError, read_body
from claw.sources.programs.results import read_result
from claw.sources.programs.rounds import OpenRound
from claw.sources.programs.sessions import Sessions

# AgentJet's client reads these two sentences, to know how long to wait.
NONE_FREE, TRAINING = "No available episodes to claim.", "Engine is syncing weights."
CLAIM_WAIT_S = 1.0


class ClaimRequest(BaseModel):
    client_uuid: str = ""
    episode_type: Literal["train", "eval"] = "train"
    discard_episode_timeout: float | None = Field(None, gt=0)


class EpisodeId(BaseModel):
    episode_uuid: str


class EndRequest(EpisodeId):
    task_id: str | int = ""
    workflow_output: dict[str, Any]


def admit_call(sessions: Sessions) -> bool:
    """A model call is admitted by its episode's key. Returns whether the request is one."""
    if request.path.startswith("/v1/"):
        g.session = sessions.session()
    return "session" in g


def add_episode_routes(app: Flask, sessions: Sessions, idle_s: float, current_step: Callable[[], int | None]) -> None:
    @app.after_request
    def note_refused_call(response: Response) -> Response:
        if "session" in g and request.path == "/v1/chat/completions":
            g.session.refusal = None
            if response.status_code != 200:
                error = response.get_json()["error"]
                cause = "context_overflow" if error["code"] == "context_length_exceeded" else "call_refused"
                g.session.refusal = Failure(cause, f"Its last model call was refused: {error['message']}")
        return response

    @app.post("/claim_episode")
    def claim() -> dict[str, Any]:
        asked = read_body(ClaimRequest)
        session = sessions.begin(asked.episode_type == "eval", asked.discard_episode_timeout or idle_s, CLAIM_WAIT_S)
        return {
            "success": session is not None,
            "client_uuid": asked.client_uuid,
            "episode_uuid": session.id if session else "",
            "openai_base_url": f"{request.host_url}v1" if session else "",
            "openai_api_key": session.key if session else "",
            "fail_cause": "" if session else NONE_FREE if sessions.rounds else TRAINING,
            "task": session and session.assignment.task,
            "episode_type": session and ("eval" if session.assignment.evaluation else "train"),
        }

    @app.post("/end_episode")
    def end() -> dict[str, Any]:
        ended = read_body(EndRequest)
        if ended.task_id == "" and isinstance(sessions.round_of(ended.episode_uuid), OpenRound):
            raise ApiError(400, "Give a task_id: episodes with the same one are compared.", "invalid_value", "task_id")
        failure = sessions.end(ended.episode_uuid, read_result(ended.workflow_output), str(ended.task_id))
        return {"success": failure is None, "fail_cause": failure.detail if failure else ""}

    @app.post("/abort_episode")
    def abort() -> dict[str, Any]:
        sessions.end(read_body(EpisodeId).episode_uuid, Failure("aborted", "The program gave it up."))
        return {"success": True}

    @app.post("/can_continue_episode")
    def can_continue() -> dict[str, Any]:
        return {"can_continue": sessions.round_of(read_body(EpisodeId).episode_uuid) is not None}

    @app.get("/get_engine_status")
    def status() -> dict[str, Any]:
        step = current_step()
        state = "ROLLING" if sessions.rounds else "BOOTING" if step is None else "WEIGHT_SYNCING"
        return {"engine_status": f"ENGINE.{state}", "engine_status_detail": None, "global_step": step or 0}

    @app.post("/<any(sync_train_config, start_engine, stop_engine):route>")
    def not_offered(route: str) -> NoReturn:
        raise ApiError(400, f"There is no /{route}. A run is configured, started and stopped on its command line.")
