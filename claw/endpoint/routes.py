"""The model's routes. Whatever its format, a request takes one path, streamed or not."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from flask import Flask, Response, g, jsonify, request
from werkzeug.exceptions import HTTPException

from claw.config.schema import EndpointLimits, SamplingConfig
from claw.endpoint.apis.api import Api
from claw.endpoint.apis.chat import ChatCompletions
from claw.endpoint.apis.messages import CountedMessages, Messages
from claw.endpoint.apis.responses import Responses
from claw.endpoint.choice import DecodedChoice
from claw.endpoint.request import ChatRequest, TooLongError
from claw.endpoint.response import MODELS, ChatResponse, RequestHooks
from claw.endpoint.response_history import ResponseHistory
from claw.engines.policy import Policy
from claw.errors import ClawError, first_line
from claw.markup import Json
from claw.runtime.calls import RefusedError
from claw.runtime.http.apps import ConcurrencyLimit, guarded_app, headers_of
from claw.runtime.http.bodies import ApiError

log = logging.getLogger(__name__)

APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


@dataclass
class Endpoint:
    """Serves a policy, and tells a source about each request through `on_request`."""

    policy: Policy
    sampling: SamplingConfig
    limits: EndpointLimits
    on_request: Callable[[ChatRequest], RequestHooks]  # called in Flask's context, even if then refused
    on_failure: Callable[[ClawError], None]  # of the engine, the reward or the disk
    responses: ResponseHistory = field(default_factory=ResponseHistory)

    def create_app(self, name: str, own_key: Callable[[], bool] = lambda: False) -> Flask:
        app = guarded_app(name, self.limits, own_key)
        self._limit = ConcurrencyLimit(self.limits.requests)
        for route, kind in APIS.items():
            app.post(route, endpoint=route)(partial(self._answer, kind))
        app.post("/v1/messages/count_tokens")(self._count_tokens)
        app.post("/v1/completions")(_no_completions)
        app.get("/v1/models", endpoint="models")(lambda: {"object": "list", "data": list(map(self._model, MODELS))})
        app.get("/v1/models/<path:name>")(self._model)
        app.get("/healthz", endpoint="health")(lambda: {"ok": True})
        app.get("/health", endpoint="healthy")(lambda: {"status": "healthy"})
        app.register_error_handler(Exception, self._error_response)
        return app

    def _model(self, name: str) -> dict[str, Any]:
        context = self.policy.context_tokens
        return {"id": name, "object": "model", "created": 0, "owned_by": "claw", "max_model_len": context}

    def _answer(self, kind: type[Api]) -> Response:
        with ExitStack() as on_refusal:
            self._limit.acquire()
            on_refusal.callback(self._limit.release)
            api = kind(self.responses)
            hooks = self.on_request(api.request)
            on_refusal.callback(hooks.release)
            api.reply = ChatResponse(api.request, self.policy, self.sampling, hooks)
            hooks.accept()
            on_refusal.pop_all()
        api.fields = hooks.fields
        api.reply.client_left = request.environ.get("waitress.client_disconnected", lambda: False)
        if not api.request.stream:
            self._generate(api, hooks, progress=lambda _: None)
            return jsonify(api.whole())
        events: SimpleQueue[tuple[list[Json], bool]] = SimpleQueue()
        events.put((api.opening(), False))
        threading.Thread(target=self._generate_stream, args=[api, hooks, events.put], daemon=True).start()
        response = Response(self._read_stream(api, events), mimetype="text/event-stream")
        response.headers["Cache-Control"] = "no-cache"
        response.call_on_close(lambda: setattr(api.reply, "client_left", lambda: True))
        return response

    def _count_tokens(self) -> Json:
        asked = CountedMessages(self.responses).request
        hooks = self.on_request(asked)
        try:
            reply = ChatResponse(asked, self.policy, self.sampling, replace(hooks, overflow_reply=None, prefill=""))
            return {"input_tokens": len(reply.prompt.ids)}
        except TooLongError as error:
            if error.tokens is None:
                raise
            return {"input_tokens": error.tokens}
        finally:
            hooks.release()

    def _generate(self, api: Api, hooks: RequestHooks, progress: Callable[[DecodedChoice], None]) -> None:
        try:
            api.reply.generate(progress)
            hooks.record(api.reply)
            api.remember()
        finally:
            self._limit.release()
            hooks.release()

    def _generate_stream(self, api: Api, hooks: RequestHooks, send: Callable[[Any], None]) -> None:
        """Sends pairs: some events, and whether they end the stream. So no keep-alive can follow the last event."""

        def progress(choice: DecodedChoice) -> None:
            new = api.progress(choice)
            if new:
                send((new, False))

        try:
            self._generate(api, hooks, progress)
            send((api.closing(), True))
        except Exception as error:
            send(([api.failure(self._as_api_error(error))], True))

    def _read_stream(self, api: Api, events: SimpleQueue[tuple[list[Json], bool]]) -> Iterator[str]:
        ended = False
        while not ended:
            try:
                some, ended = events.get(timeout=self.limits.keep_alive_s)
            except Empty:
                some = [api.keep_alive()]
            yield from map(api.frame, some)
        yield api.end_of_stream

    def _error_response(self, error: Exception) -> Response:
        g.refusal = refusal = self._as_api_error(error)
        kind = Messages if request.path.startswith("/v1/messages") else Api
        response = jsonify(kind.error_body(refusal))
        response.status_code = refusal.status
        if isinstance(error, HTTPException):
            response.headers.extend(headers_of(error))
        return response

    def _as_api_error(self, error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case HTTPException(code=413):
                remedy = "Raise limits.body_bytes, which a run has under env."
                return ApiError(413, f"The body is over {self.limits.body_bytes} bytes. {remedy}")
            case HTTPException():
                status = error.code or 500
                return ApiError(status, str(error.description), ERROR_CODES.get(status))
            case RefusedError():
                return ApiError(400, str(error))
            case ClawError():
                self.on_failure(error)
                return ApiError(503, first_line(error))
        log.error("A request failed.", exc_info=error)
        return ApiError(500, f"claw could not answer: {first_line(error)}")


def _no_completions() -> NoReturn:
    raise ApiError(404, "claw trains on conversations, so it has no /v1/completions. Use /v1/chat/completions.")
