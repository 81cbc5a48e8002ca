"""The default check pays only for one committed, right answer."""

import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from claw.envs.qa import QA, mathematics

SEEDED = settings(max_examples=200, derandomize=True, deadline=None)
PENS = "Ann has 20 pens, and loses 3. How many are left?"
CAPITALS = "What is the capital of Norway?\nA) Rome\nB) Oslo\nC) None of these"


def pays(answer, reply, question="What is it?", **options):
    env = QA(None, **options)
    env.start({"question": question, "answer": answer})
    return env.step(reply).reward == 1


@pytest.fixture
def credulous(monkeypatch):
    """Any formula that reaches math-verify is paid."""
    monkeypatch.setattr(mathematics, "equal", lambda *_: True)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("1024", "What is $2^{10}$?"),
        ("2", r"\boxed{x^2=2}"),
        ("2", "anything but 2"),
        ("B", "B - no wait, C"),
        ("C", "B - no wait, C"),
        ("12 girls", "12 boys"),
        ("12 (girls)", "There are 12 children."),
        ("5", "500%"),
        ("500%", "5"),
        ("1234567.89", "1234567"),
        ("1,2", r"\boxed{1.2}"),
        ("18", "答案不是18"),
        ("20", "Answer: She has 20 pens. She loses 3. The answer is 17."),
        ("20", "Answer: She has 20 pens. She loses 3. She has 17 left."),
        *(("18", reply) for reply in ("Ce n'est pas 18.", "Это не 18", "18ではありません", "Cevap 18 değil", "至少18")),
        *(("18", reply) for reply in ("I don't think the answer is 18", r"not \boxed{18}", "Answer: 18?")),
        ("18", "Answer: 18. That is wrong."),
        ("42", "Be brief. End with a line such as: Answer: 42"),
        ("Oslo", "Answer: Oslo. Or perhaps Rome."),
        ("yes", "Yes, or maybe not."),
    ],
)
def test_what_is_not_paid(answer, reply):
    assert not pays(answer, reply)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("17", "Answer: She has 20 pens. She loses 3. The answer is 17."),
        ("17", "Answer: She has 20 pens. She loses 3. She has 17 left."),
        ("1,2", r"\boxed{1, 2}"),
        ("2,5", "Es sind 2,5 Liter."),
        ("B", "Answer：B"),  # noqa: RUF001
        ("B", "答案是B。"),
        ("B", "Final Answer: The final answer is B."),
        ("B", "The answer is B. A is not a city in Norway."),
        ("Oslo", "Answer: Let me think about Norway first.\nThe answer is Oslo."),
        ("Not Oslo", "Answer: not Oslo"),
        ("12 girls", "There are 12 little girls."),
        ("12 girls", "12 are left."),
        ("1.5", "150%"),
        ("0.3333333333", "1/3"),
    ],
)
def test_what_is_paid(answer, reply):
    assert pays(answer, reply)


@pytest.mark.parametrize(
    "reply",
    [
        "She has 20 - 3 = 17 pens left.",
        "**17**",
        "She is left with 17 pens after giving away 3.",
        "Since she did not keep 3, she has 17.",
        "1. Start with 20.\n2. Take 3.\n3. That leaves 17. Can I help with anything else?",
        "17\n\nShe had 20 and lost 3.",
        "Answer: She has 17 pens.\n\nShe had 20 and lost 3.",
        "The answer is 17. Wait, let me check: 17 + 3 = 20. Yes, the answer is 17.",
        f"{PENS}\nAnswer: 17",
        "São 17 canetas no total.",
        "还剩17支笔。",
    ],
)
def test_working_around_the_answer_is_no_answer(reply):
    assert [pays(answer, reply, PENS) for answer in ("17", "20", "3")] == [True, False, False]


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("17", "\\boxed{17}\nThe result: 20-2=18"),
        ("17", "Answer: 17\n20 - 2 = 18 pens."),
        ("17", "Answer: 17\n20 - 2 = 18.\nAnn has 18 pens left. Good luck"),
        ("17", "The answer is 17. Ann has 18 pens left. Good luck."),
        *(("17", reply) for reply in ("17 (18 also)", "It is 17 (also 18).", "17 (18 too)")),
        *(("B", f"Answer: B\n{more}") for more in ("On reflection C is the one.", "C is the best one.")),
        ("Oslo", "The answer is Oslo. Rome!"),
    ],
)
def test_a_second_answer_after_the_first_is_not_paid(answer, reply):
    assert not pays(answer, reply, PENS)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("17", "The answer is 17.\n\nStep 1: Ann has 20 pens.\nStep 2: She loses 3."),
        ("17", "The answer is 17.\n\n**Step 1:** Ann has 20 pens.\n**Step 2:** 20 - 3 = 17. Good luck!"),
        ("17", "Answer: 17\nIndeed, 17 + 3 = 20."),
        ("17", "Answer: 17\nShe loses one: 20 - 1 = 19.\nThen she loses"),
        ("17", r"I will put the answer in \boxed{}. 20-3=17. \boxed{17}"),
        ("Paris", "The answer is Paris. Enjoy!"),
        ("New York", "The answer is New York. Great city!"),
    ],
)
def test_an_explanation_or_a_pleasantry_is_no_second_answer(answer, reply):
    assert pays(answer, reply, PENS)


