"""A small repository with a bug, whose fix is in its history both before and after the base commit."""

import importlib.util
import json
import shutil
import subprocess
import venv
from pathlib import Path

RIGHT = "def add(a, b):\n    total = a + b  # the fix\n    return total\n\n\ndef double(a):\n    return 2 * a\n"
WRONG = RIGHT.replace("a + b  # the fix", "a - b")
TESTS = "import calc\nfrom tests.values import THREE\n\n\ndef test_double():\n    assert calc.double(2) == 4\n"
NEW_TEST = "\n\ndef test_add():\n    assert calc.add(1, 2) == THREE\n"


def make_repair(folder, right=RIGHT, wrong=WRONG, tests=TESTS):
    """Returns its row."""
    repo = folder / "calc"
    (repo / "tests").mkdir(parents=True)

    def git(*words):
        return subprocess.check_output(
            ["git", "-C", repo, "-c", "user.name=a", "-c", "user.email=a", *words], text=True
        )

    def commit(files):
        for name, text in files.items():
            (repo / name).write_text(text)
        git("add", "-A")
        git("commit", "-qm", "Change", "--no-gpg-sign")
        return git("rev-parse", "HEAD").strip()

    git("init", "-q")
    commit({"calc.py": right, "tests/test_calc.py": tests, "tests/values.py": "THREE = 3\n"})
    base = commit({"calc.py": wrong})
    commit({"calc.py": right, "tests/test_calc.py": tests + NEW_TEST})
    return {
        "repo": "calc",
        "base_commit": base,
        "problem_statement": "add subtracts.",
        "patch": git("diff", "--no-color", base, "--", "calc.py"),
        "test_patch": git("diff", "--no-color", base, "--", "tests"),
        "FAIL_TO_PASS": json.dumps(["tests/test_calc.py::test_add"]),
        "PASS_TO_PASS": ["tests/test_calc.py::test_double"],
    }


def write_tasks(folder, *rows):
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "tasks.jsonl")


def make_python(folder):
    """An environment with pytest alone, copied from this one, so that it starts without any plug-in."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(Path(importlib.util.find_spec(name).origin).parent, packages / name)
    shutil.copy(importlib.util.find_spec("py").origin, packages)
    subprocess.run([folder / "bin/python", "-m", "pytest", "--version"], check=True, capture_output=True)  # compiles
    return str(folder)
