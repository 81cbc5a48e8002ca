import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from flask import Flask, request
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import tiny
from chatting import eventually, user
from claw.components import Components
from claw.config.compose import compose
from claw.config.schema import SamplingConfig
from claw.errors import ClawError
from claw.records import turns_of
from claw.rewards.judge.model import RemoteModel
from claw.rewards.judge.prompts import Case, Judgement
from claw.rewards.judge.verdicts import read_vote, tally
from claw.rewards.scorer import Remark
from claw.runtime.calls import CallError, RefusedError

CASE = Case("How far?", "3 miles", "user", "wrong, use {metric}")
QUICK = "reward=judge", "reward.votes.count=1", "reward.timeout_s=4"


@pytest.mark.parametrize(
    ("text", "vote"),
    [
        (r"First \boxed{1}, but no: <hint>Old.</hint><hint> Use km. </hint> \boxed{-1}", (-1, "Use km.")),
        (r"<think><hint>Not this.</hint> \boxed{0}</think> \boxed{ +1 }", (1, None)),
        (r"Could be \boxed{1}. But no: \boxed{\text{-1}}", (-1, None)),
        (r"\boxed{-1} <hint>Write \boxed{0}.</hint>", (-1, r"Write \boxed{0}.")),
        (r"\boxed{1} \boxed{\frac{1}{2}}", None),
        (r"\boxed{1} \boxed{15}", None),
        (r"<think>\boxed{1}", None),
        ("15", None),
    ],
)
def test_the_last_box_outside_the_reasoning_is_the_vote(text, vote):
    if vote is None:
        with pytest.raises(CallError):
            read_vote(text)
    else:
        assert read_vote(text) == vote


@given(st.lists(st.sampled_from([-1, 0, 1, None]), min_size=1, max_size=6))
def test_only_a_clear_lead_among_readable_votes_is_a_verdict(said):
    judgement = tally([CallError("") if one is None else (one, f"hint {one}") for one in said])
    leaders = [one for one in (-1, 0, 1) if said.count(one) == max(map(said.count, (-1, 0, 1)))]
    if set(said) == {None}:
        assert isinstance(judgement, CallError)
    else:
        assert (judgement.verdict, judgement.votes) == (leaders[0] if len(leaders) == 1 else 0, said)
        assert judgement.hint in (None, f"hint {judgement.verdict}")


def test_a_remote_judge_sees_all_three_texts_and_its_votes_are_kept(chat, remote, monkeypatch):
    monkeypatch.setenv("CLAW_JUDGE_API_KEY", "judge-key")
    remote.script += [
        r"<hint>Km.</hint>\boxed{-1}",
        r"<hint>Not a winner's hint.</hint>\boxed{1}",
        r"<hint>Use km.</hint>\boxed{-1}",
    ]
    claw = chat("reward=judge", remote.url, "reward.parallel=1", "env.lessons=false")
    claw.exchange(CASE.request, CASE.next_state)
    claw.counts_reach(judged=1)
    turn = claw.turns()[0]
    assert (turn["verdict"], turn["votes"], turn["hint"]) == (-1, [-1, 1, -1], "Use km.")
    assert all(turn[name] in remote.asked[0]["messages"][1]["content"] for name in ("request", "reply", "next_state"))
    assert (remote.asked[0]["model"], remote.asked[0]["key"]) == ("listed", "Bearer judge-key")


def test_a_judge_that_takes_only_its_default_temperature_is_asked_without_one(serving):
    app, asked = Flask(__name__), []

    @app.post("/v1/chat/completions")
    def answer():
        asked.append(request.json)
        if request.json.get("temperature", 1) != 1:  # in OpenAI's words
            problem = "Unsupported value: 'temperature' does not support 0.6 with this model."
            return {"error": {"message": f"{problem} Only the default (1) value is supported."}}, 400
        if not request.json["messages"]:
            return {"error": {"message": "Invalid 'messages': empty array."}}, 400
        return {"choices": [{"message": {"content": "fine"}}]}

    judge = RemoteModel(serving(app), "o3", 9, effort="low")
    assert [judge.ask([user("?")], SamplingConfig(0.6, 9), seed) for seed in (1, 2)] == ["fine", "fine"]
    assert [(body.get("temperature"), body["seed"]) for body in asked] == [(0.6, 1), (None, 1), (None, 2)]
    assert {body["reasoning_effort"] for body in asked} == {"low"}
    with pytest.raises(RefusedError, match="empty array"):
        judge.ask([], SamplingConfig(0.6, 9), 3)


@pytest.mark.slow
def test_a_judge_that_says_15_then_nothing_then_hangs_scores_nothing_and_chat_goes_on(chat, remote, said):
    remote.script += [r"\boxed{15}", None, "hang", 500]
    claw = chat(*QUICK, remote.url, "env.lessons=false")
    claw.exchange("first", "wrong")
    claw.counts_reach(skipped={"judge_failed": 1})
    assert (len(remote.asked), claw.turns()[0]["verdict"]) == (3, None)
    for prompt in ("second", "third"):
        claw.exchange(prompt, "wrong")
    claw.counts_reach(skipped={"judge_failed": 3}, judged=0)
    assert "The judge failed on 3 of its last 3 turns" in said()


@pytest.mark.slow
@pytest.mark.parametrize(("status", "asked", "verdict"), [(429, 2, -1), (401, 1, None)])
def test_a_judge_is_asked_again_only_where_that_can_help(chat, remote, status, asked, verdict):
    remote.script += [status, "<hint>Half an \ud83d</hint>\\boxed{-1}"]
    claw = chat(*QUICK, remote.url, "env.lessons=false")
    claw.exchange("first", "wrong")
    claw.counts_reach(waiting=1)
    assert (len(remote.asked), claw.turns()[0]["verdict"]) == (asked, verdict)