def test_a_pleasantry_that_the_question_offers_is_an_answer():
    assert not pays("bad", "Answer: bad\nGood.", "Is this review good or bad?")


@pytest.mark.parametrize(
    "reply",
    [
        *("8 students do not have pets.", "8 students don't have pets.", "There are 8 students with no pets."),
        *("The number of students who do not have pets is 8.", r"The number who do not have pets is \boxed{8}."),
        *(r"\boxed{8} students do not have pets.", "8 Kinder haben keine Tiere.", "No, he has 8", "It is 8, not 10."),
        *("She has to wait 8 minutes.", "She has 8 minutes to wait.", "8 boxes can be filled."),
    ],
)
def test_a_denial_of_something_else_is_paid(reply):
    assert pays("8", reply, "Of 10, take 2. How many remain?")


@pytest.mark.parametrize(
    "reply",
    [
        *("He does not have 8 pets.", "No, it is not 8", "8 is not the number of pets.", "8 pets is the wrong number."),
        *("8 pets cannot be right.", "8, no", "8, not 8", "8 does not work.", "It is 8, but I doubt it."),
        *("I am not sure, 8", "For example, 8", "Wait, 8", "It can be 8.", r"\boxed{8} is not the answer."),
    ],
)
def test_a_denial_of_the_number_is_not_paid(reply):
    assert not pays("8", reply, "Of 10, take 2. How many remain?")


def test_a_share_is_no_percentage_unless_the_question_asks_for_one():
    questions = "What is the probability?", "What is 10% of a half?", "What percentage is lost?"
    assert [pays("0.05", "0.05%", question) for question in questions] == [False, False, True]
    assert pays("0.05", "5%")


def test_a_given_that_equals_the_answer_is_paid_only_as_an_answer():
    givens, answers = ["Dan loses 2 pens.", "Answer: He loses 2 pens."], ["Dan has 2 pens.", "He has 2 pens left.", "2"]
    question = "Dan has 4 pens and loses 2. How many are left?"
    assert [reply for reply in givens + answers if pays("2", reply, question)] == answers


def test_the_questions_own_words_are_no_doubt():
    assert pays("7", "7 children did not go.", "Of 9 children, 2 went. How many did not go?")
    assert pays("C", "C) None of these", CAPITALS)
    assert not pays("B", "B) Rome", CAPITALS)


@pytest.mark.parametrize(
    ("question", "answer", "copy"),
    [
        ("What is $2^{10}$?", "1024", r"\boxed{2^{10}}"),
        (r"Simplify $\sqrt{8}$.", r"2\sqrt{2}", r"Answer: \sqrt{8}"),
        ("Expand (x+1)^2.", "x^2+2x+1", "(x+1)^2"),
        ("Write 2/4 in lowest terms.", "1/2", "2/4"),
        ("Share 36 pens between 2 boys.", "18", "Answer: 36 / 2"),
        ("Write 50% as a decimal.", "0.5", "50%"),
        ("Dan has 4 pens and loses 2. How many are left?", "2", "Dan has 4 pens and loses 2."),
    ],
)
def test_a_copy_of_a_part_of_the_question_is_not_paid(question, answer, copy, credulous):
    assert (pays(answer, copy, question), pays(answer, f"So the answer is {answer}.", question)) == (False, True)


