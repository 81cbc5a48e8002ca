"""The batch environment server. A route for one environment is a batch of one."""

import gc
import json
import logging
import signal
from contextlib import ExitStack, closing
from itertools import starmap
from typing import Any

from flask import Flask, Response, abort, jsonify, request
from pydantic_core import from_json

from claw.config.commands import ServerConfig
from claw.envs.base import Observation, Transition
from claw.envs.hosting import wire
from claw.envs.hosting.isolated import kind_of
from claw.envs.hosting.pool import EnvPool
from claw.envs.hosting.wire import EnvError
from claw.runtime.deadline import exit_if_frozen
from claw.runtime.http.access import check_address
from claw.runtime.http.apps import json_app
from claw.runtime.http.server import Server

log = logging.getLogger(__name__)

GC_EVERY = 50_000  # allocations. At Python's default of 700, the collector scans each batch many times


def create_app(pool: EnvPool) -> Flask:
    app = json_app(__name__, pool.config.limits)
    app.before_request(pool.expire)
    _add_batch_routes(app, pool)
    _add_single_routes(app, pool)

    @app.get("/health")
    def health() -> dict[str, Any]:
        live = [kind_of(slot.env) for slot in pool.slots.copy().values() if not slot.asleep]
        return {
            "status": "ok",
            "message": "claw's environment server is running",
            "registered_envs": sorted(pool.registry.kinds),
            "active_services": sorted(name for name, kind in pool.registry.kinds.items() if kind in live),
            "active_environments": len(live),
        }

    @app.errorhandler(EnvError)
    def fail(error: EnvError) -> tuple[Response, int]:
        return jsonify(_describe(error)), error.status

    return app


def _add_batch_routes(app: Flask, pool: EnvPool) -> None:
    @app.post("/environments")
    def create() -> dict[str, Any]:
        results = pool.create(_field("ids2configs", dict))
        errors = _errors(results)
        if errors and len(errors["errors"]) == len(results):
            raise next(iter(results.values()))
        return {"success": not errors} | errors

    @app.post("/batch/reset")
    def batch_reset() -> dict[str, Any]:
        results = pool.reset(_field("ids2seeds", dict))
        return _batch("results", results, lambda error: [{"obs_str": ""}, _describe(error)])

    @app.post("/batch/step")
    def batch_step() -> Response:
        replies = _field("ids2actions", dict)

        def entry(name: str, result: bytes | EnvError) -> bytes:
            if isinstance(result, EnvError):  # a placeholder, as in `_batch`
                ended = Transition(Observation(""), 0.0, True, info=_describe(result))
                result = json.dumps(wire.pack_step(ended, replies[name])).encode()
            return b"%s:%s" % (json.dumps(name).encode(), result)

        results = pool.step(replies, request.headers.get("Idempotency-Key"))
        errors = [f'"{key}":{json.dumps(found)}'.encode() for key, found in _errors(results).items()]
        entries = b'"results":{%s}' % b",".join(starmap(entry, results.items()))
        return Response(b"{%s}" % b",".join([entries, *errors]), mimetype="application/json")

    @app.post("/batch/reward")
    def batch_reward() -> dict[str, Any]:
        return _batch("rewards", pool.reward(_ids()), lambda _: 0.0)

    @app.post("/batch/system_prompt")
    def batch_system_prompt() -> dict[str, Any]:
        return _batch("system_prompts", pool.system_prompt(_ids()), lambda _: "")

    @app.post("/batch/close")
    def batch_close() -> dict[str, Any]:
        return {"status": "success"} | _errors(pool.close(_ids()))


def _add_single_routes(app: Flask, pool: EnvPool) -> None:
    @app.post("/reset/<name>")
    def reset(name: str) -> dict[str, Any]:
        seed = _body().get("seed") if request.get_data() else None
        return dict(zip(("observation", "info"), _only(pool.reset({name: seed})), strict=True))

    @app.post("/step/<name>")
    def step(name: str) -> dict[str, Any]:
        result = _only(pool.step({name: _field("action", str)}, request.headers.get("Idempotency-Key")))
        return dict(zip(("observation", "reward", "done", "info"), json.loads(result), strict=True))

    @app.get("/reward/<name>")
    def reward(name: str) -> dict[str, Any]:
        return {"reward": _only(pool.reward({name: None}))}

    @app.get("/system_prompt/<name>")
    def system_prompt(name: str) -> dict[str, Any]:
        return {"system_prompt": _only(pool.system_prompt({name: None}))}

    @app.delete("/close/<name>")
    def close(name: str) -> dict[str, Any]:
        _only(pool.close({name: None}))
        return {"status": "success"}


def _body() -> dict[str, Any]:
    try:
        body = from_json(request.get_data())
    except ValueError:
        body = None
    return body if isinstance(body, dict) else abort(400, "The body must be a JSON object.")


def _field(name: str, kind: type) -> Any:
    value = _body().get(name)
    wanted = {"dict": "an object", "list": "a list", "str": "a string"}[kind.__name__]
    return value if isinstance(value, kind) else abort(400, f"The body needs '{name}', {wanted}.")


def _ids() -> dict[str, None]:
    ids = _field("env_ids", list)
    if not all(isinstance(name, str | int) for name in ids):
        abort(400, "'env_ids' must hold strings.")
    return dict.fromkeys(map(str, ids))


def _only(results: dict[str, Any]) -> Any:
    (result,) = results.values()
    if isinstance(result, EnvError):
        raise result
    return result


def _batch(key: str, results: dict[str, Any], placeholder: Any) -> dict[str, Any]:
    """A failed environment gets a well-formed placeholder result, for clients that do not read `errors`."""
    filled = {name: placeholder(r) if isinstance(r, EnvError) else r for name, r in results.items()}
    return {key: filled} | _errors(results)


def _errors(results: dict[str, Any]) -> dict[str, Any]:
    """VAGEN's client reads only `error`."""
    errors = {name: _describe(result) for name, result in results.items() if isinstance(result, EnvError)}
    if not errors:
        return {}
    name, first = next(iter(errors.items()))
    return {"errors": errors, "error": f"{len(errors)} of {len(results)} failed. '{name}': {first['error']}"}


def _describe(error: EnvError) -> dict[str, Any]:
    return {"error": str(error), "cause": error.cause}


def serve(config: ServerConfig) -> None:
    check_address(config.host, "host")
    gc.set_threshold(GC_EVERY)
    pool = EnvPool(config)
    if config.exit_if_frozen:
        exit_if_frozen(config.timeout_s)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the environments release what they hold
    with ExitStack() as stack:
        stack.callback(pool.close_all)
        server = stack.enter_context(closing(Server(config.host, config.port, "port")))
        log.info("Serving %s at %s", ", ".join(sorted(pool.registry.kinds)), server.url)
        server.start(create_app(pool), config.limits.requests).join()
