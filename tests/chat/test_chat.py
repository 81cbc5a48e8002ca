"""A chat's training: batches, the gate, going back, forgetting, and surviving a kill."""

import re
import subprocess
import sys
import threading

import pytest

import tiny
from chatting import BY_WORDS, Client, WordScorer, chat_arguments, eventually, user
from claw.chat.remote import command
from claw.chat.scripted.users import TOPICS, USERS
from claw.config.commands import RemoteConfig
from claw.errors import ClawError
from claw.records import turns_of
from claw.results.folder import RunFolder
from claw.results.report.write import write_report
from claw.rewards.text import is_degenerate
from claw.trainers.learner import Learner

ALWAYS_BAD = "reward.labels.examples=[]", "~reward.labels.verdicts", "+reward.labels.verdicts={no: -1}"


def fingerprint(claw):
    """Of the weights that are being served."""
    reply = claw.create([user("hello")], temperature=0, max_tokens=3, logprobs=True, extra_body={"turn_type": "side"})
    return pytest.approx([entry.logprob for entry in reply.choices[0].logprobs.content], abs=1e-5)


def control(claw, action, **settings):
    return command(action, RemoteConfig(claw.url, **settings))


def complain(claw, step):
    claw.exchange(f"question {step}", "wrong")
    return claw.step_reaches(step)


@pytest.mark.parametrize("method", ["rl", "opd", "combine"])
def test_four_bad_turns_give_an_update_and_a_neutral_one_takes_no_place(chat, method):
    claw = chat(f"method={method}", "train.tasks_per_step=4", "method.kl_weight=0")
    for number, feedback in enumerate(["wrong", "anyway", "wrong", "wrong", "wrong"]):
        claw.exchange(f"question {number}", feedback)
    assert claw.step_reaches(1)["policy_version"] == 1
    claw.counts_reach(received=10, trained=4, waiting=5, skipped={"no_signal": 1})
    row = claw.folder.metrics()[1]
    assert (row["train/grad_norm"] > 0, row["train/logprob_gap"] < 1e-4, row["turns/trained"]) == (True, True, 4)


def test_five_turns_then_silence_are_trained_by_the_timer_and_idle_ones_expire(chat):
    claw = chat()
    for number in range(5):
        claw.exchange(f"question {number}", "thanks")
    claw.counts_reach(judged=5)
    assert "5 of 16" in control(claw, "status")
    claw.loop.config.env.max_wait_s = claw.loop.config.env.idle_s = 0.1
    claw.counts_reach(trained=5, waiting=0, skipped={"expired": 5})


def test_a_lone_thumb_takes_a_shorter_step_than_a_full_batch(chat):
    claw = chat("env.max_wait_s=0", "train.tasks_per_step=16", "train.lr=4e-4")
    claw.exchange("question", "wrong")
    claw.step_reaches(1)
    assert claw.folder.metrics()[1]["train/lr"] == pytest.approx(1e-4)


def test_chat_goes_on_with_the_served_weights_in_the_middle_of_an_update(chat, monkeypatch):
    updated, go_on, update = threading.Event(), threading.Event(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: (update(*given), updated.set(), go_on.wait(60))[0])
    claw = chat("train.tasks_per_step=1")
    before = fingerprint(claw)
    claw.exchange("question", "wrong")
    assert updated.wait(60)
    assert (fingerprint(claw).expected, claw.status()["policy_version"]) == (before, 0)
    go_on.set()
    claw.step_reaches(1)
    assert fingerprint(claw).expected != before


def test_a_pause_holds_the_queue_and_samples_that_grow_too_old_are_dropped(chat):
    claw = chat("train.tasks_per_step=1", "train.max_lag=1", "env.max_wait_s=0")
    control(claw, "pause")
    for number in range(3):
        claw.exchange(f"question {number}", "wrong")
    claw.counts_reach(judged=3)
    assert "paused" in control(claw, "status")
    control(claw, "resume")
    claw.counts_reach(trained=2, skipped={"too_old": 1})
    assert ["train/logprob_gap" in row for row in claw.folder.metrics()] == [False, True, False]


