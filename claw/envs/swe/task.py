"""A repair task, read from a row with SWE-bench's columns."""

import subprocess
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from unidiff import PatchSet, UnidiffParseError

from claw.data.taskfiles import Row
from claw.data.taskfiles.columns import blank_error, filled
from claw.data.taskfiles.values import as_text, parse_nested
from claw.errors import ClawError, first_line


@dataclass(frozen=True)
class RepairTask:
    place: str
    repo: Path
    commit: str
    failing: tuple[str, ...]  # pytest's ids of the tests that the repair makes pass
    passing: tuple[str, ...]  # and of those that it must not break
    test_patch: str  # like the patch, it is empty if the task has none
    patch: str

    def git(self, *words: str, given: str = "") -> bytes:
        """Runs a command that only reads the user's repository."""
        ran = subprocess.run(["git", "-C", self.repo, *words], input=given.encode(), capture_output=True)
        if ran.returncode:
            problem = f"{self.place}: git cannot read {self.commit[:40]} in {self.repo}"
            raise ClawError(f"{problem} ({first_line(ran.stderr.decode())}). Fetch that commit, or mend the row.")
        return ran.stdout

    def lines_of(self, path: str) -> list[str]:
        """A file at the base commit. Like git, it ends a line only at a line feed."""
        data = self.git("cat-file", "blob", "--", f"{self.commit}:{path}")
        return StringIO(data.decode(errors="replace"), newline="\n").readlines()


def read_repair(row: Row, repos: Path) -> RepairTask:
    for column in ("repo", "base_commit", "FAIL_TO_PASS"):
        if filled(row.values, column) in (None, "[]"):
            raise blank_error(row.place, column)
    repo = (repos / Path(as_text(filled(row.values, "repo"))).expanduser()).resolve()
    if not ((repo / ".git").exists() or (repo / "objects").is_dir()):
        remedy = "Clone it there, or set env.repos to the folder that holds it."
        raise ClawError(f"{row.place}: {repo} is no git repository. {remedy}")
    commit = as_text(filled(row.values, "base_commit"))
    tests = _tests(row, "FAIL_TO_PASS"), _tests(row, "PASS_TO_PASS")
    return RepairTask(row.place, repo, commit, *tests, _patch(row, "test_patch"), _patch(row, "patch"))


def _tests(row: Row, column: str) -> tuple[str, ...]:
    tests = parse_nested(filled(row.values, column) or [])
    if not isinstance(tests, list):
        raise ClawError(f'{row.place}: {column} must be a list, such as ["tests/test_a.py::test_b"].')
    return tuple(map(str, tests))


def _patch(row: Row, column: str) -> str:
    patch = str(filled(row.values, column) or "")
    if not patch:
        return ""
    patch = patch.removesuffix("\n") + "\n"
    try:
        if not PatchSet(patch):
            raise UnidiffParseError("it names no file")
    except UnidiffParseError as error:
        raise ClawError(f"{row.place}: {column} is no diff ({first_line(error)}). Make it with git diff.") from error
    return patch
