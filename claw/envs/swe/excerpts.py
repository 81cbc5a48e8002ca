"""The parts of a repository that a policy may be shown, and one edit to such a part."""

import re
import textwrap
from collections.abc import Iterable
from functools import lru_cache
from inspect import getblock
from typing import NamedTuple

from unidiff import Hunk, PatchSet

from claw.envs.swe.task import RepairTask

DEFINITION = re.compile(r"\s*(?:async )?def ")
REMOVED_AND_ADDED = re.compile(r"((?:-.*\n)+)((?:\+.*\n)*)")
MAX_LINES_BEFORE = 3  # all that git shows


class Excerpt(NamedTuple):
    path: str
    start: int  # the index of its first line
    lines: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"```python\n{textwrap.dedent(''.join(map(_ended, self.lines)))}```"

    def read_edit(self, reply: str) -> "Edit | None":
        """Reads lines that begin with -, and then those with + that replace them. Their indentation is ours to find."""
        edit = REMOVED_AND_ADDED.match(reply + "\n")
        if not edit:
            return None
        removed, added = (re.sub(r"(?m)^.", "", part) for part in edit.groups())
        wanted = [line.strip() for line in removed.split("\n")[:-1]]
        for index in range(len(self.lines)):
            old = self.lines[index : index + len(wanted)]
            if [line.strip() for line in old] == wanted:
                new = _aligned(added, "".join(old))
                return Edit(self.path, self.start + index + 1, old, tuple(new.split("\n")[:-1]))
        return None


class Edit(NamedTuple):
    path: str
    number: int  # of the first line that it replaces
    old: tuple[str, ...]
    new: tuple[str, ...]  # without their line ends

    def diff(self) -> bytes:
        lines = [f"--- a/{self.path}\n+++ b/{self.path}\n"]
        lines.append(f"@@ -{self.number},{len(self.old)} +{self.number},{len(self.new)} @@\n")
        lines += [f"-{_ended(line)}" for line in self.old]
        if not self.old[-1].endswith("\n"):
            lines.append("\\ No newline at end of file\n")
        lines += [f"+{line}\n" for line in self.new]
        return "".join(lines).encode()


def faulty_functions(task: RepairTask) -> list[Excerpt]:
    """The function round each of the patch's changes, or else the lines round it."""
    found = []
    for file in PatchSet(task.patch):
        if file.is_added_file:
            continue
        path = file.source_file.removeprefix("a/")
        lines = task.lines_of(path)
        found += [_around(path, lines, hunk) for hunk in file]
    return list(dict.fromkeys(found))


def failing_test(task: RepairTask) -> str:
    """The test patch, or if there is none, the code of the first failing test."""
    if task.test_patch:
        return f"```diff\n{task.test_patch}```"
    path, *names = task.failing[0].partition("[")[0].split("::")
    lines, start = task.lines_of(path), 0
    for name in names:  # its class, and then itself. An inherited test is elsewhere in the file
        opening = re.compile(rf"\s*(?:class|def|async def) {re.escape(name)}\b")
        places = [*range(start, len(lines)), *range(start)]
        start = next((index for index in places if opening.match(lines[index])), start)
    return Excerpt(path, start, tuple(getblock(lines[start:]))).text


@lru_cache(maxsize=4096)
def reference_edit(task: RepairTask) -> str | None:
    """Writes a patch of one hunk as a reply, with as many of the lines before it as make its place and depth clear."""
    hunks = [hunk for file in PatchSet(task.patch) for hunk in file]
    if len(hunks) != 1 or not hunks[0].source_length:
        return None
    (excerpt,) = faulty_functions(task)
    for before in range(MAX_LINES_BEFORE + 1):
        changed = _changed(hunks[0], before)
        old = [line for line in changed if line.source_line_no]
        new = [line.value for line in changed if line.target_line_no]
        reply = (_marked("-", [line.value for line in old]) + _marked("+", new)).rstrip()
        edit = excerpt.read_edit(reply)
        if edit and edit.number == old[0].source_line_no and _bare(edit.new) == _bare(new):
            return reply
    return None


def _changed(hunk: Hunk, before: int = 0) -> list:
    """From its first change to its last, after that many more lines. If it only adds, the line before comes too."""
    places = [index for index, line in enumerate(hunk) if line.is_added or line.is_removed]
    first = places[0] - before - (not hunk.removed)
    return hunk[max(0, first) : places[-1] + 1]


def _marked(mark: str, lines: list[str]) -> str:
    return textwrap.indent(textwrap.dedent("".join(lines)), mark, bool)


def _aligned(new: str, old: str) -> str:
    """Shifts the new lines, so that the first begins where the first old one does."""
    new = textwrap.dedent(new)
    margin = _margin(old).removesuffix(_margin(new))
    return textwrap.indent(new, margin)


def _margin(text: str) -> str:
    """Of its first line that is not blank."""
    return text.removesuffix(text.lstrip()).rpartition("\n")[2]


def _ended(line: str) -> str:
    return line.removesuffix("\n") + "\n"


def _bare(lines: Iterable[str]) -> list[str]:
    return [line.rstrip() for line in lines]


def _around(path: str, lines: list[str], hunk: Hunk) -> Excerpt:
    numbers = [line.source_line_no for line in _changed(hunk) if line.source_line_no] or [1]
    for start, line in enumerate(lines[: numbers[0]]):
        if DEFINITION.match(line):
            block = getblock(lines[start:])
            if start + len(block) >= numbers[-1]:
                return Excerpt(path, start, tuple(block))
    start = hunk.source_start - 1
    return Excerpt(path, start, tuple(lines[start : start + hunk.source_length]))
