"""Whatever a client, a model or a file says: a refusal in words, never a 500 or a crash, and no code is run."""

import json
import os
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch
from hydra.errors import MissingConfigException
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import toys
from chatting import BY_WORDS, Running, chat_arguments, user
from claw.config.commands import ModelPath, RewardServerConfig
from claw.config.errors import explained
from claw.envs.qa import QA
from claw.envs.qa.checks import CHECKS
from claw.envs.sokoban import Sokoban
from claw.envs.sql import Sql
from claw.envs.taskfiles import read_tasks
from claw.envs.vagen import VagenFrozenLake
from claw.envs.vagen.games import RenderMode
from claw.errors import ClawError
from claw.markup import MARKS, parse
from claw.results.folder import RunFolder
from claw.rewards.judge.verdicts import read_vote
from claw.rm import ModelBackend
from claw.rm.server import create_app
from claw.services.calls import CallError

FIELDS = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "arguments",
    "tool_calls",
    "id",
    "parameters",
    "env_name",
    "env_config",
    "seed",
    "size",
]
WORDS = ["user", "assistant", "tool", "function", "text", "sokoban", "bandit", "a", "", "\ud83d", "\0", "${x}"]
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.sampled_from([*WORDS, 2**70, 1e308])
    | st.floats()
    | st.text(max_size=4)
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=8,
)
PIECES = [
    *sorted(MARKS),
    *(f"<{end}{tag}>" for tag in ("answer", "hint", "observation", "reasoning", "prediction") for end in ("", "/")),
]
PIECES += [
    r"\boxed{",
    "}",
    "{",
    "[",
    '"name":',
    '"query"',
    '"arguments":',
    "-1",
    "Up",
    ",",
    " ",
    "\n",
    "1e999",
    "/0",
    "SELECT ",
    "\0",
]
REPLIES = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)
NESTED = b'{"messages": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"

CHAT_BODIES = {
    "/v1/chat/completions": {"messages": [user("hi")], "max_tokens": 2}
    | dict.fromkeys(
        [
            "model",
            "tools",
            "tool_choice",
            "n",
            "stop",
            "seed",
            "temperature",
            "top_p",
            "top_k",
            "logprobs",
            "top_logprobs",
            "stream",
        ]
    )
    | dict.fromkeys(("stream_options", "response_format", "session_id", "turn_type", "session_done")),
    "/feedback": {"verdict": 1, "session_id": "a", "hint": None, "completion_id": None, "turn": None, "choice": 0},
    "/rollback": {"version": 7},
}
ENV_BODIES = {
    "/environments": {
        "ids2configs": {"a": {"env_name": "sokoban", "env_config": {"render_mode": "text", "dim_room": [6, 6]}}}
    },
    "/batch/reset": {"ids2seeds": {"a": 1}},
    "/batch/step": {"ids2actions": {"a": "Up"}},
    "/batch/reward": {"env_ids": ["a"]},
    "/batch/close": {"env_ids": ["b"]},
    "/reset/a": {"seed": 1},
    "/step/a": {"action": "Up"},
}


@st.composite
def spoilt(draw, body):
    """A sound body with one value, at any depth, replaced."""
    if not isinstance(body, dict | list) or not body or not draw(st.integers(0, 5)):
        return draw(VALUES)
    place = draw(st.sampled_from(list(body) if isinstance(body, dict) else range(len(body))))
    copy = body.copy()
    copy[place] = draw(spoilt(body[place]))
    return copy


def requests(bodies):
    def of(route):
        return st.tuples(
            st.just(route),
            spoilt(bodies[route]).map(json.dumps).map(str.encode) | st.sampled_from([b"", b"\xff{", NESTED]),
        )

    return st.sampled_from(list(bodies)).flatmap(of)


@pytest.fixture(scope="module")
def live(model_path, tmp_path_factory):
    with closing(Running([*chat_arguments(model_path, tmp_path_factory.mktemp("chat")), *BY_WORDS])) as running:
        yield running


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    path = tiny.make_classifier(tmp_path_factory.mktemp("bert"))
    return create_app(ModelBackend(path, "cpu"), RewardServerConfig(ModelPath(path))).test_client()


@settings(max_examples=300)
@given(requests(CHAT_BODIES))
def test_a_chat_answers_or_refuses(live, asked):
    response = live.http.post(asked[0], content=asked[1])
    assert response.status_code < 500, response.text
    assert response.is_success or response.json()["error"]["message"]
    assert "server_error" not in response.text


@settings(max_examples=300)
@given(requests(ENV_BODIES))
def test_the_environment_server_answers_or_refuses(asked):
    http = toys.toy_server().test_client()
    for route in ("/environments", "/batch/reset"):
        http.post(route, json=ENV_BODIES[route])
    response = http.post(asked[0], data=asked[1])
    assert response.status_code == 200 or (response.status_code < 500 and response.json["error"]), response.text


