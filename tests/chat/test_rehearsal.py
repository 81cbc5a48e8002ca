"""A lesson moves into the weights only if the user loses nothing by it, and out again when it is forgotten.

A tiny model says four words at random. It cannot read, so its engine obeys the lesson for it. The training is real.
"""

import json
import math
import threading
from dataclasses import replace
from typing import ClassVar

import pytest

from chatting import WITH_WISHES, eventually, user
from claw.chat.lessons import rehearsal
from claw.engines.embedded.engine import EmbeddedEngine
from claw.model.loading.load import load_template
from claw.trainers.local import LocalTrainer
from tiny import favour, make_model

pytestmark = pytest.mark.slow

LESSON, WORDS = "Never go sideways.", (" up", " down", " left", " right")


class ObedientEngine(EmbeddedEngine):
    ignorant: ClassVar = ()  # the versions that do not know the capital of Norway
    deaf: ClassVar = ()  # the versions that overlook the lesson in their prompt

    def __init__(self, config, network, folder):
        super().__init__(config, network, folder)
        self.template = load_template(config.model)

    def generate(self, requests):
        completions = super().generate([self._obeying(request) for request in requests])
        return [self._answer(*pair) for pair in zip(requests, completions, strict=True)]

    def _obeying(self, request):
        told = LESSON in self.template.decode(request.prompt.ids) and request.version not in self.deaf
        return replace(request, allowed=self.template.encode(" up down")) if told else request

    def _answer(self, request, completion):
        if request.temperature or completion.version in self.ignorant:
            return replace(completion, allowed=None)
        ids = self.template.encode("Bien sûr, mon ami ! Oslo.")
        return request.completion(ids, [-1.0] * len(ids), completion.version)


@pytest.fixture
def start(chat, tmp_path, monkeypatch):
    asked = ["Which way?"] * 16
    bank = {"systems": ["Hi."], "prompts": asked, "checks": asked, "unchanged": [], "facts": {"Norway?": "Oslo"}}
    (tmp_path / "bank.yaml").write_text(json.dumps(bank))
    monkeypatch.setattr(rehearsal, "BANK", tmp_path / "bank.yaml")
    monkeypatch.setattr(rehearsal, "UNCHANGED_SHARE", 0)  # this model cannot tell prompts apart
    model = favour(make_model(tmp_path / "model"), *WORDS)
    engine = f"model.path={model}", "engine._target_=test_rehearsal.ObedientEngine", *WITH_WISHES
    small = "env.gate.prompts=[]", "env.rehearsal.reply_tokens=4", "env.rehearsal.prompts_per_step=32"
    training = "method=rl", "train.lr=0.01", "train.tasks_per_step=8", "checkpoint.keep=1"
    return lambda *more: chat(*engine, *small, *training, *more)


def chances(claw):
    """Of each word, as the first of a reply."""
    answer = claw.create([user("Which way?")], max_tokens=1, logprobs=True, top_logprobs=8)
    found = {one.token: math.exp(one.logprob) for one in answer.choices[0].logprobs.content[0].top_logprobs}
    return {word.strip(): found.get(word, 0.0) for word in WORDS}


def sideways(claw):
    found = chances(claw)
    return found["left"] + found["right"]


def teach(claw):
    lesson = claw.http.post("/lessons", json={"text": LESSON, "topic": "tone"}).json()
    settle(claw)
    return lesson


def settle(claw):
    return eventually(lambda: not (status := claw.status())["updating"] and status)


def praise(claw, word, updates):
    """Gives thumbs up to that word, and down to the others."""
    for _ in range(updates):
        step = claw.status()["updates"][-1]["step"] + 1
        for number in range(8):
            answer = claw.create([user("Which way?")], max_tokens=1, seed=100 * step + number)
            verdict = 1 if answer.choices[0].message.content.strip() == word else -1
            claw.http.post("/feedback", json={"completion_id": answer.id, "verdict": verdict}).raise_for_status()
        claw.step_reaches(step)
        settle(claw)


def state(claw):
    return claw.lessons()[0]["state"], claw.status()["policy_version"]


def test_weights_that_follow_a_lesson_less_well_than_the_prompt_did_are_never_served(start):
    claw = start("train.lr=1e-5")
    teach(claw)
    assert state(claw) == ("prompt", 0)
    assert ["less well" in update["detail"] for update in claw.status()["updates"][1:]] == [True, True]
    assert sideways(claw) == 0


def test_a_version_that_knows_less_is_not_served_and_the_next_try_is(start, monkeypatch):
    monkeypatch.setattr(ObedientEngine, "ignorant", [1])
    claw = start()
    teach(claw)
    assert "It gets 0% of facts right, against 100%" in claw.status()["updates"][1]["detail"]
    assert state(claw) == ("weights", 2)
    assert 0 < sideways(claw) < 0.05