@pytest.mark.slow
def test_a_harmful_update_is_not_served_and_a_rollback_survives_a_restart(chat, said):
    arguments = "train.tasks_per_step=1", "checkpoint.keep=2"
    claw = chat(*arguments)
    with pytest.raises(ClawError, match="nothing before"):
        control(claw, "rollback")
    complain(claw, 1)
    first = fingerprint(claw)
    claw.loop.config.train.lr = 1.0
    for step in (2, 3, 4):
        status = complain(claw, step)
    assert (status["policy_version"], status["turns"]["skipped"]["rejected_by_gate"]) == (1, 3)
    assert fingerprint(claw).expected == first
    assert "Update 2 is not served. It drifts too far" in said()
    claw.loop.config.train.lr = 3e-4
    assert complain(claw, 5)["policy_version"] == 5
    with pytest.raises(ClawError, match="Choose from: 0, 1, 5"):
        control(claw, "rollback", version=3)
    assert control(claw, "rollback") == "Version 1 is served."
    assert fingerprint(claw).expected == first
    claw.close()
    claw = chat(*arguments)
    assert (claw.status()["policy_version"], fingerprint(claw).expected) == (1, first)
    weights = "adapter/adapter_model.safetensors"
    assert (claw.folder.path / weights).read_bytes() == (claw.folder.checkpoints.path(1) / weights).read_bytes()
    complain(claw, 7)  # version 1 wrote this reply after step 6, so it is new
    assert claw.folder.metrics()[-1]["rollout/lag"] == 0


@pytest.mark.slow
def test_the_version_that_pleased_most_outlives_a_slow_decline(chat):
    claw = chat("train.tasks_per_step=1", "checkpoint.keep=2")
    for step in range(1, 8):
        claw.exchange(f"question {step}", "thanks" if step == 3 else "wrong")
        claw.step_reaches(step)
    assert claw.folder.checkpoints.steps() == [0, 2, 5, 6, 7]
    held = "SELECT step FROM turns WHERE step NOTNULL AND sample NOTNULL"
    eventually(lambda: sorted(row[0] for row in claw.store.query(held)) == [5, 6, 7])
    control(claw, "rollback", version=5)
    assert (5 in claw.folder.checkpoints.steps(), complain(claw, 9)["policy_version"]) == (True, 9)
    assert control(claw, "rollback") == "Version 5 is served."


@pytest.mark.slow
def test_a_batch_that_keeps_ending_the_run_is_given_up_and_settings_may_change(chat, monkeypatch):
    monkeypatch.setattr(Learner, "update", lambda *_: 1 / 0)
    for start in range(3):
        claw = chat("train.tasks_per_step=1", f"train.lr={start + 1}e-4")
        if not start:
            claw.exchange("question", "wrong")
        assert isinstance(claw.ended.exception(60), ZeroDivisionError)
    chat("train.tasks_per_step=1").counts_reach(skipped={"update_failed": 1})


def test_degenerate_replies_fail_the_gate_whatever_the_drift(chat, monkeypatch):
    claw = chat("train.tasks_per_step=1", "env.gate.max_drift_nats=1e9", "env.gate.reply_tokens=24")
    complain(claw, 1)
    claw.loop.config.env.gate.max_degenerate_share = 0.25
    monkeypatch.setattr("claw.chat.gate.is_degenerate", lambda text: text not in served)
    served = {turn.reply for turn in claw.loop.source._gate._scores[1].replies}
    claw.loop.config.train.lr = 1.0
    assert complain(claw, 2)["updates"][-1]["detail"].startswith("Its replies degenerate")
    assert all(map(is_degenerate, ["", " ...", "so " * 9, "Well" + "ha" * 12, "I can help. " * 4]))
    assert not any(map(is_degenerate, ["Yes.", "| a |\n|--------------|", "It costs 1000000 euros, or so they say."]))


def test_a_version_that_loses_facts_or_goes_off_the_point_fails_the_gate(chat, monkeypatch):
    claw = chat("train.tasks_per_step=1", "env.gate.max_drift_nats=1e9")
    monkeypatch.setattr("claw.chat.gate.SURE", 1e-9)  # a tiny model is sure of nothing
    monkeypatch.setattr("claw.chat.gate.CLEAR_NATS", -1e9)  # and hardly follows its prompts
    monkeypatch.setattr("claw.chat.gate.ON_POINT_NATS", -1e9)
    claw.loop.config.train.lr = 0.0
    assert complain(claw, 1)["policy_version"] == 1
    claw.loop.config.train.lr = 1.0
    monkeypatch.setattr("claw.chat.gate.ON_POINT_NATS", 1e9)
    assert complain(claw, 2)["updates"][-1]["detail"].startswith("It goes off the point. It has lost facts.")


