"""What the default check pays for, and what it does not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from claw.envs.qa import QA, mathematics
from claw.envs.qa.checks import CHECKS, automatic, numeric

SOLUTION = r"We have $3 \cdot 4$ ways, so the answer is $\boxed{12}$."
GSM8K = "She sells 16 - 7 = <<16-7=9>>9 eggs.\n#### 1,800"
# A reference, replies that are right, and replies that are wrong.
PLAIN = [
    ("025", ["25", "Answer: 025", r"\boxed{25}"], ["250"]),
    ("01234", ["01234"], ["1234"]),
    ("9 (apples)", ["9", "9 apples", "Answer: 9 (apples)"], ["8"]),
    ("9 apples", ["9", "She has 9 apples."], ["19 apples"]),
    ("50%", ["50", "50%", "50 percent", "0.5", r"\boxed{50\%}"], ["5", "0.5%"]),
    ("0.5", ["50%", ".5", "1/2", "½", r"\frac12"], ["50", "-0.5"]),
    ("£5.00", ["5", "£5", "$5$"], ["$5", "50"]),
    ("5 km", ["5", "5km", "5 kilometres", r"\boxed{5\text{ km}}"], ["5 miles", "5 m"]),
    ("5", ["5km", "5 cm²", "$5.", "5°C", "**5**", "x = 5", "2 + 3 = 5", "It is 5!", "- 5", "5th", "5 €"], ["-5"]),
    ("5", ["Total: 5", "In 2020, 5 orders came.", "5 (of 9)"], ["5 million", "5k", "$5M", r"\boxed{5\text{ million}}"]),
    ("5 million", ["5,000,000", "5 million", "5e6", "5 000 000"], ["5", "5 billion"]),
    ("18", ["Answer: 18 eggs in 3 days", "The answer is 18. She keeps 3.", "The answer is 18, since 6*3"], ["180"]),
    ("3", ["Answer: 18 - 15 = 3"], ["Answer: 18 eggs in 3 days", "The answer is 18. She keeps 3."]),
    ("391", ["17 * 23 = 391"], ["17 * 23", r"\boxed{17 \times 23}", "400 - 9"]),
    ("-3", ["\N{MINUS SIGN}3", "It is -3.", "-$3", "x = -3"], ["3", "5 -3"]),
    ("12345678901234567890123456789012", [], ["12345678901234567890123456789013"]),
    (SOLUTION, ["12", r"\boxed{12}", SOLUTION], ["4"]),
    (GSM8K, ["1800", "Answer: $1,800.00", GSM8K], ["9"]),
    (r"\frac{1}{2}", [r"\dfrac{1}{2}", "0.5", "1/2", r"So it is $\tfrac{1}{2}$."], ["2", r"\frac{1}{3}"]),
    ("B", ["B) Oslo", "(B) Oslo", "B. Oslo", "**B:** Oslo", "b", "B)", "Option B"], ["A) Oslo"]),
    (
        "B",
        ["The correct option is B.", "The answer is (B) because it is.", r"\boxed{\text{(B)}}"],
        ["A or B", "Bergen"],
    ),
    ("A", ["Answer: A. Rome"], ["A dog", "A) Rome\nB) Oslo", "A. Rome B. Oslo", "A) Rome or B", "A, B"]),
    ("B) Oslo", ["B", "Oslo", "(B) Oslo"], ["B) Rome", "C) Oslo", "C"]),
    ("Oslo", ["B) Oslo", "The answer is Oslo. It lies north."], ["not Oslo", "Oslo or Rome", "A) Rome B) Oslo"]),
    (r"It is north, so \boxed{\text{Oslo}}", ["Oslo"], ["Sloo"]),
    ("card_lost", ["card lost", "Card-Lost", r"card\_lost", "Intent: card_lost"], ["card", "card_lost_abroad"]),
    ("yes", ["Yes, it is.", "Yes."], ["Yes, or no.", "yesterday", "No, yes"]),
    ("the Nile", ["Nile"], ["the"]),
    ("E. coli", ["e. coli"], ["E"]),
    ("12 Angry Men", ["12 angry men"], ["12"]),
    ("3 pm", ["3 PM"], ["3", "3 am"]),
    ("1990s", ["the 1990s"], ["1990"]),
    ("2020-01-05", ["Answer: 2020-01-05"], ["2020-05-01", "2014"]),
    ("1, 2, 3", ["1,2,3"], ["3, 2, 1", "3"]),
    ("H2O", ["H₂O"], ["O2H"]),
    ("C++", ["c++"], ["C"]),
]
FORMULAS = [
    (
        "2",
        [r"\sqrt{4}", r"\boxed{\log_2 4}"],
        ["√2", r"\sqrt 2", "sqrt(2)", "2π", "2x", "2ab", "2i", "2²", "x_2", "ln 2"],
    ),
    (
        "3",
        ["Answer: x = 3"],
        ["x+3", "x + 3", "x - 3", "It is x+3", "3 + x", "x/3", "x > 3", "1:3", "f(3)", "3 squared"],
    ),
    ("5", [r"\boxed{5} or \boxed{5}"], ["4 or 5", "4, 5", "3 4 5", "4-5", "(4, 5)", "not 5", "less than 5", "±5"]),
    ("5", [], ["Answer: 5 or 6", "Answer: 5 (or 6)", r"\boxed{4} or \boxed{5}", r"\boxed{5!}", "Answer: 5 cm, 6 cm"]),
    ("5", ["2 + 3 -> 5", "Answer: 2 cats and 3 dogs make 5", "5s"], ["x != 5", "Answer: x >= 5", "at least 5"]),
    ("3", ["Answer: 3, as 6/2"], ["2 root 3", "Answer: 2 times 3", "3 hundred thousand"]),
    ("5!", ["120", "Answer: 5!"], ["5"]),
    ("p - q", ["p-q", "-q + p"], ["q - p"]),
    ("22", [], ["2²"]),
    ("1024", ["2^{10}", "2**10"], ["2^{11}"]),
    ("0.00000002", [r"2 \times 10^{-8}", "2e-8"], [r"3 \times 10^{-8}"]),
    (r"2\sqrt{2}", ["√8", "2*sqrt(2)", r"So it is $\sqrt{8}$ in all.", r"\boxed{2\sqrt2\text{ cm}}"], ["2", "2.83"]),
    (r"\frac{\pi}{2}", ["π/2", "The answer is pi/2."], ["1/2"]),
    ("x+3", ["3 + x"], ["3", "x"]),
    ("2x", ["x + x"], ["2"]),
    ("x = 5", ["5"], ["y = 6"]),
    ("(1, 2)", [r"\left(1,2\right)"], ["(2, 1)", "2"]),
    (r"[0, \infty)", ["[0, ∞)"], [r"(0, \infty)"]),
    (r"So \boxed{1, -2}", ["-2, 1", r"\boxed{-2} and \boxed{1}"], ["-2"]),
    (r"\boxed{\frac{\sqrt{2^{3^{1}}}}{2}}", [r"\boxed{\sqrt{2}}"], ["2"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\ 4/2\end{pmatrix}}"], ["2"]),
]


def mistakes(answer, right, wrong):
    return [reply for reply in (answer, *right, *wrong) if automatic(reply, answer) == (reply in wrong)]


@pytest.mark.parametrize(("answer", "right", "wrong"), PLAIN)
def test_numbers_and_words_need_no_worker(answer, right, wrong, monkeypatch):
    monkeypatch.setattr(mathematics, "_workers", None)
    assert mistakes(answer, right, wrong) == []


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "right", "wrong"), FORMULAS)
def test_formulas_go_to_math_verify(answer, right, wrong, monkeypatch):
    monkeypatch.setattr(mathematics, "TIMEOUT_S", 60)
    assert mistakes(answer, right, wrong) == []


@pytest.mark.parametrize("check", ["numeric", "math"])
@pytest.mark.parametrize(("answer", "reply"), [("2", "√2"), ("3", "x+3"), ("5", "5 million")])
def test_no_other_check_pays_for_a_part_of_the_answer(check, answer, reply):
    assert not CHECKS[check](reply, answer)


@pytest.mark.parametrize(
    "reply", ["12", "12.0", "There are 12 orders.", "Orders from Oslo above 50: 12", "[[12]]", "It is $12", "{12}"]
)
def test_a_number_in_a_sentence_is_read(reply):
    assert numeric(reply, "12")


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    ["1", "1,", "1 ", " ", "*", "$", "(", "a (", "{", "}", r"\boxed{", r"\text{", "#### ", "answer:", "<answer>"],
)
def test_a_very_long_reply_is_no_trouble(piece, monkeypatch):
    """A pattern that took quadratic time would need minutes."""
    monkeypatch.setattr(mathematics, "equal", lambda *_: False)
    for answer in ("7", "B", "x+7"):
        assert not any(automatic(f"{start}x{piece * 50_000}\nx", answer) for start in ("", "Answer: "))


@pytest.mark.slow
def test_endless_calculations_cost_only_themselves():
    replies = [r"\boxed{9^{9^{9}}}"] * 10 + [rf"\boxed{{\sqrt{{{4 * n * n}}}/{n}}}" for n in range(1, 23)]
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(CHECKS["math"], replies, ["2"] * 32)) == [False] * 10 + [True] * 22


@pytest.mark.slow
def test_reasoning_gym_pays_for_another_right_sum_and_survives_an_endless_one():
    env = QA("reasoning_gym:countdown")
    env.reset(0)
    assert not env.step("Answer: 9**9**9").success
    assert env.step(f"Answer: ({env.reference_reply()})").success


def test_reasoning_that_the_template_opened_is_no_answer():
    assert not CHECKS["auto"](r"Maybe \boxed{4}. No.</think>Answer: 5", "4")
    assert CHECKS["auto"]("Hmm.</think>Oslo", "Oslo")


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        *(("5", reply) for reply in ("3\n4\n5", "not sure; maybe 4, perhaps 5", "5 dozen")),
        ("3", "Answer: 3 is wrong, it is seven"),
        ("B", "B. is wrong, the capital is Lima"),
    ],
)
def test_guesses_and_denials_are_not_paid(answer, reply):
    assert not CHECKS["auto"](reply, answer)
