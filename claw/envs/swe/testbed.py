"""Copies of a task's repository in the sandbox: one for the policy to work in, and a fresh one to test its diff."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unidiff import PatchSet

from claw.envs.swe.task import RepairTask
from claw.envs.terminal.archives import pack_files
from claw.envs.terminal.intruders import HOOKS, LIST_MODULES
from claw.envs.terminal.sandbox import MB, Folder, SandboxLimits
from claw.errors import ClawError, first_line

PLACE = "/testbed"  # as in SWE-bench
OWN = f"{PLACE}/.git/claw"
MAX_DIFF_BYTES = 16 * MB
MAX_NOTE_BYTES = 16 * MB
TEST_FOLDERS = {"test", "tests", "testing"}
PLUGIN = Path(__file__).with_name("report_plugin.py").read_text()
DESCRIBE = (
    "import os, sys, pytest; home = os.path.dirname(os.path.dirname(os.path.realpath(sys.executable))); "
    f"print(sys.prefix, sys.base_prefix, home, sep='\\n'); {LIST_MODULES}"
)
# The pack holds only the base commit's files, so the copy has no history.
UNPACK = f"git init -q --template= && git index-pack --stdin < {OWN}/pack > /dev/null && git read-tree $BASE"
APPLY = "git apply --cached --allow-empty --unidiff-zero --whitespace=nowarn"
CHANGED = "git diff-index --cached --name-only -z $BASE"
CHECK_OUT = f"""git checkout-index -au && rm -r {OWN} &&
GIT_AUTHOR_DATE=@0\\ +0000 GIT_COMMITTER_DATE=@0\\ +0000 git -c user.name=task -c user.email=task commit -qm Base"""
# What belongs to the tests comes from the tree $TESTS, and everything else from the policy's diff.
COMBINE = f"""
{CHANGED} > {OWN}/restored && TESTS=$(git write-tree) && git read-tree $BASE && {APPLY} {OWN}/diff || exit
{CHANGED} | grep -azP "$(< {OWN}/tests_own)" >> {OWN}/restored
{CHANGED} --diff-filter=AD | grep -azP "$(< {OWN}/hiding)" >> {OWN}/restored
xargs -0r git --literal-pathspecs reset -q $TESTS -- < {OWN}/restored && git checkout-index -a || exit
"""
# -qq leaves out the time that the tests took.
PYTEST = f'PYTHONPATH={OWN}:$PYTHONPATH xargs -0 "$PYTHON" -m pytest -p claw_report -xqq --tb=short --rootdir=. --'


class Python(NamedTuple):
    program: str
    folders: tuple[str, ...]  # all of it that the sandbox sees
    modules: tuple[str, ...]  # that it can import


class Tested(NamedTuple):
    passed: bool
    output: str
    not_run: str | None = None  # a test that was not found or was skipped, where none failed


@cache
def find_python(name: str) -> Python:
    """`name` is an environment's folder, or its interpreter."""
    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if not found:
        raise ClawError(f"There is no Python at {name}. Set env.python to the environment that runs the tests.")
    program = os.path.abspath(found)  # to follow its link would leave a virtual environment
    ran = subprocess.run([program, "-Ic", DESCRIBE], capture_output=True, text=True)
    if ran.returncode:
        raise ClawError(f"{program} cannot import pytest. Install it there, with all that the tests need.")
    *prefixes, modules = ran.stdout.splitlines()
    # A prefix may hold the user's own files too, as ~/.local does.
    folders = {f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")}
    python = Python(program, tuple(sorted(filter(os.path.exists, folders))), tuple(modules.split()))
    with closing(Folder(pack_files({}), SandboxLimits(seconds=60), place=PLACE, visible=python.folders)) as folder:
        status, output = folder.run(f"git --version > /dev/null && '{program}' -c ''")
    if status:
        remedy = "Install git with the system's package manager, and give a Python that every user may read."
        raise ClawError(f"The sandbox cannot run git and {program} ({first_line(output)}). {remedy}")
    return python


@dataclass(frozen=True)
class Testbed:
    python: Python
    import_paths: tuple[str, ...]
    limits: SandboxLimits

    def copy(self, task: RepairTask, with_tests: bool) -> Folder:
        """The policy's own. Its one commit is the base commit's files, with the test patch if asked."""
        return self._folder(task, {"test_patch": task.test_patch if with_tests else ""}, CHECK_OUT)

    def diff(self, copy: Folder) -> bytes | None:
        return copy.read("git add -A && git diff-index --cached --binary $BASE", MAX_DIFF_BYTES)

    def test(self, task: RepairTask, diff: bytes) -> Tested:
        """A test that the repair must not break may be skipped, if it is skipped without the repair too."""
        outcomes, output = self.run_pytest(task, diff)
        if outcomes is None or "failed" in outcomes.values():
            return Tested(False, output)
        for test in (*task.failing, *task.passing):
            if outcomes.get(test) == "passed":
                continue
            if outcomes.get(test) == "skipped" and test in task.passing and test in _always_skipped(self, task):
                continue
            return Tested(False, f"{output}\nNot found, or skipped: {test}", test)
        return Tested(True, output)

    def run_pytest(self, task: RepairTask, diff: bytes) -> tuple[dict[str, str] | None, str]:
        """Returns how each test ended, or None if pytest did not finish, and its output."""
        tests = [*task.failing, *task.passing]
        files = sorted({test.partition("::")[0] for test in tests})
        roots = "|".join(re.escape(f"{path}/".removeprefix("./")) for path in self.import_paths)
        modules = "|".join(map(re.escape, [*self.python.modules, "claw_report"]))
        given: dict[str, str | bytes] = {
            "test_patch": task.test_patch,
            "diff": diff,
            "tests_own": _tests_own(files, [file.path for file in PatchSet(task.patch)]),
            "hiding": rf"^(?:|{roots})(?:{modules})(?:/__init__)?(?:\.py|\.pyc|\..*so)?$",
            "claw_report.py": PLUGIN,
            "tests.json": json.dumps(tests),
            "files": "\0".join(files),
        }
        with closing(self._folder(task, given, "true")) as fresh:
            _, output = fresh.run(f"{COMBINE}{PYTEST} < {OWN}/files")
            # A program can end early with any exit code, so the plug-in's note decides.
            note = fresh.read(f"cat {OWN}/outcomes.json", MAX_NOTE_BYTES)
        try:
            return dict(json.loads(note or "")), output.strip()
        except (ValueError, TypeError):
            return None, output.strip()

    def _folder(self, task: RepairTask, given: dict[str, str | bytes], then: str) -> Folder:
        tree = task.git("rev-parse", "--verify", "--end-of-options", f"{task.commit}^{{tree}}").decode()
        pack = task.git("pack-objects", "-q", "--revs", "--stdout", "--window=0", given=tree)
        files = {f".git/claw/{name}": content for name, content in (given | {"pack": pack}).items()}
        variables = {
            "BASE": tree.strip(),
            "HOME": "/tmp",
            "PATH": f"{Path(self.python.program).parent}:/usr/bin:/bin",
            "PYTHON": self.python.program,
            "PYTHONPATH": ":".join(str(PurePosixPath(PLACE, path)) for path in self.import_paths),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": "0",
            "PYTEST_ADDOPTS": "-o cache_dir=/tmp/pytest",
        }
        setup = f"{UNPACK} && {APPLY} {OWN}/test_patch && {then}"
        return Folder(pack_files(files), self.limits, setup, PLACE, self.python.folders, variables)


@lru_cache(maxsize=4096)
def try_untouched(testbed: Testbed, task: RepairTask) -> Tested:
    return testbed.test(task, b"")


@lru_cache(maxsize=4096)
def _always_skipped(testbed: Testbed, task: RepairTask) -> set[str]:
    outcomes, _ = testbed.run_pytest(replace(task, failing=()), b"")
    return {test for test, outcome in (outcomes or {}).items() if outcome == "skipped"}


def _tests_own(files: list[str], patched: list[str]) -> str:
    """A pattern for these test files, all that pytest loads unasked, other tests, and the folders round these files.

    The last two are guesses from names. numpy/testing is a part of the library, so they spare what the patch changes.
    """
    folders = [str(one) for file in files for one in PurePosixPath(file).parents if one.name in TEST_FOLDERS]
    certain = rf"(?:^{_any_of(files)}|(?:^|/)(?:{HOOKS.pattern}|\.gitattributes))(?:/|$)"
    guessed = rf"(?:{_any_of(folders)}|(?:.*/)?(?:test_[^/]*|[^/]*_test)\.py)(?:/|$)"
    return rf"{certain}|^(?!{_any_of(patched)}$){guessed}"


def _any_of(paths: list[str]) -> str:
    return "(?:{})".format("|".join(map(re.escape, paths)))
