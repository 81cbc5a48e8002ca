"""Commands in processes of their own."""

import subprocess
import sys
from contextlib import contextmanager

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
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def descendant(process, *words):
    """The innermost one whose command has all these words."""
    children = psutil.Process(process.pid).children(recursive=True)
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if set(words) <= set(child.cmdline()) and "-P" not in child.cmdline()][-1]
