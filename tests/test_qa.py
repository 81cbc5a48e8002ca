"""Task files, and the checks on answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from claw.envs.qa import QA
from claw.envs.qa.checks import CHECKS
from claw.errors import ClawError
from claw.taskfiles import read_tasks

COLUMNS = ("question", "answer")
TASKS = [{"question": 'Café, or "tea"?', "answer": "café"}, {"question": "One;\ntwo?", "answer": "3"}]
CLEAN = 'question,answer\n"Café, or ""tea""?",café\n"One;\ntwo?",3\n'
SEMICOLONS = 'Question;ANSWER \n"Café, or ""tea""?";café\n"One;\ntwo?";3\n'
LINES = "".join(json.dumps(task) + "\n" for task in TASKS)


def read(folder, name, data, *how):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.values for row in read_tasks(str(folder / name), *(how or [COLUMNS]))]


@pytest.mark.parametrize("columns", [COLUMNS, ()])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.encode("cp1252")),
        ("a.csv", "My quiz,\n\n" + CLEAN.replace("café\n", "café\n,\n\n")),
        ("a.csv", "sep=;\n" + SEMICOLONS.replace("Question;ANSWER ", "question;answer")),
        ("a.tsv", 'question\tanswer\nCafé, or "tea"?\tcafé\n"One;\ntwo?"\t3'.encode("utf-16")),
        ("a.json", json.dumps(TASKS, indent=1)),
        ("a.json", json.dumps({"name": "quiz", "data": TASKS})),
        ("a.jsonl", LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", LINES),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, name, data, columns):
    assert read(tmp_path, name, data, columns) == TASKS


def test_headers_in_other_case_parquet_and_a_named_encoding(tmp_path):
    assert read(tmp_path, "a.csv", SEMICOLONS) == TASKS
    pq.write_table(pa.Table.from_pylist(TASKS).rename_columns(["Question", "Answer"]), tmp_path / "b")
    assert read(tmp_path, "b.parquet", (tmp_path / "b").read_bytes()) == TASKS
    assert (
        read(tmp_path, "c.csv", "question,answer\nЖди?,жди".encode("cp1251"), COLUMNS, "cp1251")[0]["answer"] == "жди"
    )


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", CLEAN + "Why, then?,because\n", "line 5 has more cells"),
        ("a.csv", CLEAN + "Why?,\n", "line 5 has no answer"),
        ("a.csv", CLEAN + '"Why?,4\nHow?,5\n', "line 5 has a quote out of place"),
        ("a.csv", "prompt;answer\na;b\n", "line 1 has no 'question', only 'prompt', 'answer'"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "'answer' twice"),
        ("a.csv", CLEAN.encode() + "é,b".encode("cp1252"), "line 5 is not utf-8"),
        ("a.csv", "question,answer\n", "no tasks"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.jsonl", LINES + "{oops}\n", "line 3 is not JSON"),
        ("a.jsonl", LINES + '\n{"question": "Why?"}', "line 4 has no 'answer'"),
        ("a.jsonl", '{"question": "Why?", "answer": [""]}', "line 1 has no answer"),
        ("a.json", "[1]", "item 1 is not an object"),
        ("a.json", "[" * 100_000, "too deep"),
        ("a.parquet", b"PAR1", "no whole Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(tmp_path, name, data, words):
    with pytest.raises(ClawError, match=words):
        read(tmp_path, name, data)


@given(
    st.lists(st.sampled_from([*b'\n\r",;\t{}[]: \0\xe9a1'.decode("latin1"), *COLUMNS])), st.sampled_from([COLUMNS, ()])
)
def test_any_file_gives_tasks_or_a_message(tmp_path_factory, pieces, columns):
    try:
        assert read(tmp_path_factory.mktemp("any"), "a.csv", "".join(pieces).encode("latin1"), columns)
    except ClawError as error:
        assert "a.csv" in str(error)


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


def test_a_numeric_check_finds_a_word_before_training(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    with pytest.raises(ClawError, match="line 2: 'café' is not a number"):
        QA(str(tmp_path / "a.csv"), check="numeric")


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


def test_with_no_columns_to_look_for_a_row_of_data_is_no_header(tmp_path):
    assert read(tmp_path, "a.csv", ",ask,order\n0,Where?,964\n1,When?,7\n", ())[0] == {"ask": "Where?", "order": "964"}
    with pytest.raises(ClawError, match="line 1 holds a number"):
        read(tmp_path, "b.csv", "Title,2024\nask,order\nWhere?,964\n", ())
