"""Each of claw's own parsers reads any input, or refuses it in words."""

import json
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import seeing
import tiny
from chatting import assistant, user
from claw.agents.results import read_result
from claw.compat.vagen import VagenFrozenLake
from claw.compat.vagen.games import RenderMode
from claw.config.arguments import parse_arguments
from claw.data.taskfiles import read_tasks
from claw.data.taskfiles.conversations import read_conversations
from claw.endpoint.constraints import grammar_for
from claw.endpoint.request import ChatRequest
from claw.engines.policy import Policy
from claw.envs.qa import QA
from claw.envs.qa.checks import CHECKS
from claw.envs.sokoban import Sokoban
from claw.envs.sql import Sql
from claw.envs.sql.queries import is_ordered, query_in, with_strict_names
from claw.envs.sql.references import rows_match_answer
from claw.errors import ClawError
from claw.markup import parse
from claw.pictures import Picture, bytes_of_url
from claw.records import Failure
from claw.rewards.judge.verdicts import read_vote
from claw.runtime.calls import CallError
from claw.runtime.http.bodies import ApiError
from claw.templates import Template
from fuzzing import FUZZ, PIECES, VALUES, spoilt, texts

NUMBERS = [
    *"0139.,-\N{MINUS SIGN}/%$€^e ()²٣½",
    "000",
    "1e999",
    "nan",
    "million",
    "km",
    "Answer: ",
    r"\frac{",
    r"\boxed{",
    "}",
    "####",
]
SQL = ["SELECT ", "WITH ", "ORDER BY ", "```sql\n", "```", "--", "/*", "*/", *"'\"`[]();\n a1"]
SETTINGS = [*"=.,[]{}'\"\\:#*&!- \na1", "${", "yes", "null", "env.prompt=", "???", "!!python/none", "2026-13-45"]
FUNCTION = {"name": "f", "strict": True, "parameters": {"type": "object", "properties": {"x": {"enum": [1, "a"]}}}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
CONVERSATION = {"messages": [user("a"), CALLING, {"role": "tool", "content": "b"}, assistant("c")], "tools": [FUNCTION]}


@FUZZ
@given(texts(PIECES))
def test_any_reply_is_read_as_calls_as_a_vote_and_as_a_move(reply):
    assert all(isinstance(json.loads(call["arguments"]), dict) for call in parse(reply, tools=True, final=True).calls)
    with suppress(CallError):
        assert read_vote(reply)[0] in (-1, 0, 1)
    for env in (Sokoban(choices=False), Sql(), VagenFrozenLake(render_mode=RenderMode.text, use_state_reward=True)):
        with closing(env):
            env.reset(0)
            assert -2 <= env.step(reply).reward <= 12
    for name in ("exact", "numeric"):
        assert not CHECKS[name](reply, "271828")


@pytest.mark.parametrize("piece", [*PIECES[:4], "<think>", "<tool_call>{", r"\boxed{", "[", "a ", "(1, "])
def test_a_long_run_of_one_piece_is_read_too(piece):
    test_any_reply_is_read_as_calls_as_a_vote_and_as_a_move.hypothesis.inner_test(piece * 5000)


@FUZZ
@given(
    st.sampled_from([".csv", ".tsv", ".json", ".jsonl", ".parquet"]),
    st.lists(
        st.sampled_from([b"question", b"answer", b"PAR1", *(bytes([b]) for b in b',;\t"\n\r{}[]: 1\0\xff\xfe\xe9')]),
        max_size=30,
    ).map(b"".join),
    st.sampled_from([(), ("question", "answer")]),
)
def test_a_task_file_is_read_or_refused_by_its_name(suffix, data, columns):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"tasks{suffix}")).write_bytes(data)
        try:
            rows = QA(str(path)).rows if columns else read_tasks(str(path))
            assert all(set(columns) <= set(row.values) for row in rows)
        except ClawError as error:
            assert path.name in str(error)


@FUZZ
@given(texts(NUMBERS), texts(NUMBERS))
def test_any_number_equals_itself_and_no_reply_without_it(reply, answer):
    assert CHECKS["exact"](answer, answer)
    if CHECKS["numeric"](reply, answer):
        assert any(map(str.isnumeric, reply)) and any(map(str.isnumeric, answer))
    assert rows_match_answer([(answer,)], answer)
    assert not rows_match_answer([], answer)
    assert not rows_match_answer([(1.5, None), (reply, b"a")], answer)


@FUZZ
@given(texts(SQL), VALUES)
def test_any_text_is_searched_for_a_query(text, answer):
    assert (query_in(text) or "").strip(";") in text
    assert "ORDER BY" in text or not is_ordered(text)
    assert not rows_match_answer([(271828, text)], answer)
    assert with_strict_names(text) == text or '"' in text


@FUZZ
@given(st.lists(texts(SETTINGS), max_size=3))
def test_any_command_line_is_read_or_refused(arguments):
    with suppress(ClawError):
        assert isinstance(parse_arguments(arguments), dict)


@FUZZ
@given(
    spoilt(CONVERSATION) | spoilt({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]})
)
def test_a_conversation_is_read_or_refused_by_its_files_name(row):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chats.jsonl")).write_text(json.dumps(row))
        try:
            assert all(one.values["messages"] for one in read_conversations(str(path)))
        except ClawError as error:
            assert path.name in str(error)


@FUZZ
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 700), st.binary(max_size=4), st.integers(0, 800))
def test_a_damaged_picture_is_refused_or_can_be_drawn(kind, at, noise, kept):
    data = seeing.png(size=(9, 7), kind=kind)
    at %= len(data)
    with suppress(ClawError):
        picture = Picture(bytes_of_url(seeing.data_url(data[:at] + noise + data[at + len(noise) :][:kept])))
        assert picture.image().size == picture.size


@FUZZ
@given(st.fixed_dictionaries({"reward": VALUES}, optional=dict.fromkeys(["success", "hint", "log_metrics"], VALUES)))
def test_a_programs_result_is_finite_or_a_failure(said):
    if not isinstance(result := read_result(said), Failure):
        assert np.isfinite(result.reward).all()


@pytest.fixture(scope="module")
def policy():
    return Policy(None, Template(tiny.make_tokenizer(), [0], {}), 512)


@FUZZ
@given(
    spoilt({"tools": [{"function": FUNCTION}]})
    | spoilt({"response_format": {"type": "json_schema", "json_schema": {"schema": FUNCTION["parameters"]}}})
)
def test_a_schema_becomes_a_grammar_or_is_refused(policy, options):
    with suppress(ApiError, ValidationError):
        request = ChatRequest.model_validate(
            {"messages": [user("go")]} | (options if isinstance(options, dict) else {})
        )
        assert (grammar := grammar_for(request, policy, "")) is None or not grammar.matcher().is_error()
