"""`env=sql` on a user's own database."""

import csv
import json
import re
import sqlite3
from contextlib import closing

import pytest
from test_games import call

from claw.config.compose import compose
from claw.envs.sql import Sql
from claw.errors import ClawError
from claw.results.folder import RunFolder

SHOP = """
CREATE TABLE customers(id INTEGER PRIMARY KEY, name TEXT, "post code" TEXT);
CREATE TABLE orders(customer INTEGER REFERENCES customers(id), price REAL);
INSERT INTO customers VALUES (1, 'Zoë', '0150'), (2, 'Al', '2000'), (3, 'Bo', '2000');
INSERT INTO orders VALUES (1, 0.1), (1, 0.2), (2, 99.7);
"""
NAMES = "SELECT name FROM customers"


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "my shop?#1.sqlite")) as connection:
        connection.executescript(SHOP)
    return str(path)


def write(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def asked(database, **task):
    sql = Sql(database=database, query_timeout_s=30)
    sql.start({"question": "Who?"} | task)
    return sql


def test_the_schema_is_shown_and_the_tool_only_with_several_turns(database):
    assert Sql(database=database).system_prompt.endswith(
        'customers(id INTEGER, name TEXT, "post code" TEXT)\n'
        "orders(customer INTEGER REFERENCES customers(id), price REAL)"
    )
    for turns in (1, 2):
        options = compose(["env=sql", f"env.database='{database}'", f"env.max_turns={turns}"]).env.options
        assert len(Sql(**options).start({"question": "Who?", "query": NAMES}).tools) == turns - 1


@pytest.mark.parametrize(
    ("reference", "reply", "right"),
    [
        (NAMES, f"{NAMES} ORDER BY name", True),
        (NAMES, f"<think>SELECT 1</think>Use this:\n```sql\n{NAMES.lower()}\n```\nIt will select them.", True),
        (NAMES, f"{NAMES} WHERE name != ';'; This lists the names.", True),
        (NAMES, f"The query is `{NAMES}`.", True),
        (NAMES, f"WITH c AS ({NAMES}) SELECT * FROM c", True),
        (NAMES, f"{NAMES}\n\nWHERE id > 0\n\nThis query lists the names.", True),
        (NAMES, f"Select the names with a SELECT statement:\n{NAMES};", True),
        (NAMES, f"Query: {NAMES} WHERE id IN (\n SELECT id FROM customers)", True),
        (NAMES, f'Here it is: WITH "c" AS MATERIALIZED ({NAMES}) SELECT * FROM c', True),
        (NAMES, """SELECT value FROM json_each('["Al", "Bo", "Zoë"]')""", True),
        (NAMES, "Al, Bo, Zoë", True),
        (f"{NAMES} ORDER BY name", "Bo, Al, Zoë", False),
        (NAMES, "Al, Bo", False),
        (NAMES, f"{NAMES} LIMIT 2", False),
        (NAMES, "SELECT name, id FROM customers", False),
        (f"{NAMES} ORDER BY name", NAMES, False),
        (f"SELECT * FROM ({NAMES} ORDER BY name) WHERE name != 'order by'", NAMES, True),
        ('SELECT "post code" FROM customers', 'SELECT DISTINCT "post code" FROM customers', False),
        ("SELECT sum(price) FROM orders WHERE customer = 1", "SELECT 0.3", True),
        ("SELECT count(*) FROM orders", "SELECT total(1) FROM orders", True),
        ("SELECT count(*) FROM orders", "There are 3.", True),
        ("SELECT count(*) FROM orders", "There are 4.", False),
        (f"{NAMES} WHERE 0", "I do not know.", False),
        (f"{NAMES} WHERE 0", "", False),
    ],
)
def test_a_reply_is_right_when_its_rows_are_the_references(database, reference, reply, right):
    step = asked(database, query=reference).step(reply)
    assert (step.success, step.reward, step.done) == (right, right, True)
    assert step.info == {"hint": f"Reply with exactly this: {reference}"}


@pytest.mark.parametrize(
    ("answer", "query", "right"),
    [
        ("3", "SELECT count(*) FROM orders", True),
        (3.0, "SELECT count(*) FROM orders", True),
        ("3", "SELECT id FROM customers", False),
        ("33.33", "SELECT avg(price) FROM orders", True),
        ("None", f"{NAMES} WHERE 0", True),
        ("0.50", "SELECT 0.54", False),
        ("0.33, 0.67", "SELECT 2.0 / 3, 1.0 / 3", True),
        ("$1,250", "SELECT 1250", True),
        ("1,250", "SELECT 1, 250", False),
        ("5 km", "SELECT '5 kg'", False),
        ("33", "SELECT avg(price) FROM orders", False),
        ("zoë", f"{NAMES} WHERE id = 1", True),
        ("150", 'SELECT "post code" FROM customers WHERE id = 1', False),
        ("Al, Bo; Zoë", NAMES, True),
        (["Bo", "Al", "Zoë"], NAMES, True),
        ('[["Al", 2]]', "SELECT name, id FROM customers WHERE id = 2", True),
        ([["Al", 2]], "SELECT id, name FROM customers WHERE id = 2", False),
        (NAMES, NAMES, True),
    ],
)
def test_the_reference_may_be_an_answer(database, answer, query, right):
    sql = asked(database, answer=answer)
    assert sql.step(query).success == right
    assert sql.step(sql.reference_reply()).success


def test_without_the_tool_a_reference_query_takes_only_a_query(database):
    sql = Sql(database=database, tool=False)
    sql.start({"question": "How many?", "query": "SELECT count(*) FROM orders"})
    assert sql.step("SELCT count(*) FROM orders LIMIT 3").observation.text == "Wrong. The reply holds no query."


def test_full_text_search_can_be_read(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('red lamp')")
    assert asked(database, answer="red lamp").step("SELECT body FROM notes WHERE notes MATCH 'lamp'").success


def test_the_error_or_the_wrong_rows_are_the_next_state(database):
    sql = asked(database, query=NAMES)
    assert sql.step("SELECT nome FROM customers").observation.text == "Error: no such column: nome"
    assert sql.step(f"{NAMES} LIMIT 1").observation.text == 'Wrong. The query gives [["Zoë"]]'
    failed, found = sql.step(call("SELECT nome FROM customers")), sql.step(call(NAMES))
    assert (failed.done, failed.info["verdict"], failed.info["hint"].endswith(NAMES)) == (False, -1, True)
    assert (found.done, json.loads(found.observation.text)) == (False, [["Zoë"], ["Al"], ["Bo"]])


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM orders",
        "ATTACH 'other' AS other",
        "VACUUM INTO 'copy'",
        "PRAGMA user_version = 1",
        "UPDATE sqlite_master SET sql = 1",
    ],
)
def test_nothing_is_written(database, tmp_path, monkeypatch, query):
    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert asked(database, query=NAMES).step(call(query)).observation.text.startswith("Error")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT printf('%.*c',2000000000,'x')",
        "WITH RECURSIVE c(s) AS (SELECT printf('%.*c',19000,'a') UNION ALL SELECT s FROM c) "
        "SELECT count(*) FROM c WHERE s LIKE '%' || printf('%.*c',9000,'a') || 'b'",
    ],
)
def test_a_query_that_sqlite_cannot_interrupt_is_ended(database, own, query):
    sql = Sql(database=database if own else None, query_timeout_s=0.3)
    assert sql.step(call(query)).observation.text == "Error: interrupted: it took longer than 0.3 s"


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("question", "query"), ("Who?", NAMES), ("What?", "SELECT item FROM orders")], "line 3.*no such column"),
        ([("question", "SQL", "answer"), ("Who?", "", "Al"), ("What?", "", "")], "line 3 has no sql or answer"),
    ],
)
def test_a_bad_reference_is_found_before_training(database, tmp_path, rows, words):
    with pytest.raises(ClawError, match=words):
        Sql(write(tmp_path / "questions.csv", *rows), database=database)


