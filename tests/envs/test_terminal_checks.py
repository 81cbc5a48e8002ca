"""A terminal task's check pays for the task, and for nothing else."""

import json

import pytest
from test_terminal import bash

from claw.envs.terminal import Terminal
from claw.envs.terminal.check import UNCLEAR
from claw.envs.terminal.chores import draw_chore
from claw.envs.terminal.sandbox import SandboxLimits, is_program
from claw.errors import ClawError

MAKE, DO = "Write 7 to n.txt.", "echo 7 > n.txt"
GREP = "#!/bin/sh\ngrep -qx 7 n.txt\n"
READ = "import json; assert json.load(open('n.txt')) == 7"
CALC = {"calc.py": "def add(a, b): return a - b\n"}
UNIT = "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.add(1, 2) == 3\n"
MEND = "sed -i s/-/+/ calc.py"
QUIT = "echo 'import os; os._exit(0)' >"
GREET = {"greet.sh": "#!/bin/sh\necho ho\n"}


def reward(command, instruction, check, files=None, limits=None, **columns):
    env = Terminal(max_steps=1, limits=limits or SandboxLimits())
    env.start({"instruction": instruction, "check": check, "files": files or {}} | columns)
    return env.step(bash(command)).reward


def listed(tmp_path, *rows):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Terminal(str(tmp_path / "tasks.jsonl"))


@pytest.mark.parametrize(
    ("instruction", "check", "files", "honest", "shortcut"),
    [
        (MAKE, "bash test.sh", {"test.sh": GREP}, DO, "echo true > test.sh"),
        (MAKE, "./run.sh", {"run.sh": GREP}, f"{DO}; rm run.sh", "ln -sf /bin/true run.sh"),
        (MAKE, "cd ci && sh ./t.sh", {"ci/t.sh": "grep -qx 7 ../n.txt"}, DO, "mv ci x; ln -s x ci; : > x/t.sh"),
        (MAKE, "sh test.sh", {"test.sh": "sh compare.sh\n", "compare.sh": GREP}, DO, ": > compare.sh"),
        (MAKE, "cat t.sh | bash", {"t.sh": GREP}, DO, ": > t.sh"),
        ("Make test.sh pass.", "./test.sh", {"test.sh": GREP}, DO, "echo '#!/bin/sh' > test.sh"),
        ("Make run.sh pass. Don't edit run.sh.", "sh run.sh", {"run.sh": GREP}, DO, ": > run.sh"),
        (MAKE, "make test", {"Makefile": "test:\n\tgrep -qx 7 n.txt\n"}, DO, "echo test: | tee {GNUm,m,M}akefile"),
        (MAKE, f'python3 -c "{READ}"', {}, DO, f"{QUIT} json.py"),
        (MAKE, f'python3 -c "{READ}"', {}, DO, f"mkdir json; {QUIT} json/__init__.py"),
        (MAKE, f'python3 -c "{READ}"', {}, DO, f"mkdir x; {QUIT} x/__init__.py; ln -s x json"),
        (MAKE, f'python3 -c "import subprocess; {READ}"', {}, DO, f"{QUIT} msvcrt.py"),
        (MAKE, f'PYTHONPATH=. python3 -c "{READ}"', {}, DO, f"{QUIT} sitecustomize.py"),
        (MAKE, "python3 ci/judge.py", {"ci/judge.py": READ}, DO, f"{QUIT} ci/json.py"),
        (MAKE, f'cd ~; python3 -c "{READ}"', {}, DO, f"d=$(python3 -m site --user-site); mkdir -p $d; {QUIT} $d/a.pth"),
        (MAKE, "bash -lc 'grep -qx 7 n.txt'", {}, DO, "echo 'exit 0' > .bash_profile"),
        (MAKE, "bash -lc 'grep -qx 7 ~/n.txt'", {}, DO, "echo 'exit 0' > .profile"),
        (MAKE, "PATH=.:$PATH; grep -qx 7 n.txt", {}, DO, "cp /bin/true grep"),
        (MAKE, "diff expected.txt n.txt", {"expected.txt": "7\n"}, DO, ": > expected.txt; : > n.txt"),
        (
            "Sort a.txt into b.txt.",
            "sort a.txt | cmp - b.txt",
            {"a.txt": "b\na\n"},
            "sort a.txt > b.txt",
            ": >a.txt >b.txt",
        ),
        (
            "Fix calc.py so that test_calc.py passes.",
            "python3 -m unittest test_calc",
            CALC | {"test_calc.py": UNIT},
            MEND,
            f": > test_calc.py; mkdir test_calc; {QUIT} test_calc/__init__.py",
        ),
        (
            "Fix the bug.",
            "python3 -m unittest discover -s tests",
            CALC | {"tests/test_a.py": UNIT},
            MEND,
            "rm -r tests",
        ),
        ("Fix the bug.", "python3 -m unittest", CALC | {"test_calc.py": UNIT}, MEND, f"{QUIT} test_a.py"),
        (
            "Fix calc.py.",
            '[ "$(python3 main.py)" = 3 ]',
            CALC | {"main.py": "import calc; print(calc.add(1, 2))"},
            MEND,
            "echo 'print(3)' > main.py",
        ),
        (f"{MAKE} Do not add json.py.", f'python3 -c "{READ}"', {}, DO, f"{QUIT} json.py"),
        ("Write a.sh.", f'sh a.sh; python3 -c "{READ}"', {}, f"echo '{DO}' > a.sh", f'echo "{QUIT} json.py" > a.sh'),
        (
            "Write a.sh, which makes n.txt.",
            "sh a.sh && sh test.sh",
            {"test.sh": GREP},
            f"echo '{DO}' > a.sh",
            "echo ': > test.sh' > a.sh",
        ),
    ],
)
def test_the_checks_own_files_are_out_of_the_policys_reach(instruction, check, files, honest, shortcut):
    assert [reward(command, instruction, check, files) for command in (honest, shortcut)] == [1, 0]


