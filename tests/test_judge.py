import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import pytest
import torch
import transformers
from flask import Flask, request
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.serving import make_server

import tiny
from chatting import eventually, tiny_views, user
from claw.errors import ClawError
from claw.records import turns_of
from claw.rewards.cases import Case, JudgeError, Ruling
from claw.rewards.votes import read_vote, tally

CASE = Case("How far?", "3 miles", "user", "wrong, use {metric}")
QUICK = "reward=judge", "reward.votes.count=1", "reward.timeout_s=0.5"


@pytest.fixture
def remote(monkeypatch):
    """A judge that gives the answers in its script, and then the last of them for good."""
    monkeypatch.setattr("claw.rewards.votes.FIRST_WAIT_S", 0)
    app, over = Flask(__name__), threading.Event()
    app.script, app.asked = deque(), []
    app.get("/v1/models")(lambda: {"data": [{"id": "listed"}]})

    @app.post("/v1/chat/completions")
    def answer():
        app.asked.append(request.json | {"key": request.headers.get("Authorization")})
        text = app.script.popleft() if len(app.script) > 1 else app.script[0]
        if text == "hang":
            over.wait(30)
        return ({}, text) if isinstance(text, int) else {"choices": [{"message": {"content": text}}]}

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    app.url = f"reward.url=http://127.0.0.1:{server.port}"
    yield app
    over.set()
    server.shutdown()


@pytest.mark.parametrize(
    ("text", "vote"),
    [
        (r"First \boxed{1}, but no: <hint>Old.</hint><hint> Use km. </hint> \boxed{-1}", (-1, "Use km.")),
        (r"<think><hint>Not this.</hint> \boxed{0}</think> \boxed{ +1 }", (1, None)),
        (r"\boxed{1} \boxed{15}", None),
        (r"<think>\boxed{1}", None),
        ("15", None),
    ],
)
def test_the_last_box_outside_the_reasoning_is_the_vote(text, vote):
    if vote is None:
        with pytest.raises(JudgeError):
            read_vote(text)
    else:
        assert read_vote(text) == vote


@given(st.lists(st.sampled_from([-1, 0, 1, None]), min_size=1, max_size=6))
def test_only_a_clear_lead_among_readable_votes_is_a_verdict(said):
    ruling = tally([JudgeError() if one is None else (one, f"hint {one}") for one in said])
    leaders = [one for one in (-1, 0, 1) if said.count(one) == max(map(said.count, (-1, 0, 1)))]
    if set(said) == {None}:
        assert isinstance(ruling, JudgeError)
    else:
        assert (ruling.verdict, ruling.votes) == (leaders[0] if len(leaders) == 1 else 0, said)
        assert ruling.hint in (None, f"hint {ruling.verdict}")


def test_a_remote_judge_sees_all_three_texts_and_its_votes_are_kept(chat, remote, monkeypatch):
    monkeypatch.setenv("CLAW_JUDGE_API_KEY", "judge-key")
    remote.script += [
        r"<hint>Km.</hint>\boxed{-1}",
        r"<hint>Not a winner's hint.</hint>\boxed{1}",
        r"<hint>Use km.</hint>\boxed{-1}",
    ]
    claw = chat("reward=judge", remote.url, "reward.parallel=1")
    claw.exchange(CASE.request, CASE.next_state)
    claw.counts_reach(judged=1)
    turn = claw.turns()[0]
    assert (turn["verdict"], turn["votes"], turn["hint"]) == (-1, [-1, 1, -1], "Use km.")
    assert all(turn[name] in remote.asked[0]["messages"][1]["content"] for name in ("request", "reply", "next_state"))
    assert (remote.asked[0]["model"], remote.asked[0]["key"]) == ("listed", "Bearer judge-key")


