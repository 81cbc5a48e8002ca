"""`reward=function` with claw's, TRL's and verl's kinds of function, and with ones that never return."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from inspect import signature
from types import SimpleNamespace

import psutil
import pytest

import reward_functions
from chat_templates import family_tokenizer
from claw.cli import COMMANDS
from claw.commands.build import build
from claw.commands.check import check
from claw.config.compose import compose
from claw.errors import ClawError
from claw.records import ClientCall, Completion, Episode, Group, Prompt, Turn
from claw.results.folder import RunFolder
from claw.results.scores import best_step, merits_of
from claw.rewards.conventions import convention_of
from claw.rewards.function import Function
from claw.rewards.mix import Mix
from processes import assert_gone, started

QA = "env=qa", "env.tasks=quiz.csv"


def scored(scorer, *replies, row=None, settings=QA, **options):
    if isinstance(scorer, str):
        scorer = Function(scorer if "." in scorer else f"reward_functions.{scorer}", **options)
    asked, ids = [{"role": "user", "content": "Hi"}], Completion((1,), (-1.0,), 1.0, 0, "stop")
    episodes = [Episode(0, [Turn(asked, Prompt((1,)), ids, reply, next_state="Wrong.")], row=row) for reply in replies]
    for episode in episodes:
        episode.turns[0].feedback.checked = (row or {}).get("answer") is not None
    scorer.open(SimpleNamespace(config=compose(list(settings)), stop_requested=lambda: False))
    with closing(scorer):
        scorer.score([Group(episodes)])
    return episodes


def results(episodes):
    return [episode.failure.cause if episode.failure else episode.outcome for episode in episodes]


@pytest.mark.parametrize(("answer", "success"), [(None, True), ("4", False)])
def test_a_function_gets_the_row_and_decides_success_only_where_there_is_no_answer(answer, success):
    (episode,) = scored("by_row", "a", row={"points": 3, "answer": answer})
    assert (episode.outcome, episode.success) == (3, success)


def test_quick_calls_come_in_order_in_one_processes_main_thread():
    assert results(scored("counting", *"abcde", parallel=1)) == [1, 2, 3, 4, 5]


def test_in_process_shares_the_runs_own_state():
    before = next(reward_functions.calls)
    assert results(scored("counting", "a", in_process=True)) == [before + 1]


def test_async_calls_run_together():
    assert results(scored("meeting", *"a" * 20, parallel=1)) == [1] * 20


def test_a_trl_function_gets_columns_and_may_pass_and_log():
    episodes = scored("trl_text", "abc", "pass", row={"prompt": "Hi", "points": 2})
    assert results(episodes) == [2, "unscored"]
    assert episodes[0].measures == {"function/size": 2, "function/length": 3}


@pytest.mark.parametrize("row", [None, {"question": "Hi"}, {"prompt": [{"role": "user", "content": "Hi"}]}])
def test_completions_are_messages_unless_the_prompt_column_is_text(row):
    assert results(scored("trl_messages", "a", "abc", row=row)) == [3, 5]


def test_a_trl_function_that_does_not_fit_says_why():
    assert "a list of 2 rewards" in scored("trl_short", "a", "b")[1].failure.detail
    with pytest.raises(ClawError, match="needs 'points', and the tasks' columns are: question"):
        scored("trl_text", "a", row={"question": "Hi"})


def test_in_a_mix_a_function_that_passes_leaves_the_episode_to_the_others():
    own = {"_target_": "claw.rewards.function.Function"}
    parts = {name: own | {"function": f"reward_functions.{name}"} for name in ("trl_text", "hanging")}
    episodes = scored(Mix(parts), "a", "pass", row={"prompt": "Hi", "points": 2})
    assert (results(episodes), episodes[0].success) == ([3, 1], False)


@pytest.mark.slow
def test_trls_own_functions():
    replies = r"<think>Hm.</think>\boxed{\frac{1}{2}}", r"\boxed{3}"
    row = {"prompt": "Hi", "answer": r"$\frac{1}{2}$"}
    assert results(scored("trl.rewards.accuracy_reward", *replies, row=row)) == [1, 0]
    assert results(scored("trl.rewards.think_format_reward", *replies, row=row)) == [1, 0]


def test_a_verl_function_gets_verls_columns_or_the_answer():
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 4}}
    right, wrong = scored(reward_functions.__file__, "7", "8", row=row, arguments={"bonus": 2})
    assert (right.outcome, right.success, wrong.outcome, wrong.success) == (3, True, 2, False)
    assert right.measures == {"function/acc": 1, "function/index": 4, "function/source": len("gsm8k")}
    by_path = f"{reward_functions.__file__}:verl_short"
    assert results(scored(by_path, "7", "8", row={"gold": "7"}, settings=(*QA, "env.answer=gold"))) == [1, 0]


@pytest.mark.parametrize(
    ("source", "words"), [(None, "There is no file"), ("x = (", "SyntaxError"), ("x = 1", "no attribute 'name'")]
)
def test_a_file_that_cannot_be_loaded_is_a_short_error(tmp_path, source, words):
    if source:
        (tmp_path / "own.py").write_text(source)
    with pytest.raises(ClawError, match=words):
        Function(f"{tmp_path}/own.py:name")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "replies"),
    [("hanging", ["sleep", "loop", "power"]), ("awaiting", ["await"]), ("awaiting", ["await", "loop"])],
)
def test_a_call_that_never_returns_costs_only_its_episode(function, replies):
    episodes = scored(function, "a", *replies, "b", timeout_s=1)
    assert results(episodes) == [1, *["reward_timeout"] * len(replies), 1]
    assert "reward.timeout_s" in episodes[1].failure.detail


def test_so_does_one_that_crashes():
    assert results(scored("hanging", "crash", "a")) == ["reward_error", 1]


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_reward_hangs(arguments, tmp_path):
    stuck = "reward=function", "reward.function=reward_functions.stuck_in_training", "reward.timeout_s=600"
    with started("claw.run", *arguments, "env=bandit", *stuck, until="stuck\n") as (process, _, _):
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 130
    assert_gone(children)
    assert RunFolder(tmp_path / "run").checkpoints.latest() == 1


@pytest.mark.slow
def test_check_counts_references_and_shows_a_prompt(arguments, tmp_path, said):
    rows = [{"question": f"[bold]Say {n}", "answer": str(n)} for n in range(30)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ClawError, match="references"):
        check(compose([*arguments, "env=qa", f"env.tasks={tmp_path}/a.jsonl", "env.check=reward_functions.not_seven"]))
    shown = said()
    assert "[bold]Say" in shown
    assert "<|start|>user" in shown
    assert "29 of 30 pass their own check" in " ".join(shown.split())
    assert "line 8 has the reference" in " ".join(shown.split())


@pytest.mark.slow
def test_a_file_with_no_answers_trains_on_a_trl_function_and_claims_no_success(arguments, tmp_path, said):
    rows = [{"prompt": "Hi " * n, "points": n % 2} for n in range(1, 31)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = "env=qa", f"env.tasks={tmp_path}/a.jsonl", "env.question=prompt", "sampling.max_tokens=2"
    with build(compose([*arguments, *tasks, "reward=function", "reward.function=reward_functions.trl_points"])) as loop:
        loop.run(stop_requested=lambda: False)
    assert {(row["outcome"], row["success"]) for row in RunFolder(tmp_path / "run").episodes()} == {(0, 0), (1, 0)}
    last = RunFolder(tmp_path / "run").metrics()[-1]
    assert ([key for key in last if "success" in key], last["eval/unchecked"], "eval/outcome" in last) == ([], 1, True)
    assert RunFolder(tmp_path / "run").summary()["evaluation"] == {}
    COMMANDS["eval"]([str(tmp_path / "run"), "trust=true"])
    shown = said()
    assert (shown.count("success is not measured"), "success 0" in shown) == (2, False)


def test_where_success_is_not_measured_the_best_checkpoint_has_the_best_outcome():
    rows = [{"step": step, "validation/unchecked": 1, "validation/outcome": one} for step, one in enumerate([1, 3, 2])]
    assert best_step(merits_of(rows)) == 1


def given_to(function, turns):
    """The first argument that a function gets for one episode."""
    (call,) = convention_of("f", signature(function), {}).calls([Episode(0, turns)])
    return call.positional[0] if call.positional else call.keywords["completions"][0]


def test_a_trl_function_gets_what_trls_own_parser_gives():
    from trl.chat_template_utils import add_response_schema, parse_response, qwen3_chat_template

    tokenizer = family_tokenizer("qwen3")
    tokenizer.chat_template = qwen3_chat_template
    reply = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>'
    asked, ids = [{"role": "user", "content": "Hi"}], Completion((1,), (-1.0,), 1.0, 0, "stop")
    prefix = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    expected = parse_response(add_response_schema(tokenizer), tokenizer.encode(reply + "<|im_end|>"), prefix=prefix)
    calling = Turn(asked, Prompt((1,)), ids, reply, "", [{"name": "add"}], next_state="4", next_role="tool")
    turns = [calling, Turn(asked, Prompt((1,)), ids, "Four.", next_state="Right.")]
    result, last = {"role": "tool", "name": "add", "content": "4"}, {"role": "assistant", "content": "Four."}
    assert given_to(lambda completions: 0, turns) == [expected, result, last]
    assert given_to(lambda messages: 0, turns)[1] == last | {"content": reply, "tool_calls": expected["tool_calls"]}
    calling.reply, calling.client = 'add({"a": 3})', ClientCall(received=expected)  # as an agent program's turn has it
    assert given_to(lambda completions: 0, turns) == [expected, result, last]


def test_a_verl_batch_function_gets_lists():
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 4}}
    right, wrong = scored("verl_batch", "7", "8", row=row, arguments={"bonus": 2})
    assert (right.outcome, right.success, wrong.outcome, wrong.success) == (3, True, 2, False)
    assert right.measures == {"function/acc": 1, "function/index": 4, "function/source": len("gsm8k")}


@pytest.mark.parametrize("function", ["wrongly_annotated", "reads_text"])
@pytest.mark.parametrize("row", [{"question": "Hi"}, {"prompt": [{"role": "user", "content": "Hi"}]}])
def test_a_trl_function_gets_the_form_that_it_reads(function, row):
    scorer = Function(f"reward_functions.{function}", in_process=True)
    assert results(scored(scorer, "a", "abc", row=row)) == [1, 3]
    assert results(scored(scorer, "ab", row=row)) == [2]


def test_signals_on_a_thread_that_cannot_hand_over_get_advice_that_works():
    with ThreadPoolExecutor(1) as thread:
        (episode,) = thread.submit(scored, "counting", "a", in_process=True).result()
        assert "reward.function=FILE.py:NAME" in episode.failure.detail
        assert results(thread.submit(scored, f"{reward_functions.__file__}:counting", "a").result()) == [1]
