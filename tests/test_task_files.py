"""Task files, as people save them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from claw.envs.qa import QA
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


def test_a_numeric_check_finds_a_word_before_training(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    with pytest.raises(ClawError, match="line 2: 'café' is not a number"):
        QA(str(tmp_path / "a.csv"), check="numeric")


def test_with_no_columns_to_look_for_a_row_of_data_is_no_header(tmp_path):
    assert read(tmp_path, "a.csv", ",ask,order\n0,Where?,964\n1,When?,7\n", ())[0] == {"ask": "Where?", "order": "964"}
    with pytest.raises(ClawError, match="line 1 holds a number"):
        read(tmp_path, "b.csv", "Title,2024\nask,order\nWhere?,964\n", ())
