"""`method=expert_iteration` on each kind of source."""

import json
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import httpx
import pytest

from claw.client import Client
from claw.commands.build import build
from claw.config.compose import compose
from claw.engines.engine import EXPLORER
from claw.errors import ClawError
from claw.records import episodes_of
from claw.results.folder import RunFolder
from toys import first_texts, playing

EXPERT = "method=expert_iteration", "train.episodes_per_task=4", "train.tasks_per_step=4"
ALL_FOR_TRAINING = "eval.split=train", "eval.held_out_share=0", "eval.validation_share=0"
PROGRAM = """
import json, os, sys, urllib.request
task = json.load(sys.stdin)
body = json.dumps({"messages": [{"role": "user", "content": task["question"]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
print(int(task["question"] == "easy"))
"""


def watch(loop, monkeypatch):
    """Returns two lists, which fill with the prompts that are sampled and with the samples that are trained."""
    policy, trainer, calls, samples = loop.source.components.policy, loop.learner.trainer, [], []
    reply, backward = policy.reply, trainer.backward
    monkeypatch.setattr(policy, "reply", lambda some, **how: calls.extend((c, how) for c in some) or reply(some, **how))
    monkeypatch.setattr(trainer, "backward", lambda batch: samples.extend(batch.samples) or backward(batch))
    return calls, samples


def asked(messages):
    return [message["content"] for message in messages if message["role"] == "user"]


def test_it_learns_from_a_check_alone_what_no_constant_reply_can(train):
    settings = "train.lr=0.01", "steps=30", "eval.every=30", "train.episodes_per_task=8"
    folder = RunFolder(train(*EXPERT, *playing("Copy"), *ALL_FOR_TRAINING, *settings))
    evaluation = folder.summary()["evaluation"]
    assert evaluation["first"]["success"] <= 0.5
    assert evaluation["final"]["success"] == 1
    assert folder.metrics()[-1]["memory/solved"] == 4


def test_examples_are_training_tasks_and_only_the_search_sees_them(open_loop, monkeypatch):
    loop = open_loop(*EXPERT, *playing("Lefty"), "steps=5", "method.rl_weight=1")
    calls, samples = watch(loop, monkeypatch)
    loop.run(lambda: False)
    rows, tasks, template = list(loop.tracker.folder.episodes()), loop.source.tasks, loop.learner.template
    solved = {asked(row["turns"][0]["messages"])[0] for row in rows if row["kind"] == "train" and row["success"]}
    shown = {text for call, _ in calls for text in asked(call.messages)[:-1]}
    assert shown
    assert shown <= solved - set(first_texts(loop.source, [*tasks.evaluation, *tasks.validation]))
    assert {len(asked(call.messages)) for call, how in calls if how["version"] is not None} == {1}
    assert {call.version for call, _ in calls if len(asked(call.messages)) > 1} == {EXPLORER}
    assert {len(asked(turn["messages"])) for row in rows for turn in row["turns"]} == {1}
    assert {template.decode(sample.prompt.ids).count("task") for sample in samples} == {1}
    assert {sample.imitated for sample in samples} == {True, False}
    assert max(row["train/logprob_gap"] for row in loop.tracker.history if "train/logprob_gap" in row) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [["env.history_turns=null", "env.max_moves=2", "method.rl_weight=1", "method.opd_weight=1"], playing("Copy")],
)
def test_a_resume_is_exact(train, tmp_path, more):
    def record(run_dir):
        folder = RunFolder(run_dir)
        assert folder.metrics()[2]["memory/solved"]
        episodes = [row for row in folder.episodes() if row["kind"] == "train"]
        assert any(turn["skipped"] == "exploring" for row in episodes for turn in row["turns"])
        return (run_dir / "adapter/adapter_model.safetensors").read_bytes(), episodes

    settings = *EXPERT, *more, *ALL_FOR_TRAINING * (len(more) == 2)
    straight = train(*settings, "steps=5", f"run_dir={tmp_path / 'straight'}")
    train(*settings, "steps=2")
    assert record(train(*settings, "steps=5")) == record(straight)