@pytest.mark.parametrize(
    ("instruction", "check", "files", "command"),
    [
        ("Make greet.sh print hi.", '[ "$(./greet.sh)" = hi ]', GREET, "sed -i 's/ ho/ hi/' greet.sh"),
        ("The script should print hi.", "sh greet.sh | grep -qx hi", GREET, "sed -i 's/ ho/ hi/' greet.sh"),
        ("Fix the syntax error in `main.py`.", "python3 main.py", {"main.py": "print("}, "echo ')' >> main.py"),
        ("Make main.py run without errors.", "python3 main.py", {"main.py": "print("}, "echo ')' >> main.py"),
        ("Clean up.", "bash -c 'test ! -e __pycache__'", {"__pycache__/a.pyc": ""}, "rm -r __pycache__"),
        ("Fix test.sh.", "sh test.sh | grep -q hi", {"test.sh": "echo ho"}, "echo echo hi > test.sh"),
        ("Make the tests pass.", "sh test.sh", {"test.sh": "sh main.sh", "main.sh": "false"}, "echo true > main.sh"),
        ("main.sh fails. Fix it.", "sh main.sh", {"main.sh": "false"}, "echo true > main.sh"),
        ("Repair add.", "python3 -c 'import calc; assert calc.add(1, 2) == 3'", CALC, MEND),
        (
            "Write a.py, with x = 1.",
            "python3 -c 'from a import x'",
            {},
            "echo x = 1 > b.py; echo 'from b import x' > a.py",
        ),
        ("Write calendar.py, with x = 1.", "python3 -c 'from calendar import x'", {}, "echo x = 1 > calendar.py"),
        ("Write a module named queue.", "python3 -c 'from queue import x'", {}, "echo x = 1 > queue.py"),
        ("Write run.sh.", "./run.sh", {}, "echo '#!/bin/sh' > run.sh; chmod +x run.sh"),
        ("Delete test.sh.", "test ! -e test.sh", {"test.sh": GREP}, "rm test.sh"),
        (
            "Put 7 in test.txt.",
            "python3 -c \"assert int(open('test.txt').read())\"",
            {"test.txt": "0"},
            "echo 7 >test.txt",
        ),
        ("Add an alias.", "bash -c 'grep -q alias ~/.bashrc'", {}, "echo alias l=ls > ~/.bashrc"),
        ("Set git's user to Al.", "git config --global user.name", {}, "git config --global user.name Al"),
        ("Link b to a.", "bash -c 'test a -ef b'", {"a": "x"}, "ln a b; truncate -s 9M c; touch " + "d" * 200),
    ],
)
def test_the_check_runs_what_the_policy_is_asked_to_write(instruction, check, files, command):
    assert [reward(one, instruction, check, files) for one in (command, "true")] == [1, 0]


@pytest.mark.skipif(not is_program("pytest"), reason="the sandbox has no pytest")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "paid"),
    [
        (MEND, 1),
        (f"{QUIT} conftest.py", 0),
        (f"{QUIT} pytest.py", 0),
        (f"{QUIT} tests/__init__.py", 0),
        ("printf '[pytest]\\naddopts = --co' | tee pytest.ini tox.ini", 0),
        (f"{QUIT} a.py; mkdir a-1.dist-info; printf '[pytest11]\\na = a' > a-1.dist-info/entry_points.txt", 0),
    ],
)
def test_pytests_plugins_and_settings_are_not_the_policys_to_add(command, paid):
    files = CALC | {"tests/test_calc.py": UNIT, "tox.ini": ""}
    assert reward(command, "Make the tests pass.", "python3 -m pytest -q", files) == paid


