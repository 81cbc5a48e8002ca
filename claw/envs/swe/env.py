"""The repair environment."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from omegaconf import MISSING
from unidiff import PatchSet

from claw.config.fields import number
from claw.data.identity import Listing, Task, identity_of, with_split_key
from claw.data.taskfiles import Row
from claw.data.taskfiles.columns import filled
from claw.envs.base import Observation, Transition
from claw.envs.from_file import FileEnvironment
from claw.envs.swe.excerpts import failing_test, faulty_functions, reference_edit
from claw.envs.swe.task import RepairTask, read_repair
from claw.envs.swe.testbed import Testbed, Tested, find_python, try_untouched
from claw.envs.terminal.env import TOOLS, call_bash, write_bash_call
from claw.envs.terminal.sandbox import Folder, Ran, SandboxLimits, require_sandbox
from claw.envs.tools import answer_calls, shown_results
from claw.errors import ClawError

log = logging.getLogger(__name__)

COLUMNS = "repo", "base_commit", "patch", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS", "split_key"
UNREAD_COLUMNS = "hints_text", "created_at", "version", "environment_setup_commit", "difficulty"  # SWE-bench's
SHELL_PROMPT = "Repair the repository in the working folder with the bash tool. Then say so, and call no tool."
EDIT_PROMPT = "Fix the bug. Reply with the wrong line after a -, and then the right line after a +."
NO_EDIT = "That is no edit. Give lines of the function after a -, and then their replacement after a +."
NO_DIFF = "git finds no diff, or one too large."
IDLE_WINS = "passes its tests before its patch"
LIMITS = SandboxLimits(seconds=120, memory_mb=4096, processes=128, disk_mb=1024, output_bytes=4000)


@dataclass
class Swe(FileEnvironment):
    """States a problem in a git repository. The policy's diff is applied to a fresh copy, where the tests decide."""

    question: str = "problem_statement"  # the column that states the problem
    answer: str | None = None  # the tests decide
    python: str = MISSING  # the environment that runs the tests, or its interpreter. It needs pytest
    repos: str | None = None  # the folder that the column repo is relative to; null is the task file's
    import_paths: list[str] = field(default_factory=lambda: [".", "src"])  # of the repository, for PYTHONPATH
    told: list[str] = field(default_factory=list)  # beside the problem: any of test, file and function
    edit: bool = False  # in place of a shell, each reply is one edit to the faulty function, and is tested
    system_prompt: str | None = None  # type: ignore[assignment]  # replaces the instructions
    hint: str | None = "This is the fix:\n{patch}"  # for the teacher, where a task has a `patch`
    max_steps: int = number(30, at_least=1)  # replies after which the tests are run in any case
    limits: SandboxLimits = field(default_factory=partial(replace, LIMITS))

    replays = False  # the output of commands and tests has times and addresses
    local_options = ("tasks", "test_tasks", "python", "repos", "limits")
    own_columns = (*COLUMNS, *UNREAD_COLUMNS)

    def __post_init__(self) -> None:
        if self.python == MISSING:
            raise ValueError("set env.python to the environment that runs the tests, such as ~/project/.venv.")
        if not {"test", "file", "function"}.issuperset(self.told):
            raise ValueError("told is a list of test, file and function, such as env.told=[test,function].")
        if self.edit and "function" not in self.told:
            raise ValueError("an edit needs the function in view. Set env.told=[test,function].")
        require_sandbox()
        self.system_prompt = self.system_prompt or (EDIT_PROMPT if self.edit else SHELL_PROMPT)
        self._repos = Path(self.repos or Path(self.tasks or ".").parent).expanduser().resolve()
        self._testbed = Testbed(find_python(self.python), tuple(self.import_paths), self.limits)
        self._copy: Folder | None = None
        super().__post_init__()

    def check_row(self, row: Row) -> None:
        task = read_repair(row, self._repos)
        if not task.patch and {"file", "function"}.intersection(self.told):
            raise ClawError(f"{row.place} has no patch to find the fault by. Add one, or set env.told=[test].")

    def why_left_out(self, row: Row) -> str | None:
        task = read_repair(row, self._repos)
        if not all("::" in test for test in (*task.failing, *task.passing)):
            return "names its tests otherwise than pytest does, as tests/test_a.py::test_b"
        if self.edit and not reference_edit(task):
            return "has a patch that is not one edit"
        return None

    def why_no_rewards(self) -> None:
        """Every task has tests."""

    def try_references(self) -> Iterator[tuple[Row, str | None]]:
        """Every task must fail before its patch, and pass after it."""
        rows = [row for row in (*self.rows, *self.test_rows) if not self.why_left_out(row)]
        log.info("Running each task's tests, before and after its patch.")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield from zip(rows, pool.map(self._why_unsound, rows), strict=True)

    def list_tasks(self) -> Listing:
        listing = super().list_tasks()
        tasks = list(map(_listed, listing.tasks, self.rows))
        return Listing(tasks, list(map(_listed, listing.test, self.test_rows)))

    def start(self, task: dict[str, Any]) -> Observation:
        """No sandbox starts before the first command."""
        self.close()
        row = Row("The task", task)
        self._task = read_repair(row, self._repos)
        if not (self._task.repo.is_relative_to(self._repos) or self._task.repo in self._named_repos):
            raise ClawError(f"{self._task.repo} is in no task file. Set env.repos to a folder that holds it.")
        self._functions = faulty_functions(self._task) if "function" in self.told else []
        self._steps = 0
        start = self.first_observation(task, **({"prefill": "-"} if self.edit else {"tools": TOOLS}))
        return replace(start, text="\n\n".join([start.text, *self._told(self._task)]), key=_key(start.content, row))

    def reference_reply(self) -> str | None:
        if not self._task.patch:
            return None
        if self.edit:
            return reference_edit(self._task)
        return write_bash_call(f"git apply <<'END_OF_PATCH'\n{self._task.patch}END_OF_PATCH")

    def run(self, command: str) -> Ran:
        """Runs a shell command in the policy's copy."""
        self._copy = self._copy or self._testbed.copy(self._task, with_tests="test" in self.told)
        return self._copy.run(command)

    def step(self, reply: str) -> Transition:
        self._steps += 1
        may_go_on = self._steps < self.max_steps
        info: dict[str, Any] = {}
        if self.hint and self._task.patch:
            info["hint"] = self.hint.replace("{patch}", (self.edit and self.reference_reply()) or self._task.patch)
        if self.edit:
            edit = self._functions[0].read_edit(reply)
            passed, output, _ = self._run_tests(edit.diff()) if edit else Tested(False, NO_EDIT)
            seen = Observation(output, prefill="-")
            return Transition(seen, float(passed), passed or not may_go_on, passed, info)

        results = answer_calls(reply, partial(call_bash, self.run))
        if results and may_go_on:
            return Transition(shown_results(results, TOOLS), 0.0, False, info=info)
        diff = self._testbed.diff(self._copy) if self._copy else b""
        self.close()
        passed, output, _ = Tested(False, NO_DIFF) if diff is None else self._run_tests(diff)
        return Transition(Observation(output), float(passed), True, passed, info)

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        self._copy = None

    def _why_unsound(self, row: Row) -> str | None:
        task = read_repair(row, self._repos)
        before = try_untouched(self._testbed, task)
        if before.passed:
            return IDLE_WINS
        if task.patch:
            after = self._testbed.test(task, self._reference_diff(task))
            return None if after.passed else f"fails its tests after its patch: {after.output[-300:]}"
        if before.not_run:
            return f"names {before.not_run}, which is not found or is skipped"
        if task.passing:
            rest = try_untouched(self._testbed, replace(task, failing=()))
            return None if rest.passed else f"fails its PASS_TO_PASS with no change: {rest.output[-300:]}"
        return None

    def _reference_diff(self, task: RepairTask) -> bytes:
        if not self.edit:
            return task.patch.encode()
        edit = faulty_functions(task)[0].read_edit(reference_edit(task) or "")
        return edit.diff() if edit else b""

    def _run_tests(self, diff: bytes) -> Tested:
        passed, output, _ = self._testbed.test(self._task, diff)
        if passed and try_untouched(self._testbed, self._task).passed:
            raise ClawError(f"The task {IDLE_WINS}, so an idle reply would be right. claw check finds such tasks.")
        return Tested(passed, f"{output}\nThe tests {'pass' if passed else 'fail'}.")

    def _told(self, task: RepairTask) -> list[str]:
        parts = []
        if "test" in self.told:
            parts.append(f"{task.failing[0]} must pass:\n{failing_test(task)}")
        if "file" in self.told:
            parts.append(f"The fault is in {', '.join(file.path for file in PatchSet(task.patch))}.")
        return parts + [f"The fault is here, in {one.path}:\n{one.text}" for one in self._functions]

    @cached_property
    def _named_repos(self) -> set[Path]:
        return {read_repair(row, self._repos).repo for row in (*self.rows, *self.test_rows)}


def _key(problem: str, row: Row) -> str:
    """One problem at two commits is two tasks."""
    return f"{filled(row.values, 'base_commit')} {problem}"


def _listed(task: Any, row: Row) -> Any:
    if not isinstance(task, Task):
        return task
    content = _key(task.content, row)
    task = with_split_key(task, row.values)
    return task._replace(content=content, names=(*task.names, identity_of(content)))