@pytest.mark.slow
def test_the_users_verdict_stands_when_the_judge_answers_later(chat, remote):
    remote.script += ["hang", r"\boxed{-1}"]
    claw = chat(*QUICK, remote.url, "env.lessons=false")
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
    labels = "reward.labels.examples=[]", "~reward.labels.verdicts", "+reward.labels.verdicts={up:1,left:-1,down:0}"
    loop = open_loop("reward=judge", f"reward.model={model_path}", "reward.labels.case='{next_state}'", *labels)
    tiny.disturb(loop.learner.trainer.weights)
    loop.publisher.publish(1)
    loop.publisher.serve(1)
    judge, template = loop.source._scorer, loop.learner.template
    messages = [{"role": "system", "content": judge.labels.instructions}, user(CASE.next_state)]
    logits = transformers.AutoModelForCausalLM.from_pretrained(model_path)(
        torch.tensor([template.prompt(messages, judge.labels.prefill).ids])
    ).logits
    logits = logits[0, -1, [template.encode(f" {label}")[0] for label in ("up", "left", "down")]]
    chances = logits.softmax(0).tolist()
    likeliest = (1, -1, 0)[chances.index(max(chances))]
    for sure, verdict in ((max(chances) - 1e-4, likeliest), (max(chances) + 1e-4, 0)):
        judge.labels.min_probability = sure
        assert judge.judge([CASE]) == [Judgement(verdict, [likeliest], CASE.next_state if verdict < 0 else None)]
    assert isinstance(judge.judge([CASE._replace(next_state="z" * 3000)])[0], CallError)


@pytest.mark.slow
def test_a_fitted_head_is_used_only_with_its_own_prompt(open_loop, model_path, tmp_path):
    labels = "reward.labels.examples=[]", "~reward.labels.verdicts", "+reward.labels.verdicts={up:1,left:-1}"
    settings, head = ("reward=judge", f"reward.model={model_path}", *labels), tmp_path / "head.safetensors"
    identity = open_loop(*settings).source._scorer.reader.identity
    for bias, verdict in (([9.0, 0], 1), ([0, 9.0], -1)):
        save_file({"weight": torch.zeros(2, 32), "bias": torch.tensor(bias)}, head, identity)
        fitted = *settings, f"reward.labels.head={head}", f"run_dir={tmp_path / str(verdict)}"
        assert open_loop(*fitted).source._scorer.judge([CASE])[0].verdict == verdict
    with pytest.raises(ClawError, match="another model or prompt"):
        open_loop(*fitted, "reward.labels.instructions=Other", f"run_dir={tmp_path / 'other'}")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("reward.url=http://me:secret@127.0.0.1:9", "at http://127.0.0.1:9 lists no model"),
        ("reward.votes.case='{oops}'", "may hold"),
    ],
)
def test_a_mistaken_judge_is_found_at_the_start(open_loop, remote, setting, words):
    with pytest.raises(ClawError, match=words):
        open_loop("reward=judge", remote.url, setting)


@pytest.mark.slow
def test_the_default_judge_still_has_its_head_and_reads_its_development_set():
    scripts = Path(__file__).parents[2] / "scripts"
    code = "from judge_check.__main__ import check; print(*check('development', ['hardware=cpu'], 40))"
    said = subprocess.run([sys.executable, "-c", code], cwd=scripts, check=True, stdout=subprocess.PIPE, text=True)
    right, neutral = map(float, said.stdout.split()[-2:])
    assert (right >= 0.95, neutral >= 0.95) == (True, True)


def test_a_judge_in_words_puts_a_wish_as_an_instruction(chat, remote):
    def answer(prompt):
        if not prompt.startswith("<message>"):
            return r"\boxed{-1}"
        return r"<hint>Write prose.</hint>\boxed{layout}" if "bullets" in prompt else r"\boxed{none}"

    remote.script.append(answer)
    claw = chat("reward=judge", remote.url, "env.rehearsal.max_steps=0")
    for said in ("no, I meant Paris", "ugh, bullets"):
        claw.exchange(f"before {said}", said)
    shown = [[lesson[name] for name in ("text", "words", "topic")] for lesson in claw.lessons()]
    assert shown == [["Write prose.", "ugh, bullets", "layout"]]


@pytest.mark.slow
def test_the_default_judge_words_wishes_and_finds_none_in_edits_or_in_what_follows_a_complaint():
    with ExitStack() as stack:
        judge = Components(compose(["env=chat", "hardware=cpu"]), stack).scorer
        said = "No more bullet points, okay?", "Could you reply in Swedish?", "no, I meant Rome"
        found = judge.find_wishes([Remark(words) for words in said])
        edits = [Remark(words, "Write a note to my boss") for words in ("Make it shorter", "more formal please")]
        assert judge.find_wishes(edits) == [None, None]
        complaint = "Ugh, stop giving me numbered lists. Just talk to me normally."
        assert judge.find_wishes([Remark("What are the steps to repot it?", complaint)]) == [None]
        moved_on = Case(complaint, "Basil needs light and water.", "user", "What are the steps to repot it?")
        assert judge.judge([moved_on])[0].verdict == 0
    assert found == [
        ("layout", "Answer in plain paragraphs."),
        ("language", "Write your whole answer in Swedish."),
        None,
    ]