@settings(max_examples=150)
@given(requests({"/score_batch": {"states": ["hello", [user("hi")]], "max_length": 8}}))
def test_the_reward_server_answers_or_refuses(scoring, asked):
    response = scoring.post(asked[0], data=asked[1])
    assert response.status_code == 200 or (response.status_code < 500 and response.json["error"]), response.text


@settings(max_examples=300)
@given(REPLIES)
def test_any_reply_is_read_as_calls_as_a_vote_and_as_a_move(reply):
    assert all(isinstance(json.loads(call["arguments"]), dict) for call in parse(reply, tools=True, final=True).calls)
    with suppress(CallError):
        assert read_vote(reply)[0] in (-1, 0, 1)
    for env in (Sokoban(choices=False), Sql(), VagenFrozenLake(render_mode=RenderMode.text, use_state_reward=True)):
        with closing(env):
            env.reset(0)
            assert -2 <= env.step(reply).reward <= 12
    assert {CHECKS[name](reply, "4") for name in ("exact", "numeric")} <= {0, 1}


@pytest.mark.parametrize("piece", [*PIECES[:4], "<think>", "<tool_call>{", r"\boxed{", "[", "a ", "(1, "])
def test_a_long_run_of_one_piece_is_read_too(piece):
    test_any_reply_is_read_as_calls_as_a_vote_and_as_a_move.hypothesis.inner_test(piece * 5000)


@settings(max_examples=300)
@given(
    st.sampled_from([".csv", ".tsv", ".json", ".jsonl", ".parquet"]),
    st.lists(
        st.sampled_from([b"question", b"answer", b"PAR1", *(bytes([b]) for b in b',;\t"\n\r{}[]: 1\0\xff\xfe\xe9')]),
        max_size=30,
    ).map(b"".join),
    st.sampled_from([(), ("question", "answer")]),
)
def test_a_task_file_is_read_or_refused_by_its_name(suffix, data, columns):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"tasks{suffix}")).write_bytes(data)
        try:
            rows = QA(str(path)).rows if columns else read_tasks(str(path))
            assert all(set(columns) <= set(row.values) for row in rows)
        except ClawError as error:
            assert path.name in str(error)


class Bomb:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_a_model_brings_no_code_with_it(train, tmp_path):
    marker, custom, pickled = (
        tmp_path / "ran",
        Path(tiny.make_model(tmp_path / "a")),
        Path(tiny.make_model(tmp_path / "b")),
    )
    (custom / "own.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (custom / "config.json").write_text(json.dumps(own))
    (pickled / "model.safetensors").unlink()
    torch.save(Bomb(marker), pickled / "pytorch_model.bin")
    for folder in (custom, pickled):
        with pytest.raises(ClawError, match="Cannot load the model"):
            train(f"model.path={folder}")
    assert not marker.exists()


def test_a_strangers_run_folder_runs_no_code_unless_it_is_trusted(train, claw, tmp_path):
    marker, folder = tmp_path / "ran", RunFolder(train("steps=0"))
    torch.save(Bomb(marker), folder.checkpoints.path(0) / "learner.pt")
    (folder.checkpoints.path(0) / "manifest.json").write_text('{"sha256": {}}')
    with pytest.raises(ClawError, match="more than tensors"):
        train()
    folder.write_config(folder.config() | {"reward": {"_target_": "os.mkdir", "path": str(marker)}})
    with pytest.raises(SystemExit, match=r"reward\._target_=os\.mkdir.*trust=true"):
        claw("eval", str(folder.path))
    assert not marker.exists()
    # A reward that takes no URL, so that nothing would be asked even without the refusal.
    folder.write_config(
        folder.config() | {"reward": {"_target_": "claw.rewards.env.EnvScorer", "url": "http://far.invalid"}}
    )
    with pytest.raises(SystemExit, match=r"reward\.url=.*trust=true"):
        claw("eval", str(folder.path))


def test_a_missing_extra_names_its_install_command(claw, arguments, monkeypatch):
    missing = MissingConfigException("", "hydra/launcher/submitit_slurm", ["basic"])
    with pytest.raises(ClawError, match=r"claw-rl\[submitit\]"), explained():
        raise missing
    for module, extra, more in (
        ("ray", "ray", ["hardware=ray"]),
        ("reasoning_gym", "reasoning-gym", ["env=qa", "env.tasks=reasoning_gym:lcm"]),
    ):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(SystemExit, match=rf"pip install 'claw-rl\[{extra}\]'"):
            claw("run", *arguments, *more)