def test_no_clients_setting_dominates_an_update(chat):
    claw = chat("train.tasks_per_step=1", "train.lr=0", "env.gate.prompts=[]")
    for step, options in enumerate([{"temperature": 0}, {"temperature": 0.01}, {"max_tokens": 200, "seed": 0}], 1):
        claw.say([*claw.say([user("question")], **options), user("wrong")], max_tokens=1)
        claw.step_reaches(step)
    greedy, cold, long = claw.folder.metrics()[1:]
    assert cold["train/grad_norm"] < 2 * greedy["train/grad_norm"]
    assert (cold["train/logprob_gap"] < 1e-4, long["rollout/reply_tokens"]) == (True, 12)


def test_a_huge_message_is_refused_before_it_is_tokenised(chat, monkeypatch):
    claw = chat()
    monkeypatch.setattr(claw.loop.learner.template, "prompt", lambda *_, **__: 1 / 0)
    tool = {"function": {"name": "f", "description": "a b " * 10**6}}
    long, many = [user("a b " * 2 * 10**6)], [user("")] * 20_000
    for body in ({"messages": long}, {"messages": many}, {"messages": [user("hi")], "tools": [tool]}):
        assert claw.http.post("/v1/chat/completions", json=body).json()["error"]["code"] == "context_length_exceeded"


def test_a_deleted_conversation_is_in_no_file_and_the_rest_are_private(chat):
    claw = chat("train.tasks_per_step=2", "wandb.mode=offline")
    for prompt in ("my-secret-plan", "the weather"):
        claw.exchange(prompt, f"wrong about {prompt}")
    claw.step_reaches(1)

    def holding(text):
        files = (file for file in claw.folder.path.rglob("*") if file.is_file() and file.name != "debug-core.log")
        return {file.name: file.stat().st_mode & 0o777 for file in files if text in file.read_bytes()}

    write_report([claw.folder.path])
    assert set(holding(b"my-secret").values()) == {0o600}
    assert control(claw, "delete", session_id=claw.turns()[0]["session_id"]).startswith("Deleted 2 turns")
    assert holding(b"my-secret") == {}
    with pytest.raises(ClawError, match="no conversation"):
        control(claw, "delete", session_id="a/b")
    claw.close()
    assert holding(b"the weather") == {"chat.db": 0o600, "episodes.jsonl": 0o600}


def test_a_session_that_is_named_after_a_folder_can_be_deleted(chat):
    claw = chat()
    claw.create([user("hi")], extra_body={"session_id": "/home//me"})
    assert control(claw, "delete", session_id="/home//me").startswith("Deleted 1 turn.")


def test_a_turn_that_trips_the_scorer_up_costs_only_itself(chat, monkeypatch, said):
    score = WordScorer.score

    def trip(scorer, groups):
        score(scorer, groups)
        assert all(turn.next_state != "odd" for turn in turns_of(groups)), "Odd indeed."

    monkeypatch.setattr(WordScorer, "score", trip)
    claw = chat()
    with monkeypatch.context() as held:  # so that the three are judged together
        held.setattr(claw.store, "unjudged", lambda _: {})
        for feedback in ("thanks", "odd", "wrong"):
            claw.exchange(f"before {feedback}", feedback)
    claw.counts_reach(judged=2, skipped={"judge_failed": 1})
    assert "Odd indeed." in said()


def test_a_dead_engine_ends_the_run_with_its_reason(chat, monkeypatch):
    def die(requests):
        raise ClawError("vLLM stopped answering.")

    claw = chat()
    monkeypatch.setattr(claw.loop.publisher._engine, "generate", die)
    assert claw.http.post("/v1/chat/completions", json={"messages": [user("hi")]}).status_code == 503
    assert "stopped answering" in str(claw.ended.exception(60))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["claw.results.tracker.Tracker.save", "claw.chat.source.ChatSource.end_step"])
