"""A pytest plug-in that tries one-line bugs in a library, and lists those that its tests notice.

prepare.py runs it in the sandbox. To be quick, the tests are collected once, and each bug is tried in a forked process
that swaps the function's code.
"""

import ast
import gc
import inspect
import json
import os
import random
import re
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from _pytest.runner import runtestprotocol

BUGS_PER_FUNCTION, TRIES_PER_FUNCTION, TESTS_PER_FUNCTION = 4, 7, 4
FUNCTION_CHARS, TEST_CHARS = 1000, 600  # longer ones make prompts that a CPU is slow to train on
MAX_CALLS = 20_000  # of a test. Unlike a time limit, this chooses the same tests on every machine
UNSTEADY = {"random", "threading", "time", "socket", "subprocess", "tempfile"}  # a test that uses one is left out
SWAPS = {"==": "!=", "!=": "==", "<": ">=", ">": "<=", "<=": "<", ">=": ">", "is": "is not", "is not": "is"}
SWAPS |= {"in": "not in", "not in": "in", "+": "-", "-": "+", "*": "+", "//": "*", "+=": "-=", "-=": "+="}
SWAPS |= {"and": "or", "or": "and", "True": "False", "False": "True", "0": "1", "1": "0", "2": "1"}
SWAPS |= {"min": "max", "max": "min", "any": "all", "all": "any", "break": "continue", "continue": "break"}

Place = tuple[str, int]  # of a function's code: its file and its first line


def pytest_runtestloop(session: Any) -> bool:
    tests_of = defaultdict(list)
    for item in session.items:
        if _is_short(item):
            for place in _functions_called(item):
                tests_of[place].append(item)
    live = defaultdict(list)
    for one in gc.get_objects():
        if type(one) is FunctionType:
            live[one.__code__.co_filename, one.__code__.co_firstlineno].append(one)
    gc.freeze()

    bugs = []
    for file in sorted(Path(os.environ["PACKAGE"]).rglob("*.py")):
        if "tests" in file.parts:
            continue
        lines = file.read_text().split("\n")
        for owner, node in _functions(ast.parse("\n".join(lines))):
            first = min(part.lineno for part in [node, *node.decorator_list])
            place = str(file.absolute()), first
            source = lines[node.lineno - 1 : node.end_lineno]
            if place in tests_of and len("\n".join(source)) <= FUNCTION_CHARS:
                name = f"{file}:{owner}.{node.name}"
                tests = _closest(tests_of[place], node.name)
                found = _noticed_bugs(name, owner, node, source, live[place], tests)
                bugs += [bug | {"file": str(file), "code": _code(node)} for bug in found]
    Path("bugs.json").write_text(json.dumps(bugs))
    return True


def _code(node: Any) -> str:
    """Its body alone, so that a function and its copy under another name are alike."""
    body = node.body[1:] if ast.get_docstring(node) else node.body
    return "\n".join(map(ast.unparse, body))


def _is_short(item: Any) -> bool:
    """Its code must also be in its own file, where env=swe looks for it."""
    test = inspect.unwrap(getattr(item, "function", print))
    if not inspect.isfunction(getattr(test, "__func__", test)) or inspect.getsourcefile(test) != str(item.path):
        return False
    return len(inspect.getsource(test)) <= TEST_CHARS and len(item.nodeid) < 120


