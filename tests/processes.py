"""Commands in processes of their own."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def started(*command, until):
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = []
            line = next((line for line in process.stdout if said.append(line) or until in line), None)
            assert line, "".join(said)
            yield process, line, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def assert_gone(children):
    assert children
    _, alive = psutil.wait_procs(children, timeout=30)
    assert [child for child in alive if command_of(child)] == []


def command_of(process):
    """Empty once it has ended, which it may do at any moment."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def descendant(process, *words):
    """The innermost one whose command has all these words."""
    commands = {child: command_of(child) for child in psutil.Process(process.pid).children(recursive=True)}
    return [child for child, command in commands.items() if set(words) <= set(command) and "-P" not in command][-1]