@pytest.mark.slow
def test_an_episode_with_tools_is_an_example_and_is_learned_under_its_plain_prompts(arguments, tmp_path, monkeypatch):
    """A tiny model never calls a tool, so the engine's replies are replaced. Only examples lead to the second query."""
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.executescript("CREATE TABLE t(n); INSERT INTO t VALUES (3), (5)")
    (tmp_path / "a.csv").write_text("question,answer\nleast,[[3]]\ngreatest,[[5]]\n")
    files = "env=sql", f"env.database={tmp_path / 'a.db'}", f"env.tasks={tmp_path / 'a.csv'}", "sampling.max_tokens=1"
    call = '<tool_call>{"name": "run_sql", "arguments": {"query": "SELECT n FROM t"}}</tool_call>'
    with build(compose([*arguments, *EXPERT, *files, *ALL_FOR_TRAINING, "method.examples=1"])) as loop:
        loop.publisher.publish(0)
        loop.publisher.serve(0)
        engine, template = loop.source.components.policy.engine, loop.learner.template

        def completion(request):
            prompt = template.decode(request.prompt.ids)
            query = f"SELECT {'max' if 'least' in prompt and 'greatest' in prompt else 'min'}(n) FROM t"
            ids = template.encode(query if "[[3], [5]]" in prompt[-80:] else call) + template.stop_ids[:1]
            return replace(request.completion(ids, [-1.0] * len(ids), 0, ()), stop_reason="stop")

        monkeypatch.setattr(engine, "generate", lambda requests: list(map(completion, requests)))
        first = loop.collect(1)
        assert loop.learner.prepare(first, 0).metrics["memory/solved"] == 1
        prepared = loop.learner.prepare(loop.collect(2), 0)
    plain = {turn.prompt for one in episodes_of(first) for turn in one.turns}
    assert (prepared.metrics["memory/solved"], len(plain)) == (2, 4)
    assert {sample.prompt for one in prepared.minibatches for sample in one.samples} == plain


@pytest.mark.slow
def test_a_program_gets_its_unsolved_tasks_again(arguments, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"question": one}) + "\n" for one in ("easy", "hard")))
    command = f'env.command="{sys.executable} -S {tmp_path / "program.py"}"'
    agent = "env=agent", command, f"env.tasks={tmp_path / 'tasks.jsonl'}", "sampling.max_tokens=2"
    with build(compose([*arguments, *EXPERT, *agent, *ALL_FOR_TRAINING, "train.episodes_per_task=6"])) as loop:
        loop.run(lambda: False)
    rows = loop.tracker.folder.metrics()[1:]
    assert [(row["rollout/episodes"], row["memory/solved"], row["signal/imitated"]) for row in rows] == [
        (2 + 2, 1, 1),
        (8 + 8, 1, 1),
    ]
    assert all(row["train/grad_norm"] > 0 for row in rows)


@pytest.mark.slow
def test_a_program_with_tasks_of_its_own_has_its_right_episodes_imitated(arguments):
    agent = "env=agent", "env.port=0", "sampling.max_tokens=2", "train.tasks_per_step=1", "train.episodes_per_task=2"
    with build(compose([*arguments, *EXPERT, *agent, "steps=1"])) as loop:
        deadline = time.monotonic() + 120
        ended = ThreadPoolExecutor(1).submit(loop.run, lambda: time.monotonic() > deadline)
        for reward in (0, 1):
            with Client(loop.source.server.url).begin() as episode:
                body, key = {"messages": [{"role": "user", "content": "hello"}]}, f"Bearer {episode.api_key}"
                httpx.post(
                    f"{episode.base_url}/chat/completions", json=body, headers={"Authorization": key}, timeout=60
                )
                episode.end(reward, task_id="greeting")
        ended.result()
    trained = {row["success"]: row["turns"][0]["skipped"] is None for row in loop.tracker.folder.episodes()}
    assert trained == {False: False, True: True}
    assert loop.tracker.history[-1]["train/grad_norm"] > 0


@pytest.mark.slow
def test_a_mix_goes_through_each_file_once_shortest_first_and_keeps_its_weights(arguments, tmp_path, monkeypatch):
    for name, word in {"a": "up", "b": "down"}.items():
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{word * n},1\n" for n in range(6, 0, -1)))
    parts = [f"+env.parts.{name}={tmp_path / name}.csv" for name in "ab"]
    settings = "env=mix", *parts, "+env.weights.a=3", "sampling.max_tokens=1", "steps=3"
    with build(compose([*arguments, *EXPERT, *settings, *ALL_FOR_TRAINING])) as loop:
        engine, temperatures = loop.source.components.policy.engine, set()
        generate = engine.generate
        monkeypatch.setattr(
            engine, "generate", lambda some: temperatures.update(r.temperature for r in some) or generate(some)
        )
        loop.run(lambda: False)
    assert {0.8, 0.9} <= temperatures  # the tasks that come again are tried hotter
    rows = [row for row in loop.tracker.folder.episodes() if row["kind"] == "train"]
    tried = dict.fromkeys((row["step"], asked(row["turns"][0]["messages"])[0]) for row in rows)
    first, second = ({text for at, text in tried if at == step} for step in (1, 2))
    assert first == {"up", "upup", "upupup", "down"}
    assert second - first == {"up" * 4, "up" * 5, "up" * 6, "down" * 2}
    assert sorted(text[0] for text in second & first) == ["d", "u", "u"]  # half as many come again, rounded up
    assert sorted(text[0] for at, text in tried if at == 3) == ["d", "d", "u", "u", "u"]


@pytest.mark.parametrize("setting", ["env=chat", "train.max_lag=1", "method.dynamic_sampling=1"])
def test_what_it_cannot_do_is_refused(setting):
    with pytest.raises(ClawError, match="Expert iteration"):
        compose(["method=expert_iteration", setting])
