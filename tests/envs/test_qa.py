"""The checks on answers, and reasoning-gym."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from claw.envs.qa import QA
from claw.envs.qa.checks import CHECKS
from claw.errors import ClawError

FORTY_TWO = [
    *(r"Answer: \(42\)", r"\boxed{42\text{ dollars}}", r"\boxed{42\%}", r"\boxed{42^\circ}", r"\boxed{\text{42}}"),
    *(r"\boxed{\$42}", "**Answer:**\n$$\n42\n$$", "答案是42", "Answer: 42\n\n#### Explanation\nBecause of 7."),
    *("#### Step 1\nAdd.\n#### Step 2\nSo the answer is 42.", "I work out the answer:\n3 + 4 = 7\nThe answer is 42."),
]


@pytest.mark.parametrize(
    ("check", "reply", "answer", "right"),
    [
        ("exact", "<think>Rome?</think> **PARIS.**", "Paris", True),
        ("exact", "Not Rome.\nAnswer: Paris", "Paris", True),
        ("exact", "Paris or Rome", "Paris", False),
        ("numeric", "2 + 2 is $1,250.00.", "1250", True),
        ("numeric", r"The answer is \boxed{-3}, from 5 - 8", "Work.\n#### -3", True),
        ("numeric", "It is 7/2", "3,5", True),
        ("numeric", "4, or rather 14", "4", False),
        ("numeric", "1/0", "4", False),
        ("numeric", "1000001", "1000000", False),
        ("numeric", r"\boxed{\frac{1}{2}}", "0.5", True),
        ("numeric", "2^3", "3", False),
        ("numeric", "**Answer**: 42 (6 times 7)\nI hope this answer is 1 help.", "42", True),
        ("exact", "Answer: a b\nc d\nDone.", "a b\nc d", True),
        ("math", r"Answer: 2\sqrt{2}", "2", False),
        ("math", r"<think>\boxed{4}</think><answer>x+1</answer>", "1+x", True),
        ("auto", "I make it 4.0", "4", True),
        ("auto", "4", "four", False),
        *(("auto", reply, "42", True) for reply in FORTY_TWO),
        *(("auto", reply, "Paris", True) for reply in ("Answer: (Paris)", "“Paris”", r"\boxed{\text{Paris}}")),
        ("auto", r"We have 6 boxes, so the total is \(42\).", "6", False),
        ("auto", "北京。", "北京", True),
        ("auto", "2 1/2", "2.5", True),
        ("auto", r"\boxed{-2\frac{1}{2}}", "-2.5", True),
        ("auto", "2 1/2", "0.5", False),
        ("auto", "\N{EN DASH}5", "5", False),
        ("auto", "1234", "01234", False),
        ("math", r"Answer: \(\frac{1}{2}\)", "0.5", True),
        ("math", r"So \boxed{0.5}", r"\frac{1}{2}", True),
        ("math", r"$x^2 + 2x + 1$", "(x+1)^2", True),
        ("math", r"\boxed{3}", r"\sqrt{2}", False),
    ],
)
def test_checks_in_a_servers_thread(check, reply, answer, right, monkeypatch):
    monkeypatch.setattr("claw.envs.qa.mathematics.TIMEOUT_S", 60)
    assert ThreadPoolExecutor().submit(CHECKS[check], reply, answer).result() is right


def half_right(reply, answer):
    return 0.5


def test_the_reference_is_the_hint_and_the_check_may_be_your_own():
    task = {"question": "Two and two?", "answer": [4.0, "four"]}
    for check, reward in (("auto", 1), ("test_qa.half_right", 0.5)):
        env = QA(None, check=check, prefill="It is ")
        assert env.start(task).text == "Two and two?"
        step = env.step("It is four")
        assert (step.reward, step.success, step.info) == (reward, reward == 1, {"hint": "The answer is 4."})


def test_reasoning_gym_is_a_source():
    env = QA("reasoning_gym:chain_sum", generator={"min_terms": 2, "max_terms": 2})
    assert env.reset(3) == env.reset(3) != env.reset(4)
    left, sign, right = env.reset(5).text.rstrip(" =").split()[-3:]
    assert env.step(f"Answer: {int(left) + int(sign + right)}").success
    assert not env.step("Answer: none").success
    with pytest.raises(ClawError, match="cannot make 'nothing'"):
        QA("reasoning_gym:nothing")


def test_a_scorer_that_evaluates_answers_runs_no_reply(tmp_path):
    env = QA("reasoning_gym:spiral_matrix")
    env.reset(0)
    assert env.step(f"Answer: [open('{tmp_path}/made', 'w')]").reward == 0
    assert (env.step(f"Answer: {env._task['answer']}").success, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.slow
def test_an_endless_calculation_is_wrong_and_the_next_check_works():
    assert [CHECKS["math"](reply, "2") for reply in (r"\boxed{9^{9^{9}}}", r"\boxed{1+1}")] == [False, True]
