"""Tells the check's own files from those that the policy is to work on, where a task does not list them.

The evidence is how the check uses a file, what the file is called, and what the instruction and the solution do to it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from claw.envs.terminal.task import PROHIBITION, ShellTask, in_folder, names
from claw.errors import ClawError

SUFFIXES = "sh|bash|bats|py|[cm]?js|ts|pl|t|rb|php|lua|r|awk|sed|jq|sql|c|cc|cpp|h|go|rs|java"
CODE = re.compile(rf"(?i)\.(?:{SUFFIXES})$|(?:^|/)makefile$")
INTERPRETERS = r"(?:ba|da|z)?sh|source|python[\d.]*|node|perl|ruby|php|lua|Rscript|bats"
RUNNER = re.compile(
    r"\b(?:pytest|unittest|prove|ctest|(?:npm|go|cargo)(?: run)? test)\b|--test\b|\bmake .*(?:test|check)"
)
RUNS_CODE = re.compile(rf"(?<![\w.])(?:{INTERPRETERS}|eval|make)\b|(?<!\S)\./|{RUNNER.pattern}")
# A word in the place of a command, or of an interpreter's script, and the rest of that command.
COMMAND = re.compile(
    r"""(?:^|[;&|(`{!\n]|\b(?:if|then|else|elif|do)\s|-c\s++["'])\s*+"""
    r"(?:\w++=[^\s$`]*+(?:\$\w[^\s`]*+)?\s++|(?:env|exec|time|xargs|timeout\s++\S++)\s++)*+"
    rf"(?P<interpreter>(?:[\w/]*/)?(?:{INTERPRETERS}|\.)\s++(?:-(?!c\b)[\w-]++\s++)*+<?\s*+)?"
    r"""["']?(?P<word>[\w./~$-]++)["']?(?=(?P<rest>(?:>&|&>|[^;&|)`\n])*+)(?P<next>[\s\S]{0,40}))"""
)
# A file whose text is handed to an interpreter.
FED = re.compile(
    r"""(?:exec\(open\(["']|(?:eval|-c) "\$\(cat """
    rf"|\bcat (?=\S+ *\| *(?:{INTERPRETERS})\b *(?:$|[;&])))([\w./-]+)"
)
USES_RESULT = re.compile(r"[)`]|\|(?!\|)|(?:&&|;|\n)\s*+(?!echo\b|exit\b|fi\b|then\b)\S")
WRITES_OUTPUT = re.compile(r"(?<!2)>\s*+(?!/dev/null|&)")

CHECKING = "tests?|checks?|checker|verify|verifier|grade|grader|judge"
TEST_NAME = re.compile(rf"(?i)(?:run[_-]?)?(?:{CHECKING})|conftest|test[_-].*|.*[_.-](?:tests?|spec)")
TEST_FOLDERS = {"test", "tests", "__tests__"}
EXPECTED = re.compile(r"(?i)(?<![a-z])(?:expected|golden)(?![a-z])")
RUNNER_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml")
COMPARISON = re.compile(r"\b(?:diff|cmp)\s|(?:\$\(|`).*(?:=|-eq).*(?:\$\(|`)")

CHANGE = (
    "fix|repair|debug|correct|edit|change|modify|update|rewrite|refactor|complete|finish|implement|extend|replace"
    "|add|append|remove|delete|rename|move"
)
FILE = r"(?<![\w/~.-])[\w/~-]*+\.[\w./-]*\w"
# What lies between the verb and the file's name in "fix the bug in the script a.py and b.py".
BETWEEN = (
    r"\s+(?:(?:(?!(?:so|until|pass|satisfy)\b)[\w()-]+\s+){1,6}(?:in|to|of)\s+)?"
    rf"(?:the\s+(?:\w+\s+){{0,2}})?(?:{FILE},?\s+(?:and\s+)?)*(?:\S*/)?"
)
HANDS_OFF = re.compile(r"(?i)edit|chang|modif|touch|alter")
# The parts of a shell command that name the files which it changes.
EDIT = re.compile(
    r"""\b(?:(?:sed|perl)\s+(?:-\w+\s+)*-\w*i|(?:mv|rm|tee|patch)\b)(?:'[^']*'|"[^"]*"|[^;&|\n])*"""
    r"""|>\s*\S+|\bopen\([^)]*["'][wa]["']|(?m:^\+\+\+ \S+)"""
)
COPY = re.compile(r"\bcp(?: +[^\s;&|]+)+? +([^\s;&|]+) *(?=[;&|\n]|$)")  # only its last file is changed
SOME_CODE = re.compile(r"(?i)\b(?:script|program|code|function|module|bugs?|crash\w*|errors?|fix|repair|debug)\b")


class UnclearError(ClawError):
    """A task could be read either way."""


class Ownership(NamedTuple):
    own: dict[str, str]  # the check gets these as the task gave them, whatever the policy did to them
    inputs: dict[str, str]  # the check compares the policy's result with these, so the policy must not change them


class ScriptRun(NamedTuple):
    """A command that runs one of the task's files."""

    path: str
    examined: bool  # whether something goes on to look at what it did. If not, its exit code is the verdict


def ownership_of(task: ShellTask) -> Ownership:
    """Refuses a task that could be read either way."""
    if task.check_files is not None:
        return Ownership({path: task.files[path] for path in task.check_files}, {})
    runs = list(runs_in(task.check, task))
    own = {run.path for run in runs if not _is_test(run.path, task) and _runs_own_script(run, task)}
    tests = [path for path in task.files if _is_test(path, task)]
    runs_code = bool(runs or RUNS_CODE.search(task.check))
    if own or RUNNER.search(task.check) or (runs_code and any(_uses(task.check, path) for path in tests)):
        own.update(path for path in tests if _is_own_test(path, task))
    own |= set(_helpers(own, task))
    ran = {run.path for run in runs}
    inputs = [path for path in _compared(task) if path not in own | ran and not CODE.search(path)]
    own.update(path for path in inputs if EXPECTED.search(path))
    return Ownership(*({path: task.files[path] for path in sorted(paths)} for paths in (own, set(inputs) - own)))


def runs_in(command: str, task: ShellTask) -> Iterator[ScriptRun]:
    yield from (ScriptRun(path, False) for path in map(in_folder, FED.findall(command)) if path in task.files)
    for found in COMMAND.finditer(command):
        word = found["word"]
        if word == "make":
            spellings = ["Makefile", "makefile"]
        elif found["interpreter"] or "/" in word:
            spellings = [in_folder(word), word.replace(".", "/") + ".py"]  # python -m
        else:
            continue
        examined = bool(USES_RESULT.match(found["next"]) or WRITES_OUTPUT.search(found["rest"]))
        exact = [path for path in spellings if path in task.files]
        after_cd = [path for path in task.files if path.endswith(f"/{spellings[0]}")]
        yield from (ScriptRun(path, examined) for path in exact or after_cd)


def _is_test(path: str, task: ShellTask) -> bool:
    """Whether its name marks it as a part of the tests."""
    file = PurePosixPath(path)
    is_code = bool(CODE.search(path)) or not file.suffix
    if file.name in (*RUNNER_SETTINGS, "package.json", "Makefile", "makefile"):
        return bool(RUNNER.search(task.check))
    in_tests = not TEST_FOLDERS.isdisjoint(file.parts[:-1])
    return in_tests or bool(EXPECTED.search(path) or (is_code and TEST_NAME.fullmatch(file.stem)))


def _is_own_test(path: str, task: ShellTask) -> bool:
    if task.solution:
        return not _solution_changes(path, task)
    if _is_told_to_change(path, task):  # "fix the failing test in test_a.py" may mean either file
        is_only_code = not any(CODE.search(other) for other in task.files if other != path)
        if is_only_code and _says(rf"(?:{CHANGE})\s+{{}}", path, task):
            return False
        raise _unclear(path, task)
    return True


def _helpers(own: set[str], task: ShellTask) -> Iterator[str]:
    """Yields the scripts that the check's own scripts leave the verdict to."""
    if not task.solution and re.search(r"(?i)\b(?:tests?|pass\w*)\b", task.request):
        return  # in "make the tests pass", any script that they run may be the one to mend
    for path in own:
        for run in runs_in(task.files[path], task):
            with suppress(UnclearError):
                if not run.examined and not _is_test(run.path, task) and _runs_own_script(run, task):
                    yield run.path


def _runs_own_script(run: ScriptRun, task: ShellTask) -> bool:
    if _is_told_to_change(run.path, task) or _solution_changes(run.path, task):
        return False
    is_named = names(task.request, run.path)
    solution_runs = sum(one.path == run.path for one in runs_in(task.solution, task))
    if task.solution and names(task.solution, run.path) <= solution_runs:
        return True
    if any(names(ban, run.path) and HANDS_OFF.search(ban) for ban in PROHIBITION.findall(task.instruction)):
        return True
    is_only_run = is_named and _says(r"(?:so that|until|run|running|execute)\s+(?:\S+\s+)?(?:\S*/)?{}", run.path, task)
    if is_only_run or not is_named:
        others = [name for name in re.findall(FILE, task.request) if CODE.search(name) and not names(name, run.path)]
        if any(not run.examined or _is_told_to_change(name, task) for name in others):
            return True
    is_spoken_of = bool(is_named or SOME_CODE.search(task.request))
    if is_only_run or is_spoken_of != run.examined:
        raise _unclear(run.path, task)
    return not is_spoken_of


def _compared(task: ShellTask) -> Iterator[str]:
    """Yields the files that the check compares with a file that the policy is to make."""
    for command in re.split(r"&&|\|\||[;\n]", task.check):
        words = map(in_folder, re.findall(FILE, command))
        if not COMPARISON.search(command) or all(word in task.files for word in words):
            continue
        for path in task.files:
            is_only_read = names(task.instruction, path) < 2 and not re.search(r"in.place", task.instruction)
            if names(command, path) and is_only_read and not _is_told_to_change(path, task):
                yield path


def _uses(command: str, path: str) -> bool:
    module = re.escape(PurePosixPath(path).stem)
    return bool(names(command, path) or re.search(rf"(?:import|from|require|-m)\b[\s(\w.,/'\"]*\b{module}\b", command))


def _is_told_to_change(path: str, task: ShellTask) -> bool:
    if _says(rf"(?:{CHANGE}){BETWEEN}{{}}", path, task):
        return True
    if _is_test(path, task):
        return False
    others = [other for other in task.files if other != path and (CODE.search(other) or names(task.request, other))]
    stands_for_it = "the script|the program" + "|it" * bool(names(task.request, path))
    if CODE.search(path) and not others and re.search(rf"(?i)\b(?:{CHANGE}) (?:{stands_for_it})\b", task.request):
        return True
    return _says(r"make\s+(?:\S*/)?{}\s+(?!pass|succe|exit|return|happy)", path, task)


def _says(pattern: str, path: str, task: ShellTask) -> bool:
    """Searches the instruction for a pattern in which {} is the file's name."""
    if not names(task.request, path):
        return False
    name = rf"{re.escape(PurePosixPath(path).name)}(?![\w-]|\.\w)"
    return bool(re.search(r"(?i)\b" + pattern.replace("{}", name), re.sub(r"[`'\"*]", "", task.request)))


def _solution_changes(path: str, task: ShellTask) -> bool:
    """Whether the solution writes to the file, or gives it to a command that changes files."""
    edits = EDIT.findall(task.solution) + COPY.findall(task.solution)
    patterns = re.findall(r"(?<![\w./*-])[\w./-]*+\*[\w./*-]*\w", " ".join(edits))
    return any(names(edit, path) for edit in edits) or any(fnmatchcase(path, in_folder(one)) for one in patterns)


def _unclear(path: str, task: ShellTask) -> UnclearError:
    return UnclearError(
        f"{task.place}: it is unclear whether '{path[:80]}' is a part of the check, or the policy's to change. "
        f'Add the column check_files, with ["{path[:80]}"] if it is the check\'s, or [] if the check has no files.'
    )