def test_a_misspelt_name_in_double_quotes_gets_one_warning(database, tmp_path, said):
    queries = ['SELECT "name" FROM customers', *['SELECT "nome" FROM customers'] * 2]
    Sql(write(tmp_path / "a.csv", ("question", "query"), *[("Who?", query) for query in queries]), database=database)
    assert re.findall(r"line (\d): no such column: nome", " ".join(said().split())) == ["3"]


def test_references_under_another_name_are_asked_for(database, tmp_path):
    tasks = write(tmp_path / "questions.csv", ("question", "gold"), ("Who?", NAMES))
    assert "env.answer" in Sql(tasks, database=database).why_no_rewards()
    sql = Sql(tasks, answer="gold", database=database)
    sql.reset(0)
    assert sql.step(NAMES).success


def test_a_tasks_own_system_message_does_not_hide_the_schema(database):
    sql, task = Sql(database=database), {"messages": [{"role": role, "content": "Hi"} for role in ("system", "user")]}
    for _ in range(2):
        assert sql.start(task).history[0]["content"].count("orders(customer") == 1


def test_a_bad_database_is_refused(tmp_path):
    tasks = write(tmp_path / "questions.csv", ("question", "query"), *[("Who?", NAMES)] * 9)
    (tmp_path / "empty").touch()
    for name, words in {"absent": "no file", "empty": "no tables", "questions.csv": "not a database"}.items():
        with pytest.raises(ClawError, match=words):
            Sql(tasks, database=str(tmp_path / name))
    with pytest.raises(ValueError, match=r"need env\.database"):
        Sql(tasks)


@pytest.mark.slow
def test_a_run_scores_all_of_its_test_file_and_trains_on_none_of_it(database, tmp_path, arguments, claw, said):
    questions = [(f"What is {number}?", f"SELECT {number}") for number in range(80)]
    tasks = write(tmp_path / "train.csv", ("question", "query"), *[(q.upper(), sql) for q, sql in questions[:20]])
    test = write(tmp_path / "test.csv", ("question", "query"), *questions[4:])
    files = f"env.database='{database}'", f"env.tasks={tasks}", f"env.test_tasks={test}"
    settings = [one for one in arguments if not one.startswith("eval.episodes")]
    claw("run", *settings, "env=sql", *files, "env.max_turns=1", "sampling.max_tokens=2")
    folder = RunFolder(tmp_path / "run")
    trained = {row["turns"][0]["messages"][-1]["content"] for row in folder.episodes() if row["kind"] == "train"}
    assert trained <= {f"WHAT IS {number}?" for number in range(4)}
    assert (folder.metrics()[-1]["eval/episodes"], folder.metrics()[-1]["train/grad_norm"] > 0) == (76, True)
    claw("eval", "run", "eval.episodes=5")
    assert "of 5 tasks of" in said()
    claw("eval", "run", f"env.test_tasks={tasks}")
    assert f"trained on {len(trained)} of these" in said()
    with pytest.raises(SystemExit, match="trained on some"):
        claw("eval", "run", "env.test_tasks=null")