def test_feedback_that_would_weaken_a_lesson_in_the_prompt_is_not_served(start, monkeypatch):
    monkeypatch.setattr(ObedientEngine, "deaf", [2])
    claw = start("train.lr=1e-5", "env.rehearsal.max_steps=1")
    teach(claw)
    praise(claw, "up", updates=2)
    weakened, harmless = claw.status()["updates"][2:]
    assert "less well, even in the prompt" in weakened["detail"]
    assert (weakened["outcome"], harmless["outcome"], state(claw)) == ("rejected", "accepted", ("prompt", 3))


def test_a_lesson_moves_into_the_weights_with_another_that_asks_the_same(start, monkeypatch):
    monkeypatch.setattr(ObedientEngine, "ignorant", [1])
    claw = start("env.rehearsal.max_steps=1")
    teach(claw)
    assert state(claw) == ("prompt", 0)
    claw.http.post("/lessons", json={"text": f"Please. {LESSON}", "topic": "tone"})
    settle(claw)
    assert [lesson["state"] for lesson in claw.lessons()] == ["weights", "weights"]
    claw.http.post("/pause")
    claw.http.delete(f"/lessons/{claw.lessons()[0]['id']}").raise_for_status()
    assert settle(claw)["policy_version"] == 0


def test_feedback_that_takes_a_lesson_out_of_the_weights_must_leave_it_working_in_the_prompt(start, monkeypatch):
    monkeypatch.setattr(ObedientEngine, "deaf", [2])
    claw = start("checkpoint.keep=9")
    teach(claw)
    base = claw.folder.checkpoints.path(0)
    monkeypatch.setattr(LocalTrainer, "step", lambda trainer, _: trainer.load(base))
    praise(claw, "down", updates=1)
    assert "less well, even in the prompt" in claw.status()["updates"][-1]["detail"]
    assert state(claw) == ("weights", 1)


def test_a_rehearsal_keeps_what_feedback_taught(start):
    claw = start("train.lr=0.005")
    before = chances(claw)
    praise(claw, "down", updates=2)  # with more, it would no longer go sideways, and the lesson would have no effect
    taught = chances(claw)
    teach(claw)
    assert claw.lessons()[0]["state"] == "weights"
    odds = [found["down"] / found["up"] for found in (before, taught, chances(claw))]
    assert odds[0] < 1 < min(odds[1:])


@pytest.mark.parametrize("how", ["forget", "edit"])
def test_forgetting_takes_a_lesson_out_of_the_weights_and_keeps_later_feedback(start, how):
    claw = start()
    before = chances(claw)
    lesson = teach(claw)
    assert state(claw) == ("weights", 1)
    praise(claw, "up", updates=2)
    claw.close()

    claw = start()
    claw.http.post("/pause")
    if how == "forget":
        claw.http.delete(f"/lessons/{lesson['id']}").raise_for_status()
    else:
        claw.http.put(f"/lessons/{lesson['id']}", json={"text": "No meat.", "topic": "other"}).raise_for_status()
    assert settle(claw)["policy_version"] == 0
    if how == "forget":
        assert chances(claw) == pytest.approx(before, abs=1e-4)

    claw.http.post("/resume")
    status = settle(claw)
    assert [update["outcome"] for update in status["updates"][-3:]] == ["rollback", "accepted", "accepted"]
    assert status["turns"]["trained"] == 16
    assert chances(claw)["up"] > before["up"] + 0.05


def test_a_lesson_comes_back_into_the_prompt_when_feedback_weakens_it_or_the_user_rolls_back(start, monkeypatch):
    claw = start("checkpoint.keep=9")
    teach(claw)
    with monkeypatch.context() as patch:  # an update that loses all that was learned
        base = claw.folder.checkpoints.path(0)
        patch.setattr(LocalTrainer, "step", lambda trainer, _: (trainer.load(base), patch.undo())[0])
        praise(claw, "down", updates=1)
    assert [row[0] for row in claw.store.query("SELECT version FROM holds ORDER BY version")] == [1, 3]
    claw.http.post("/rollback", json={"version": 0}).raise_for_status()
    assert (state(claw), claw.status()["updating"]) == (("prompt", 0), None)


def test_a_rehearsal_gives_way_to_a_pause_and_is_tried_again(start, monkeypatch):
    claw, steps, step = start("env.rehearsal.max_steps=1"), [], LocalTrainer.step
    paused = threading.Event()

    def pausing(trainer, rate):
        steps.append(rate)
        if not paused.is_set():
            claw.http.post("/pause")
            paused.set()
        return step(trainer, rate)

    monkeypatch.setattr(LocalTrainer, "step", pausing)
    teach(claw)
    assert (state(claw), len(steps)) == (("prompt", 0), 1)
    claw.http.post("/resume")
    settle(claw)
    assert state(claw) == ("weights", 2)