def test_a_crash_on_either_side_of_the_checkpoint_trains_each_turn_once(chat, monkeypatch, moment):
    claw = chat("train.tasks_per_step=1")
    with monkeypatch.context() as patched:
        patched.setattr(moment, lambda *_: 1 / 0)
        claw.exchange("question", "wrong")
        assert isinstance(claw.ended.exception(60), ZeroDivisionError)
    claw = chat("train.tasks_per_step=1")
    claw.counts_reach(trained=1, judged=0)
    assert claw.status()["policy_version"] == 1
    assert [(row["step"], row["task"]) for row in claw.folder.episodes()] == [(1, 1)]


@pytest.mark.slow
def test_after_kill_9_the_same_command_has_the_same_version_and_queue(model_path, tmp_path):
    def start():
        arguments = [*chat_arguments(model_path, tmp_path), *BY_WORDS, "train.tasks_per_step=2"]
        process = subprocess.Popen([sys.executable, "-um", "claw.run", *arguments], stdout=subprocess.PIPE, text=True)
        lines = (re.match(r"Ready.* (http.*)/\?token=(\w+)", line) for line in process.stdout)
        return process, Client(*next(filter(None, lines)).groups())

    process, claw = start()
    try:
        for number in range(3):
            claw.exchange(f"question {number}", "wrong")
        history = claw.say([user("one more")])
        claw.counts_reach(trained=2, judged=1)
        weights, turns, key = fingerprint(claw), claw.turns(), claw.key
        process.kill()
        process.wait()
        process, claw = start()
        assert (claw.status()["policy_version"], claw.turns(), fingerprint(claw).expected) == (1, turns, weights)
        assert claw.key == key
        claw.say([*history, user("thanks")])
        claw.counts_reach(trained=4, judged=0)
        assert [row["task"] for row in RunFolder(tmp_path).episodes()] == [1, 3, 5, 7]
        process.terminate()
        assert process.wait(60) == 130
        assert (tmp_path / "report.html").exists()
    finally:
        process.kill()


@pytest.mark.slow
def test_a_prompt_as_long_as_openclaws_is_trained_on(chat, tmp_path):
    model = tiny.make_model(tmp_path / "long", max_position_embeddings=16384)
    claw = chat(f"model.path={model}", "model.context_tokens=16384", "train.tasks_per_step=1")
    history = claw.say([{"role": "system", "content": "z" * 14400}, user("hello")], seed=0)
    claw.say([*history, user("wrong")], max_tokens=1)
    assert claw.step_reaches(1)["policy_version"] == 1
    row = claw.folder.metrics()[1]
    assert (row["train/tokens_computed"] > 14400, row["signal/both"], row["train/logprob_gap"] < 1e-4) == (
        True,
        1,
        True,
    )


def test_a_scripted_user_talks_to_the_endpoint_and_is_measured_by_its_rule(chat, model_path):
    quality = f"env.relevance_model={model_path}", f"env.fluency_model={model_path}"
    small = "steps=2", "train.tasks_per_step=3", "eval.episodes=4"
    claw = chat("env=scripted_user", "reward=judge", f"reward.model={model_path}", *quality, *small, *ALWAYS_BAD)
    claw.ended.result(120)
    last = claw.folder.metrics()[-1]
    assert (last["measure/conversations"], last["turns/trained"], last["eval/episodes"]) == (6, 3, 4)
    assert last["eval/measure/fluency"] < 0 < last["eval/measure/relevance"] + 1
    asked = {
        kind: {e["turns"][0]["messages"][0]["content"] for e in claw.folder.episodes() if e["kind"] == kind}
        for kind in ("train", "eval")
    }
    assert (len(asked["train"]), len(asked["eval"]), asked["train"] & asked["eval"]) == (6, 4, set())


def test_the_users_rules_and_topics():
    replies = [
        "Tips:\n1. Go.",
        "Go **now**.",
        "Here they are:",
        "Go now, in 1.5 hours.",
        "Glad you asked! " + "so " * 40,
    ]
    assert [[user.likes(reply) for reply in replies] for user in USERS.values()] == [
        [False, False, False, True, True],
        [True, True, False, True, False],
        [False, False, False, False, True],
        [False, False, False, False, True],
    ]
    topics = [topic.strip() for listed in TOPICS.values() for topic in listed.split(",")]
    assert len(topics) == len(set(topics))