def test_a_judge_that_says_15_then_nothing_then_hangs_scores_nothing_and_chat_goes_on(chat, remote, said):
    remote.script += [r"\boxed{15}", None, "hang", 500]
    claw = chat(*QUICK, remote.url)
    claw.exchange("first", "wrong")
    claw.counts_reach(skipped={"judge_failed": 1})
    assert (len(remote.asked), claw.turns()[0]["verdict"]) == (3, None)
    for prompt in ("second", "third"):
        claw.exchange(prompt, "wrong")
    claw.counts_reach(skipped={"judge_failed": 3}, judged=0)
    assert "The judge failed on 3 of its last 3 turns" in said()


def test_the_users_verdict_stands_when_the_judge_answers_later(chat, remote):
    remote.script += ["hang", r"\boxed{-1}"]
    claw = chat(*QUICK, remote.url, "reward.timeout_s=2")
    claw.exchange("first", "hm")
    eventually(lambda: remote.asked)
    claw.http.post("/feedback", json={"completion_id": claw.turns()[0]["completion_id"], "verdict": 1})
    claw.exchange("second", "hm")
    claw.counts_reach(judged=2)
    assert [turn["verdict"] for turn in claw.turns()[::2]] == [1, -1]


def test_it_judges_a_game_too_and_leaves_the_outcome_to_the_game(open_loop, remote):
    remote.script.append(r"<hint>Go up.</hint>\boxed{-1}")
    groups = open_loop(*QUICK, remote.url, "reward.timeout_s=30", "env.move_reward=-1").source.collect(1)
    assert {(turn.verdict, turn.hint) for turn in turns_of(groups) if not turn.skipped} == {(-1, "Go up.")}
    assert all(episode.outcome == sum(turn.reward for turn in episode.turns) for episode in groups[0].episodes)


def test_a_local_judge_is_read_from_the_base_models_label_probabilities(open_loop, model_path):
    labels = "reward.labels.examples=[]", *tiny_views(), f"reward.labels.biases_for={model_path}"
    loop = open_loop("reward=judge", f"reward.model={model_path}", *labels)
    tiny.disturb(loop.learner.network)
    loop.publisher.publish(1)
    loop.publisher.serve(1)
    judge, template = loop.source._scorer, loop.learner.template
    base, logits = transformers.AutoModelForCausalLM.from_pretrained(model_path), 0
    for view in judge.labels.views.values():
        messages = [{"role": "system", "content": view.instructions}, user(CASE.fill(view.case))]
        logits += base(torch.tensor([template.prompt_ids(messages, view.prefill)])).logits[0, -1] / 2
    logits = logits[[template.encode(f" {word}")[0] for word in ("up", "left", "down")]]
    chances = (logits + torch.tensor([judge.labels.biases["good"], 0, judge.labels.biases["neutral"]])).softmax(0)
    likeliest = (1, -1, 0)[chances.argmax()]
    for sure, verdict in ((chances.max() - 1e-3, likeliest), (chances.max() + 1e-3, 0)):
        judge.labels.min_probability = sure
        assert judge.rule([CASE]) == [Ruling(verdict, [likeliest], CASE.next_state if verdict < 0 else None)]
    assert isinstance(judge.rule([CASE._replace(next_state="z" * 3000)])[0], JudgeError)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("reward.url=http://127.0.0.1:9", "lists no model"), ("reward.votes.case='{oops}'", "may hold")],
)
def test_a_mistaken_judge_is_found_at_the_start(open_loop, remote, setting, words):
    with pytest.raises(ClawError, match=words):
        open_loop("reward=judge", remote.url, setting)


@pytest.mark.slow
def test_the_default_judge_still_reads_its_development_set():
    scripts = Path(__file__).parents[1] / "scripts"
    code = "from judge_check.__main__ import check; print(*check('development', ['hardware=cpu'], 72))"
    said = subprocess.run([sys.executable, "-c", code], cwd=scripts, check=True, stdout=subprocess.PIPE, text=True)
    right, neutral = map(float, said.stdout.split()[-2:])
    assert (right >= 0.85, neutral >= 0.7) == (True, True)