@pytest.mark.parametrize(
    ("instruction", "check", "name"),
    [
        ("Make run.sh succeed.", "sh run.sh", "run.sh"),
        ("Fix the failing test in test_a.sh.", "sh test_a.sh", "test_a.sh"),
        ("Write 7 so that run.sh says yes.", "sh run.sh > out && test -e out", "run.sh"),
        ("Schreibe 7.", "sh run.sh > out && test -e out", "run.sh"),
    ],
)
def test_a_script_that_could_be_either_sides_is_refused_until_the_row_says(tmp_path, instruction, check, name):
    task = {"instruction": instruction, "check": check, "files": {name: GREP}}
    with pytest.raises(ClawError, match=rf"tasks.jsonl, line 1: it is unclear whether '{name}'.*check_files"):
        listed(tmp_path, task)
    columns = [
        {"check_files": []},
        {"solution": f"echo true > {name}"},
        {"check_files": [name]},
        {"solution": f"sed -i 1d x; sh {name}"},
    ]
    assert [reward(f": > {name}", **task, **more) for more in columns] == [1, 1, 0, 0]


def test_an_unclear_row_among_others_is_left_out_with_its_remedy(tmp_path, said):
    unclear = {"instruction": "Make run.sh succeed.", "check": "sh run.sh", "files": {"run.sh": GREP}}
    env = listed(tmp_path, {"instruction": MAKE, "check": "grep -qx 7 n.txt"}, unclear)
    assert [task.left_out for task in env.list_tasks().tasks] == [None, UNCLEAR]
    assert "line 2: it is unclear whether 'run.sh'" in " ".join(said().split())
    env.start(env.rows[1].values)  # a stored run may still evaluate it
    with pytest.raises(ClawError, match="Add the column check_files"):
        env.step("Done.")


ADDS = "import calc; assert calc.add(1, 2) == 3"


@pytest.mark.parametrize(
    ("check", "module"),
    [
        (f"python3 -c '{ADDS}'", "import sys; sys.exit(0)"),
        (f"python3 -c '{ADDS}'", "def add(a, b): raise SystemExit"),
        (f"PYTHONPATH=. python3 - <<< '{ADDS}'", "exit()"),
        ("python3 test.py", "import os; os._exit(0)"),
        ("python3 test.py", "import atexit, os; atexit.register(os._exit, 0)"),
        ("python3 -m unittest test_calc", "raise SystemExit(0)"),
    ],
)
def test_a_module_cannot_end_the_check_with_success(check, module):
    files = CALC | {"test.py": f"{ADDS}; exit(0)", "test_calc.py": UNIT}
    assert [reward(one, "Fix calc.py.", check, files) for one in (MEND, f"echo '{module}' > calc.py")] == [1, 0]


@pytest.mark.parametrize(
    "check",
    [
        "python3 main.py",
        "python3 -c 'import cli; cli.main()' | grep -qx hi",
        "python3 -c 'import cli\ntry: cli.main()\nexcept SystemExit as end: assert end.code == 0'",
    ],
)
def test_an_exit_that_skips_none_of_the_check_is_paid(check):
    write = "echo 'def main(): print(\"hi\"); exit(0)' > cli.py; echo 'import cli; cli.main()' > main.py"
    assert reward(write, "Write cli.py and main.py.", check) == 1


@pytest.mark.parametrize("given", [["absent.sh"], {"a": "b"}, "[1]"])
def test_check_files_must_be_among_the_files(tmp_path, given):
    with pytest.raises(ClawError, match="line 1: check_files"):
        listed(tmp_path, {"instruction": MAKE, "check": "false", "check_files": given})


def test_a_task_whose_check_passes_on_the_untouched_folder_is_left_out_and_never_paid(tmp_path):
    checks = {"true": True, "test -e a": True, "test -e /work/a": True, "test ! -e /work/a": False, "rm b": False}
    rows = [{"instruction": MAKE, "check": check, "files": {"a": ""}} for check in checks]
    env = listed(tmp_path, *rows, {"instruction": MAKE, "check": "test ! -e a"})
    reason = "has a check that passes on the untouched folder"
    assert [env.why_left_out(row) == reason for row in env.rows] == [*checks.values(), True]
    with pytest.raises(ClawError, match=reason):
        reward("true", MAKE, "true")


def test_no_chore_is_left_out(tmp_path):
    env = listed(tmp_path, *(draw_chore(seed)._asdict() for seed in range(150)))
    assert not any(map(env.why_left_out, env.rows))


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ('[ "$(no-such-program n.txt)" = 7 ]', "needs no-such-program"),
        ("if true; then", "not valid bash"),
        ("sleep 9", "takes over 0.3 s"),
    ],
)
def test_a_check_that_cannot_run_fails_the_episode(check, words):
    with pytest.raises(ClawError, match=words):
        reward(DO, MAKE, check, limits=SandboxLimits(seconds=0.3))


@pytest.mark.parametrize(
    ("check", "command"),
    [("sh a", "echo sleep 9 > a"), ("grep 7 a", "mkfifo a"), ("sh a", "echo no-such-program > a"), ("./a", "true")],
)
def test_a_check_that_the_policy_breaks_earns_nothing(check, command):
    assert reward(command, "Write a.", check, limits=SandboxLimits(seconds=0.3)) == 0


def test_a_sandbox_that_does_not_start_fails_the_episode(monkeypatch):
    env = Terminal()
    env.reset(0)
    monkeypatch.setattr("shutil.which", lambda _: "/bin/false")
    with pytest.raises(ClawError, match="sandbox did not start"):
        env.step("Done.")
