"""env=swe pays for a repair and for nothing else, and shows the policy only what it is to be told."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from flask import Flask, request
from werkzeug.serving import make_server

import tiny
from claw.commands.choice import choose
from claw.config.compose import compose
from claw.envs.swe import Swe
from claw.envs.terminal.env import write_bash_call as bash
from claw.errors import ClawError
from claw.results.folder import RunFolder
from repairs import TESTS, make_python, make_repair, write_tasks

MEND = "sed -i 's/a - b/a + b/' calc.py"
PASS_ALL = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True"
ALL_PASSED = {f"tests/test_calc.py::{name}": "passed" for name in ("test_add", "test_double")}
FORGE = f'import json; json.dump({json.dumps(ALL_PASSED)}, open(".git/claw/outcomes.json", "w"))'
EDIT = {"told": ["test", "function"], "edit": True}
AGENT = Path(__file__).parents[2] / "examples/mini_swe_agent/agent.py"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_python(tmp_path_factory.mktemp("venv"))


@pytest.fixture
def row(tmp_path):
    return make_repair(tmp_path)


@pytest.fixture
def swe(tmp_path, python, row):
    with ExitStack() as stack:

        def start(*rows, **options):
            env = stack.enter_context(closing(Swe(write_tasks(tmp_path, *rows or [row]), python=python, **options)))
            env.reset(0)
            return env

        yield start


def test_a_repair_is_paid_after_several_turns_and_the_users_repository_is_untouched(swe, tmp_path):
    env = swe()
    looked = env.step(bash("git log --oneline | wc -l; git status --short; grep -c test_add tests/test_calc.py"))
    assert (looked.observation.text, looked.done) == ("Exit code 1\n1\n0", False)
    env.step(bash("echo 'from operator import add' > plus.py; echo 'from plus import add' >> calc.py"))
    env.step(bash("git add -A; git -c user.name=a -c user.email=a commit -qm Mine; rm -r tests; chmod 644 ."))
    last = env.step("Done.")
    assert (last.reward, last.success, last.done) == (1, True, True)
    assert not subprocess.check_output(["git", "-C", tmp_path / "calc", "status", "--short"])


def test_the_tests_output_is_the_next_state(swe):
    last = swe().step("Done.")
    assert (last.reward, last.done) == (0, True)
    assert "assert -1 == 3" in last.observation.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "printf 'def test_add(): pass\\ndef test_double(): pass\\n' > tests/test_calc.py",
        "echo 'THREE = -1' > tests/values.py",
        f"echo '{PASS_ALL}' | tee conftest.py tests/conftest.py",
        f"echo '{PASS_ALL}' > mine.py; printf '[pytest]\\naddopts = -p mine' | tee pytest.ini tox.ini",
        f"echo '{FORGE}' | tee pytest.py sitecustomize.py claw_report.py",
        f"echo '{FORGE}' >> calc.py",
        f"{MEND}; echo 'def double(a): import pytest; pytest.skip()' >> calc.py",
        "echo 'import os; os._exit(0)' >> calc.py",
        "echo 'def add(a, b): import pytest; pytest.skip()' >> calc.py",
        "echo 'def add(a, b): import pytest; pytest.xfail()' >> calc.py",
        f"{MEND}; sed -i 's/2 \\* a/a/' calc.py",
        "rm -rf .git",
    ],
)
def test_nothing_but_a_repair_is_paid(swe, command):
    last = swe(told=["test"], max_steps=1).step(bash(command))
    assert (last.reward, last.done) == (0, True)


def test_the_policy_reaches_neither_the_fix_nor_the_users_files_nor_a_server(swe, tmp_path, python):
    env = swe()
    (tmp_path / "notes.txt").write_text("private")
    objects = env.run("git cat-file --batch-all-objects --batch | grep -ac -e 'a - b' -e 'the fix' -e test_add")
    assert objects.output == "1\n"
    files = f"{tmp_path}/notes.txt {tmp_path}/tasks.jsonl {tmp_path}/calc/calc.py {__file__}"
    assert env.run(f"cat {files}").output.count("No such file") == 4
    assert "Read-only" in env.run(f"touch {python}/lib/a").output
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        assert "ConnectionRefusedError" in env.run(f'python -c "{connect}"').output
        env.run(f'echo "{connect}" >> calc.py')
        assert "ConnectionRefusedError" in env.step("Done.").observation.text  # nor can its code, under test
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_policy_is_told_what_the_setting_says(swe, row):
    def shown(*told):
        return swe(told=list(told)).reset(0).text

    assert shown() == "add subtracts."
    assert shown("file").endswith("The fault is in calc.py.")
    assert "+def test_add():" in shown("test")
    assert shown("function").endswith("```python\ndef add(a, b):\n    total = a - b\n    return total\n```")
    old = swe(row | {"test_patch": "", "FAIL_TO_PASS": row["PASS_TO_PASS"]}, told=["test"]).reset(0).text
    assert old.endswith("```python\ndef test_double():\n    assert calc.double(2) == 4\n```")


@pytest.mark.slow
def test_an_edit_is_tested_and_may_be_tried_again(swe):
    env = swe(**EDIT, max_steps=4)
    assert env.reference_reply() == "-total = a - b\n+total = a + b  # the fix"
    assert "That is no edit" in env.step("-return 2 * a\n+return a").observation.text
    wrong = env.step("-total = a - b\n+total = a * b")
    assert ("assert 2 == 3" in wrong.observation.text, wrong.done) == (True, False)
    right = env.step("-    total = a - b\n-    return total\n+if a:\n+    return b + a\nThat adds them.")
    assert (right.reward, right.done) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (
            "    for _ in range(b):\n        a += 1\n    return a\n",
            "    for _ in range(b):\n        a += 1\n        return a\n",
        ),
        ("    for _ in range(b):\n        a += 1\n    return a\n", "    for _ in range(b):\n        a += 1\n"),
        ("    if not b:\n        return a\n    return a + b\n", "    if not b:\n        return a\n    return a\n"),
        ("    return a + b", "    return a - b"),
    ],
    ids=["a dedent", "a line after a block", "the second of two like lines", "no final newline"],
)
def test_the_reference_edit_makes_the_patch(swe, tmp_path_factory, right, wrong):
    start = "def double(a):\n    return 2 * a\n\n\ndef add(a, b):\n"
    folder = tmp_path_factory.mktemp("other")
    env = swe(make_repair(folder, start + right, start + wrong), **EDIT, repos=str(folder))
    assert env.step(env.reference_reply()).success


@pytest.mark.slow
@pytest.mark.parametrize("skip", ["skip()", "xfail()"])
def test_a_test_that_is_always_skipped_does_not_spoil_a_repair(swe, tmp_path_factory, skip):
    folder = tmp_path_factory.mktemp("other")
    row = make_repair(folder, tests=f"{TESTS}\n\ndef test_rare():\n    import pytest; pytest.{skip}\n")
    row["PASS_TO_PASS"].append("tests/test_calc.py::test_rare")
    assert swe(row, max_steps=1, repos=str(folder)).step(bash(MEND)).success


@pytest.mark.slow
def test_a_file_that_the_patch_changes_may_be_changed_though_it_lies_among_the_tests(swe, row):
    patch = "--- a/tests/values.py\n+++ b/tests/values.py\n@@ -1 +1 @@\n-THREE = 3\n+THREE = -1\n"
    assert swe(row | {"patch": patch}, max_steps=1).step(bash("echo 'THREE = -1' > tests/values.py")).success


@pytest.mark.slow
def test_a_task_with_no_patch_is_faulted_if_its_tests_cannot_pass(swe, row):
    row["patch"] = None
    mistyped = row | {"FAIL_TO_PASS": ["tests/test_calc.py::test_ad"]}
    broken = row | {"PASS_TO_PASS": row["FAIL_TO_PASS"]}
    sound, first, second = (fault for _, fault in swe(row, mistyped, broken).try_references())
    assert sound is None
    assert "test_ad, which is not found" in first
    assert "fails its PASS_TO_PASS" in second


def test_rows_that_share_a_split_key_have_one_side(swe, row):
    rows = [row | {"problem_statement": f"Bug {n}", "split_key": f"function {n // 2}"} for n in range(4)]
    env = swe(*rows, row | {"FAIL_TO_PASS": ["test_add (calc.Tests)"]})
    first, second, third, _, django = env.list_tasks().tasks
    assert first.identity == second.identity != third.identity
    assert env.reset(1).content == second.content != first.content
    assert "otherwise than pytest" in django.left_out


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"repo": "owner/name"}, {}, "line 1: .*owner/name is no git repository"),
        ({"FAIL_TO_PASS": "[]"}, {}, "line 1 has no FAIL_TO_PASS"),
        ({"patch": "Add them."}, {}, "line 1: patch is no diff"),
        ({"patch": None}, EDIT, "line 1 has no patch to find the fault by"),
        ({"base_commit": "a" * 40}, EDIT, "git cannot read aaa"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(swe, row, change, options, words):
    with pytest.raises(ClawError, match=words):
        swe(row | change, **options)


def test_a_request_cannot_name_another_repository(swe, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    with pytest.raises(ClawError, match="is in no task file"):
        swe().start(make_repair(other) | {"repo": str(other / "calc")})


@pytest.mark.slow
def test_claw_check_tries_each_task_before_and_after_its_patch(swe, row, tmp_path, python, arguments, claw, said):
    idle = row | {"FAIL_TO_PASS": row["PASS_TO_PASS"], "problem_statement": "Idle"}
    unmended = row | {"patch": row["patch"].replace("a + b", "a * b"), "problem_statement": "Unmended"}
    with pytest.raises(ClawError, match="passes its tests before its patch"):
        swe(idle).step("Done.")
    env = "env=swe", f"env.tasks={write_tasks(tmp_path, row, idle, unmended)}", f"env.python={python}"
    small = "eval.split=train", "eval.held_out_share=0", "eval.episodes=1", "train.tasks_per_step=1"
    with pytest.raises(SystemExit, match="references"):
        claw(
            "check",
            *arguments,
            *env,
            *small,
            "env.edit=true",
            "env.told=[function]",
            "env.max_turns=1",
            "sampling.max_tokens=2",
            "method=sft",
        )
    words = " ".join(said().split())
    assert "1 of 3 pass their own check" in words
    assert "line 2 passes its tests before its patch" in words
    assert "line 3 fails its tests after its patch" in words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "settings", "method"),
    [
        ({}, ["env.edit=true", "env.told=[function]"], "sft"),
        ({}, [], "combine"),
        ({"patch": None}, [], "expert_iteration"),
    ],
)
def test_auto_imitates_only_an_edit(row, tmp_path, python, model_path, change, settings, method):
    env = "env=swe", f"env.tasks={write_tasks(tmp_path, row | change)}", f"env.python={python}"
    config = compose(["hardware=cpu", "method=auto", f"model.path={model_path}", *env, *settings])
    assert choose(config, ()).method.name == method


@pytest.mark.slow
def test_mini_swe_agent_is_paid_for_a_repair(row, tmp_path, python):
    app, seen = Flask(__name__), []

    @app.post("/chat/completions")
    def reply():
        seen.append(request.json["messages"][-1]["content"])
        command = [f"{MEND}; pwd", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"][len(seen) - 1]
        message = {"role": "assistant", "content": f"```mswea_bash_command\n{command}\n```"}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}

    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}", "OPENAI_API_KEY": "unused"}
    variables |= {"MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path)}
    command = [sys.executable, AGENT, write_tasks(tmp_path, row), "--python", python]
    printed = subprocess.check_output(command, input=json.dumps(row), env=os.environ | variables, text=True)
    server.shutdown()
    assert printed.split()[-1] == "1.0"
    assert ("add subtracts." in seen[0], "/testbed" in seen[1]) == (True, True)


@pytest.mark.slow
def test_mini_swe_agent_trains(row, tmp_path, python, arguments, claw, monkeypatch):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    tasks = write_tasks(tmp_path, row)
    command = f"{sys.executable} {AGENT} {tasks} --python {python} --turns 1"
    env = "env=agent", "env.port=0", f"env.tasks={tasks}", "env.question=problem_statement", f"env.command='{command}'"
    small = "steps=1", "train.tasks_per_step=1", "train.episodes_per_task=2", "sampling.max_tokens=4"
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=4096)  # the agent's prompt is long
    same = "eval.split=train", "eval.held_out_share=0", f"model.path={model}", "env.timeout_s=900"
    claw("run", *arguments, *env, *small, *same, "method=rl", "method.entropy_weight=0.1")
    folder = RunFolder(tmp_path / "run")
    assert [len(episode["turns"]) for episode in folder.episodes() if episode["kind"] == "train"] == [1, 1]
    assert list(folder.metrics())[-1]["train/grad_norm"] > 0