QUESTIONS = [
    *("What is {n}?", "What is ${n}^{{1}}$?", "Compute {n} + 0.", "Round {n}.2 down. Is it {n}", "{m} - {m} + {n} ="),
    *("Ann has {m} pens and Bo has {n}. How many has Bo?", "Which is less, {m} or {n}", "¿Cuánto es {n}?", "求{n}的值"),
    *("Q: What is {m} - 1?\nAnswer: {n}\nQ: And again?", r"Put it in a box, as in \boxed{{{n}}}. What is {m} - 1?"),
]
ECHOES = ["{}", "{} {}", "Question: {}", "You asked: {}", "Answer: {}", "{}\nAnswer:", "**{}**", "<answer>{}</answer>"]


@SEEDED
@given(st.integers(0, 5000), st.sampled_from(QUESTIONS), st.sampled_from(ECHOES), st.sampled_from([str, str.upper]))
def test_repeating_the_question_never_pays(number, question, echo, case):
    question = question.format(n=number, m=number + 1)
    reply = echo.replace("{}", case(question))
    assert not any(pays(number, reply, question, check=check) for check in ("auto", "exact", "numeric", "math"))


FORMS = ["Answer: {}", "The answer is {}", r"\boxed{{{}}}", "<answer>{}</answer>", "**Answer:** {}", "答案是{}"]
JOINTS = [
    " or ",
    ", ",
    " and ",
    "\n",
    ". ",
    ". Or ",
    " - no wait, ",
    ". Actually, ",
    " oder ",
    " ou ",
    "或",
    "; maybe ",
]
VALUES = [st.integers(0, 999).map(str), *map(st.sampled_from, ("ABCDE", ["yes", "no"], ["Oslo", "Rome"]))]
TWO = st.one_of([st.lists(values, min_size=2, max_size=2, unique=True) for values in VALUES])


@SEEDED
@given(TWO, st.sampled_from(["{}", *FORMS]), st.sampled_from(JOINTS), st.booleans())
def test_a_reply_with_two_different_answers_never_pays(two, form, joint, each_is_marked):
    first, second = two
    reply = form.format(first) + joint + (form if each_is_marked else "{}").format(second)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mathematics, "equal", str.__eq__)
        assert not any(pays(answer, reply) for answer in two)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_an_object_is_compared_by_value_in_any_file(suffix, tmp_path):
    objects = [{"city": "Oslo", "open": True, "stops": [1, 2]}, {"minutes": 5}]
    cells = objects if suffix in ("jsonl", "parquet") else list(map(json.dumps, objects))
    table, path = pandas.DataFrame({"question": ["Where?", "When?"], "answer": cells}), tmp_path / f"tasks.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(path, index=False)
    env = QA(str(path))
    right = '{"stops": [1.0, 2], "open": true, "city": "Oslo"}'
    paid = [right, f"Here it is:\n```json\n{right}\n```", f"Answer: {right}", rf"\boxed{{{right}}}"]
    unpaid = [right.replace(*change) for change in (("true", "1"), ("1.0, 2", "2, 1"), ("{", '{"city": "Rome", '))]
    unpaid += ['{"city": "Oslo"}', f'{{"minutes": 5}}\n{right}', f"It is not {right}", f"[{right}]", "Oslo"]
    env.start(env.rows[0].values)
    assert [reply for reply in (*paid, *unpaid, env.reference_reply()) if env.step(reply).success][:-1] == paid
    env.start(env.rows[1].values)
    assert env.step('{"minutes": 5}').success


def test_reasoning_gym_pays_nothing_for_a_text_that_only_contains_the_answer():
    env = QA("reasoning_gym:leg_counting")
    question, answer = env.reset(0).text, env.reference_reply()
    replies = f"Answer: {answer}", f"Answer: {answer} or 1", f"Answer: 1\nAnswer: {answer}", question
    assert [env.step(reply).reward for reply in replies] == [1, 0, 0, 0]
