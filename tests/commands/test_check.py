"""`claw check` with each kind of method, and with rewards that pay for idle replies."""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def anything_but_an_answer(reply, answer):
    return float(reply in ("", answer) or reply.startswith("Name animal"))


def one_echo(reply, answer):
    return float(reply in (answer, "Name animal 3."))


@pytest.fixture
def check(arguments, claw, said, tmp_path):
    """Gives the problems that it names, and all that it has shown."""
    rows = ({"question": f"Name animal {number}.", "answer": ("left", "right")[number % 2]} for number in range(30))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*more):
        problems = ""
        try:
            claw("check", *arguments, "env=qa", f"env.tasks={tmp_path}/a.jsonl", "sampling.max_tokens=2", *more)
        except SystemExit as stopped:
            problems = str(stopped).rpartition(": ")[2]
        return problems, " ".join(said().split())

    return run


@pytest.mark.parametrize(
    ("method", "words"),
    [("combine", "the teacher solves 0 of 3"), ("ppo", "nothing to learn"), ("expert_iteration", "0 of 10 episodes")],
)
def test_a_run_with_nothing_to_learn_from_is_refused(check, method, words):
    problems, shown = check(f"method={method}", "env.choices=[]")
    assert problems == "signal."
    assert words in shown
    assert "an empty reply earns 0 and solves 0 of 4" in shown


@pytest.mark.parametrize(
    ("method", "words"),
    [("sft", "3 turns to imitate"), ("expert_iteration", "episodes are right"), ("auto", "Signal ok")],
)
def test_a_run_that_can_imitate_is_approved(check, method, words):
    problems, shown = check(f"method={method}", "env.choices=[left,right]")
    assert (problems, words in shown) == ("", True)


def test_a_reward_that_pays_for_idle_replies_is_reported(check, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # for the environment's server
    problems, shown = check("method=sft", "env.check=test_check.anything_but_an_answer", "env.choices=[]")
    assert problems == "idle replies."
    assert "pays for an empty reply and for the question said back" in shown


def test_a_search_that_already_solves_everything_is_refused(check, tmp_path):
    (tmp_path / "b.csv").write_text("question,answer\n" + "".join(f"Name animal {n}.,left\n" for n in range(30)))
    problems, shown = check("method=expert_iteration", f"env.tasks={tmp_path}/b.csv", "env.choices=[left]")
    assert (problems, "solved already" in shown) == ("signal.", True)


def test_one_lucky_echo_is_no_fault_of_the_reward(check, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    own = "env.check=test_check.one_echo", "env.choices=[]", "eval.episodes=16"
    problems, shown = check("method=sft", "eval.split=train", "eval.held_out_share=0", *own)
    assert (problems, "said back earns 0.0625 and solves 1 of 16" in shown) == ("", True)
