"""The servers' routes, over HTTP."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
from flask import Flask

import chatting
import tiny
from bench.growth.scene import Scene
from claw.cli import COMMANDS
from claw.commands.build import build
from claw.config.commands import RewardServerConfig, ServerConfig
from claw.config.compose import compose
from claw.envs.hosting import server as env_server
from claw.envs.hosting.pool import EnvPool
from claw.rewards.models import server as reward_server
from claw.rewards.models.backends import ModelBackend
from claw.runtime.http.server import Server

CALLS = 20  # of a route whose job stays the same while the server holds more


@contextmanager
def _serving(app: Flask) -> Iterator[httpx.Client]:
    with closing(Server("127.0.0.1", 0, "port")) as server:
        server.start(app, 8)
        with httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http:
            yield http


def environments(scene: Scene) -> None:
    """The job is the number of boards."""
    names = [f"board{number}" for number in range(scene.size)]
    with _serving(env_server.create_app(EnvPool(ServerConfig()))) as http:
        request = partial(scene.request, http)
        request("POST /environments", ids2configs={name: {"env_name": "sokoban"} for name in names})
        request("POST /batch/reset", ids2seeds={name: seed for seed, name in enumerate(names)})
        request("POST /batch/step", ids2actions=dict.fromkeys(names, "up"))
        request("POST /batch/reward", env_ids=names)
        request("POST /batch/system_prompt", env_ids=names)
        for name in names[:CALLS]:
            request("GET /health")
            request("POST /reset/ID", name, seed=1)
            request("POST /step/ID", name, action="up")
            request("GET /reward/ID", name)
            request("GET /system_prompt/ID", name)
            request("DELETE /close/ID", name)
        request("POST /batch/close", env_ids=names[CALLS:])


def reward_model(scene: Scene) -> None:
    """The job is the number of states."""
    model = ModelBackend(str(tiny.make_classifier(Path("classifier").absolute())), "cpu")
    config = RewardServerConfig(max_states=scene.size)
    with _serving(reward_server.create_app(model, config)) as http:
        states = [[chatting.user(f"Push box {number}"), chatting.assistant("left")] for number in range(scene.size)]
        scene.request(http, "POST /score_batch", states=states)


def chat(scene: Scene) -> None:
    """The job is the number of stored conversations, or of messages in one request."""
    arguments = [*chatting.chat_arguments(scene.model, "chat"), *chatting.BY_WORDS, "model.context_tokens=32768"]
    with closing(chatting.Running(arguments)) as running:
        request = partial(scene.request, running.http)
        request("POST /pause")
        for number in range(scene.size):
            asked = [chatting.user(f"Push box {number}")]
            request("POST /v1/chat/completions", messages=asked, max_tokens=1, session_id=f"s{number}")
        pairs = ((chatting.user(f"Box {number}"), chatting.assistant("left")) for number in range(scene.size // 20))
        history = [*(message for pair in pairs for message in pair), chatting.user("Go on")]
        request("POST /v1/messages", messages=history, max_tokens=1, model="policy")
        request("POST /v1/messages/count_tokens", messages=history, model="policy")
        request("POST /v1/responses", input=history, max_output_tokens=1, model="policy")
        for number in range(CALLS):
            _use_the_page(scene, running.http, f"s{number}")
            with scene.timed("claw chat"):
                COMMANDS["chat"](["status", f"url={running.url}"])
        request("POST /rollback", version=0)
        request("POST /resume")


def _use_the_page(scene: Scene, http: httpx.Client, session: str) -> None:
    request = partial(scene.request, http)
    for path in ("/", "/status", "/requests", "/turns?newest=50", "/sessions", "/lessons", "/v1/models"):
        request(f"GET {path}")
    request("GET /sessions/ID", session)
    request("POST /feedback", session_id=session, verdict=1)
    first = request("POST /lessons", text="Be brief.")["id"]
    second = request("PUT /lessons/ID", first, text="Go into detail.")["id"]
    request("POST /lessons/ID/restore", first)
    request("POST /lessons/ID/undo", first, session_id=session)
    request("DELETE /lessons/ID", first)
    request("DELETE /lessons/ID", second)
    request("DELETE /sessions/ID", session)


def agents(scene: Scene) -> None:
    """The job is the number of episodes in one step."""
    tasks = scene.size // 4
    batch = f"train.tasks_per_step={tasks}", "train.episodes_per_task=2", "sampling.max_tokens=1"
    config = compose([*scene.settings, "env=agent", "env.port=0", "method=rl", "run_dir=agents", *batch])
    with build(config) as loop, ThreadPoolExecutor(1) as thread:
        loop.publisher.publish(0)
        loop.publisher.serve(0)
        loop.source.open()
        collected = thread.submit(loop.source.collect, 1)
        with httpx.Client(base_url=loop.source.server.url, timeout=None, trust_env=False) as http:  # type: ignore[attr-defined]
            for number in range(2 * tasks):
                _play_episode(scene, http, number)
        collected.result()


def _play_episode(scene: Scene, http: httpx.Client, number: int) -> None:
    request = partial(scene.request, http)
    request("GET /get_engine_status")
    request("GET /get_current_batch_rollout_pool_information")
    request("POST /abort_episode", episode_uuid=request("POST /claim_episode", client_uuid="me")["episode_uuid"])
    claimed = request("POST /claim_episode", client_uuid="me")
    key = {"Authorization": f"Bearer {claimed['openai_api_key']}"}
    http.post("/v1/chat/completions", json={"messages": [chatting.user(f"Box {number // 2}")]}, headers=key)
    episode = claimed["episode_uuid"]
    request("POST /can_continue_episode", episode_uuid=episode)
    request("POST /end_episode", episode_uuid=episode, task_id=number // 2 + 1, workflow_output={"reward": number % 2})
