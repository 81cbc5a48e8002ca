"""An environment that freezes or crashes its process costs only its own episode."""

from contextlib import closing

import pytest

from claw.config.commands import ServerConfig
from claw.envs.hosting.pool import EnvPool
from claw.envs.hosting.server import create_app
from claw.errors import ClawError
from claw.results.folder import RunFolder
from claw.rollouts import RolloutEngine


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["env.retries=0"], "timeout"),
        (["+env.crashes=true", "env.lockstep=false"], "env_error"),
        (["env.isolate=true", "env.retries=0"], "timeout"),
    ],
)
def test_the_other_episodes_finish(model_path, settings, cause):
    usual = "hardware=cpu", f"model.path={model_path}", "sampling.max_tokens=2", "env.timeout_s=2", "env.max_turns=2"
    with closing(RolloutEngine(*usual, "env=custom", "env._target_=toys.Poisoned", *settings)) as engine:
        for _ in range(2):
            episodes = engine.run(range(8))
            assert [one.failure and one.failure.cause for one in episodes] == [cause, *[None] * 7]
            assert [one.success for one in episodes] == [False, *[True] * 7]


def test_an_isolated_server_answers_as_any_other():
    def transcript(isolate):
        client = create_app(EnvPool(ServerConfig(isolate=isolate))).test_client()
        configs = {"a": {"env_name": "sokoban"}, "b": {"env_name": "sokoban", "env_config": {"sise": 1}}}
        calls = [
            ("/environments", {"ids2configs": configs}),
            ("/batch/reset", {"ids2seeds": {"a": {"task": 1}}}),
            ("/batch/reset", {"ids2seeds": {"a": 3}}),
            ("/batch/step", {"ids2actions": {"a": "<think>so</think><answer>Up</answer>"}}),
            *((f"/batch/{route}", {"env_ids": ["a"]}) for route in ("system_prompt", "reward")),
        ]
        answers = [client.post(route, json=body).json for route, body in calls]
        return [*answers, client.get("/health").json, client.delete("/close/a").json]

    assert transcript(isolate=True) == transcript(isolate=False)


def test_a_run_that_scored_nothing_fails_however_short_it_is(train, tmp_path):
    broken = "reward=function", "reward.function=test_isolation.raises", "reward.in_process=true", "env.max_turns=1"
    for _ in range(2):  # the second finds every step done
        with pytest.raises(ClawError, match="No episode could be scored"):
            train(*broken)
        assert RunFolder(tmp_path / "run").summary()["status"] == "failed"


def raises(completions, **_):
    raise ValueError("always")