def _functions_called(item: Any) -> set[Place]:
    """There are none if the test fails, is long, or may go another way next time."""
    called: set[Place] = set()
    calls = 0
    run = item.runtest

    def note(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal calls
        calls += 1
        module = argument.__module__ if event == "c_call" else frame.f_globals.get("__name__")
        if calls > MAX_CALLS or (module in UNSTEADY and frame.f_code.co_filename.startswith(os.getcwd())):
            raise TimeoutError
        if module == "random":
            raise TimeoutError
        called.add((frame.f_code.co_filename, frame.f_code.co_firstlineno))

    def watched() -> None:
        sys.setprofile(note)
        try:
            run()
        finally:
            sys.setprofile(None)

    def in_child() -> list[Place]:
        item.runtest = watched
        return [] if _error_of(item) else list(called)

    return set(map(tuple, _forked(in_child) or []))


def _functions(module: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    for top in module.body:
        owner, nodes = (top.name, top.body) if isinstance(top, ast.ClassDef) else ("", [top])
        yield from ((owner, node) for node in nodes if isinstance(node, ast.FunctionDef))


def _closest(tests: list[Any], name: str) -> list[Any]:
    """Those that name the function come first, and then the shorter ones."""

    def distance(item: Any) -> tuple[bool, int]:
        source = inspect.getsource(item.function)
        return name.strip("_") not in source, len(source)

    return sorted(tests, key=distance)[:TESTS_PER_FUNCTION]


def _noticed_bugs(
    name: str, owner: str, node: ast.FunctionDef, source: list[str], live: list[FunctionType], tests: list[Any]
) -> list[dict[str, Any]]:
    rng = random.Random(name)
    stripped = [line.strip() for line in source]
    kinds = defaultdict(list)
    for kind, number, line in _mutations(node, source):
        if stripped.count(stripped[number]) == 1 and line.strip() not in stripped:  # an edit names a line by its text
            kinds[kind].append((number, line))
    # The kinds take turns, or most bugs would be wrong names.
    ranks = {
        bug: turn + rng.random() for some in kinds.values() for turn, bug in enumerate(rng.sample(some, len(some)))
    }

    bugs: list[dict[str, Any]] = []
    for number, line in sorted(ranks, key=ranks.__getitem__)[:TRIES_PER_FUNCTION]:
        code = "\n".join([f"class {owner}:" if owner else "", *source[:number], line, *source[number + 1 :]])
        errors = _forked(lambda code=code: _errors_with(code, node.name, live, tests))
        if errors and any(errors.values()):
            bugs.append({"index": node.lineno - 1 + number, "line": line, "errors": errors})
        if len(bugs) == BUGS_PER_FUNCTION:
            break
    return bugs


def _mutations(function: ast.FunctionDef, source: list[str]) -> Iterator[tuple[str, int, str]]:
    """Yields each bug's kind, the index of its line in the function, and that line with the bug."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    variables = {argument.arg for argument in function.args.args} - {"self", "cls"}
    variables |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if not isinstance(node, ast.expr | ast.stmt):
            continue
        number = node.lineno - function.lineno
        line = source[number]
        for kind, first, last, new in _changes(node, line, sorted(variables)):
            if first.lineno == last.end_lineno == node.lineno and line.isascii():
                yield kind, number, line[: first.col_offset] + new + line[last.end_col_offset :]


def _changes(node: Any, line: str, variables: list[str]) -> Iterator[tuple[str, Any, Any, str]]:
    """Yields a kind, the first and last node of what is replaced, and its replacement."""

    def text(one: Any) -> str:
        return line[one.col_offset : one.end_col_offset]

    if isinstance(node, ast.Compare | ast.BinOp | ast.BoolOp | ast.AugAssign):
        left, right, *_ = (one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr))
        operator = line[left.end_col_offset : right.col_offset].strip()
        if operator in SWAPS:
            yield "operator", left, right, f"{text(left)} {SWAPS[operator]} {text(right)}"
    if isinstance(node, ast.Constant | ast.Name | ast.Break | ast.Continue) and text(node) in SWAPS:
        yield "value", node, node, SWAPS[text(node)]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield "negation", node, node, text(node).removeprefix("not ")
    if isinstance(node, ast.If) and isinstance(node.test, ast.Name | ast.Call | ast.Attribute):
        yield "negation", node.test, node.test, f"not {text(node.test)}"
    if isinstance(node, ast.Call) and len(node.args) == 2:
        first, second = node.args
        yield "order", first, second, f"{text(second)}, {text(first)}"
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
        yield from (("name", node, node, other) for other in variables if other != node.id)


def _errors_with(code: str, name: str, live: list[FunctionType], tests: list[Any]) -> dict[str, str]:
    compiled = compile(code, "<bug>", "exec")
    while compiled.co_name != name:
        compiled = [one for one in compiled.co_consts if isinstance(one, CodeType)][-1]
    for function in live:
        function.__code__ = compiled
    return {item.nodeid: _error_of(item) for item in tests}


def _error_of(item: Any) -> str:
    """The first line of its error, or nothing if it passes."""
    for report in runtestprotocol(item, log=False):
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            return re.sub(r" at 0x\w+", "", crash.message.split("\n")[0] if crash else report.outcome)[:160]
    return ""


def _forked(work: Any) -> Any:
    """Returns None if the work raises or never ends."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            signal.setitimer(signal.ITIMER_PROF, 0.5)
            signal.alarm(20)
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return json.loads(result or "null")
