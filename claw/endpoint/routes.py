"""The OpenAI routes: chat completions, streamed or not, and the list of models."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from flask import Flask, Response, jsonify
from werkzeug.exceptions import HTTPException

from claw.config.schema import EndpointLimits, SamplingConfig
from claw.endpoint.choice import Choice
from claw.endpoint.request import ChatRequest
from claw.endpoint.response import MODELS, ChatResponse
from claw.errors import ClawError, first_line
from claw.policy.policy import Policy
from claw.records import Message
from claw.services.calls import RefusedError
from claw.services.http.apps import ConcurrencyLimit, guarded_app, headers_of
from claw.services.http.bodies import ApiError, read_body

log = logging.getLogger(__name__)

ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


@dataclass
class RequestHooks:
    """How a source takes part in one request."""

    fields: dict[str, Any]  # added to the reply, and to each chunk
    record: Callable[[ChatResponse], None]  # called before the client has the end of the reply
    version: int | None = None  # the version that answers; None is the served one
    release: Callable[[], None] = lambda: None  # called last, even after an error
    candidates: int = 1  # to generate, of which `record` puts the best first
    show: Callable[[list[Message]], list[Message]] = list  # gives the messages that the model reads
    accept: Callable[[], None] = lambda: None  # called once it is sure that the request will not be refused


@dataclass
class Endpoint:
    """Serves a policy, and tells a source about each request through `on_request`."""

    policy: Policy
    sampling: SamplingConfig
    limits: EndpointLimits
    on_request: Callable[[ChatRequest], RequestHooks]  # called in Flask's context, even if then refused
    on_failure: Callable[[ClawError], None]  # of the engine, the reward or the disk

    def create_app(self, name: str, own_key: Callable[[], bool] = lambda: False) -> Flask:
        app, self._limit = guarded_app(name, self.limits, own_key), ConcurrencyLimit(self.limits.requests)
        app.post("/v1/chat/completions")(self._complete)
        app.get("/v1/models", endpoint="models")(lambda: {"object": "list", "data": list(map(self._model, MODELS))})
        app.get("/v1/models/<path:name>")(self._model)
        app.get("/healthz", endpoint="health")(lambda: {"ok": True})
        app.get("/health", endpoint="healthy")(lambda: {"status": "healthy"})
        app.register_error_handler(Exception, self._error_response)
        return app

    def _model(self, name: str) -> dict[str, Any]:
        context = self.policy.context_tokens
        return {"id": name, "object": "model", "created": 0, "owned_by": "claw", "max_model_len": context}

    def _complete(self) -> Response:
        with ExitStack() as on_refusal:
            self._limit.acquire()
            on_refusal.callback(self._limit.release)
            hooks = self.on_request(request := read_body(ChatRequest))
            on_refusal.callback(hooks.release)
            reply = ChatResponse(request, self.policy, self.sampling, hooks.show)
            hooks.accept()
            on_refusal.pop_all()
        head = {"id": reply.id, "created": reply.created, "model": request.model} | hooks.fields
        if request.stream:
            events: SimpleQueue[Any] = SimpleQueue()
            threading.Thread(target=self._generate_stream, args=[reply, hooks, events.put], daemon=True).start()
            lines = self._read_stream(head | {"object": "chat.completion.chunk"}, reply, events)
            response = Response(lines, mimetype="text/event-stream", headers={"Cache-Control": "no-cache"})
            response.call_on_close(lambda: setattr(reply, "disconnected", True))
            return response
        self._generate(reply, hooks, progress=lambda _: None)
        choices = [_part(reply, choice, choice.finish_reason(), message=choice.message()) for choice in reply.shown]
        return jsonify(head | {"object": "chat.completion", "choices": choices, "usage": reply.usage()})

    def _generate(self, reply: ChatResponse, hooks: RequestHooks, progress: Callable[[Choice], None]) -> None:
        try:
            reply.generate(progress, hooks.version, hooks.candidates)
            hooks.record(reply)
        finally:
            self._limit.release()
            hooks.release()

    def _generate_stream(self, reply: ChatResponse, hooks: RequestHooks, send: Callable[[Any], None]) -> None:
        """Sends chunks, and whether they are the last. Those go together, so that no keep-alive comes between."""

        def new_chunks(choice: Choice, final: bool) -> list[Any]:
            delta = choice.delta(final)
            return [{"choices": [_part(reply, choice, None, delta=delta)]}] if delta else []

        def progress(choice: Choice) -> None:
            if chunks := new_chunks(choice, final=False):
                send((chunks, False))

        last: list[Any] = []
        try:
            self._generate(reply, hooks, progress)
            for choice in reply.shown:
                last += new_chunks(choice, final=True)
                last.append({"choices": [_part(reply, choice, choice.finish_reason(), delta={})]})
            if reply.request.stream_options.get("include_usage"):
                last.append({"choices": [], "usage": reply.usage()})
        except Exception as error:
            last.append(self._as_api_error(error).body)
        send((last, True))

    def _read_stream(self, head: dict[str, Any], reply: ChatResponse, events: SimpleQueue[Any]) -> Iterator[str]:
        def chunk(index: int, **delta: str) -> dict[str, Any]:
            return {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}

        for index in range(reply.request.n):
            yield f"data: {json.dumps(head | chunk(index, role='assistant', content=''))}\n\n"
        ended = False
        while not ended:
            try:
                chunks, ended = events.get(timeout=self.limits.keep_alive_s)
            except Empty:
                chunks = [chunk(0)]  # some clients drop a silent stream, and do not count comments
            yield from (f"data: {json.dumps(one if 'error' in one else head | one)}\n\n" for one in chunks)
        yield "data: [DONE]\n\n"

    def _error_response(self, error: Exception) -> Response:
        refusal = self._as_api_error(error)
        response = jsonify(refusal.body)
        response.status_code = refusal.status
        if isinstance(error, HTTPException):
            response.headers.extend(headers_of(error))
        return response

    def _as_api_error(self, error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case HTTPException(code=413):
                return ApiError(413, f"The body is over {self.limits.body_bytes} bytes. Raise env.limits.body_bytes.")
            case HTTPException():
                return ApiError(status := error.code or 500, str(error.description), ERROR_CODES.get(status))
            case RefusedError():
                return ApiError(400, str(error))
            case ClawError():
                self.on_failure(error)
                return ApiError(503, first_line(error))
        log.error("A request failed.", exc_info=error)
        return ApiError(500, f"claw could not answer: {first_line(error)}")


def _part(reply: ChatResponse, choice: Choice, finish_reason: str | None, **content: Any) -> dict[str, Any]:
    logprobs = choice.new_logprobs() if reply.request.logprobs else None
    return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
