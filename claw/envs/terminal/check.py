"""Runs a task's check, out of the policy's reach."""

import re
import shlex
import stat
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath

from claw.envs.terminal.archives import entries_of, holds, pack_files, without
from claw.envs.terminal.check_files import CODE, RUNS_CODE, UnclearError, ownership_of, runs_in
from claw.envs.terminal.intruders import Intruders
from claw.envs.terminal.sandbox import KILLED, MB, Folder, Ran, SandboxLimits, is_program, run_once
from claw.envs.terminal.task import ShellTask
from claw.errors import ClawError

IDLE_WINS = "has a check that passes on the untouched folder"
UNCLEAR = "has a file that may be its check's or the policy's (say which in the column check_files)"
USER_BASE = "/tmp/.python"  # unlike PYTHONPATH, a check has no reason to set it
EXIT_GUARD = (
    f"(for lib in /usr/lib/python3.*; do site={USER_BASE}/${{lib#/usr/}}/site-packages; mkdir -p $site; "
    f"printf %s {shlex.quote(Path(__file__).with_name('exit_guard.py').read_text())} > $site/usercustomize.py; done)"
)
TRIAL_S = 2.0  # for a check on the untouched folder, when the tasks are listed
ABOUT_HOME = re.compile(r"(?im)(?<![=!\w])~(?=/|\s*(?:$|[;&|)]))|\bhome(?:dir)?\b|\bglobal|expanduser")
NOT_INSTALLED = re.compile(r"(?m)(?<![\w.+-])([\w.+-]++): (?:command )?not found$|: No module named (pytest)$")
BAD_SYNTAX = re.compile(r"(?m)^bash: eval: line \d+: (?:syntax error|unexpected EOF).*")


class Check:
    def __init__(self, task: ShellTask, limits: SandboxLimits) -> None:
        self.task, self._limits = task, limits
        self.unclear: str | None = None  # which file it is, and the remedy
        try:
            self._own, self._inputs = ownership_of(task)
        except UnclearError as error:
            self._own, self._inputs, self.unclear = {}, {}, str(error)
        self._text = "\n".join([task.check, *self._own.values()])
        self._runs_code = bool(self._own or RUNS_CODE.search(self._text) or re.search(r"\bPATH=|\bjq\b", self._text))

    def passes(self, left: Folder) -> bool:
        """Raises a ClawError, which fails the episode, if the result would say nothing about the policy."""
        if self.unclear:
            raise ClawError(self.unclear)
        folder = left.pack()
        if folder is None or not holds(folder, self._inputs):
            return False
        folder = self._guarded(folder)
        with closing(Folder(folder, self._limits)) as copy:
            ran = copy.run(self.guarded_command(), MB)
            if ran.status != 0:
                self._raise_own_fault(ran, folder)
                return False
            is_intact = not self._runs_code or self._is_intact(copy.pack())
        if run_once(self.guarded_command(), pack_files(self.task.files), self._limits).status == 0:
            raise ClawError(f"The task {IDLE_WINS}, so an idle reply would be right. Remove it.")
        return is_intact

    def command(self) -> str:
        """Programs read their settings from HOME, so that is the working folder only for a task that speaks of it."""
        about_home = ABOUT_HOME.search("\n".join([self.task.instruction, self._text]))
        settings = f"HOME={'$PWD' if about_home else '/tmp'} PYTHONUSERBASE={USER_BASE} PYTHONDONTWRITEBYTECODE=1"
        return f"export {settings}; eval {shlex.quote(self.task.check)}"

    def guarded_command(self) -> str:
        """The command for a folder that may hold modules of the policy's."""
        if not self._runs_code:
            return self.command()
        own = "\n".join(path for path in self._own if path.endswith(".py") or not PurePosixPath(path).suffix)
        return f"{EXIT_GUARD}; export CLAW_CHECK_FILES={shlex.quote(own)}; {self.command()}"

    def _guarded(self, folder: bytes) -> bytes:
        """Returns the folder without intruders, and with the check's own files as the task gave them."""
        intruders = Intruders(self.task, self._own)
        own = set(map(PurePosixPath, self._own))
        above_own = {parent for path in own for parent in path.parents}
        dropped = set()
        for path, entry in entries_of(folder).items():
            is_in_the_way = path in own or (path in above_own and not entry.isdir())
            if is_in_the_way or (self._runs_code and intruders.includes(path, entry.issym())):
                dropped.add(path)
        return without(folder, dropped, first=self._own)

    def _is_intact(self, folder: bytes | None) -> bool:
        """A script of the policy's that the check ran could have rewritten a later test, or added a module."""
        if folder is None:
            return False
        intruders = Intruders(self.task, self._own)
        if any(intruders.hides_module(path, entry.issym()) for path, entry in entries_of(folder).items()):
            return False
        tidies_up = re.search(r"\b(?:rm|mv)\s", self.task.check)
        return bool(tidies_up) or holds(folder, {path: text for path, text in self._own.items() if CODE.search(path)})

    def _raise_own_fault(self, ran: Ran, folder: bytes) -> None:
        """Raises if the check failed for a reason that the policy cannot have given."""
        if ran.status == KILLED and not self._may_run_policy_code(folder):
            seconds = self._limits.seconds
            raise ClawError(f"The check takes over {seconds:g} s. Make it quicker, or raise env.limits.seconds.")
        syntax_error = BAD_SYNTAX.search(ran.output)
        if syntax_error:
            raise ClawError(f"The check is not valid bash ({syntax_error[0]}). Fix it.")
        if re.search(r"(?m)\bPATH=|\bsource\s|(?:^|[;&|(])\s*\.\s", self._text):  # the policy may have to supply it
            return
        for program, module in dict.fromkeys(NOT_INSTALLED.findall(ran.output)):
            name = program or module
            is_named = re.search(rf"(?<![\w./-]){re.escape(name)}(?![\w.-])", self.task.check)
            is_called = re.search(rf"(?m)(?:^|[;&|(])\s*{re.escape(name)}\s", self._text)
            if (is_named or is_called) and (module or not is_program(program)):
                raise ClawError(f"The check needs {name}. Install it with the system's package manager.")

    def _may_run_policy_code(self, folder: bytes) -> bool:
        """A pipe or a link can hold up any check, and a script can hold up one that runs code."""
        entries = {str(path): entry for path, entry in entries_of(folder).items() if str(path) not in self._own}
        if any(entry.isfifo() or entry.issym() for entry in entries.values()):
            return True
        files = {path: entry for path, entry in entries.items() if entry.isfile()}
        if any(runs_in(self._text, replace(self.task, files=dict.fromkeys(files, "")))):
            return True
        has_code = any(CODE.search(path) or entry.mode & stat.S_IXUSR for path, entry in files.items())
        return has_code and self._runs_code


def pass_untouched(checks: Sequence[Check], limits: SandboxLimits) -> list[bool]:
    """Tries each check on its task's files. They share one sandbox, which takes longer to start than most checks.

    Each has a folder of its own, so a check that names /work must come alone.
    """
    seconds = min(limits.seconds, TRIAL_S)
    if len(checks) == 1:
        ran = run_once(checks[0].command(), pack_files(checks[0].task.files), replace(limits, seconds=seconds))
        return [ran.status == 0]
    files: dict[str, str] = {}
    lines = []
    for number, check in enumerate(checks):
        files |= {f"{number}/{path}": text for path, text in check.task.files.items()}
        trial = f"timeout -s KILL {seconds:g} bash -c {shlex.quote(check.command())} </dev/null &>/dev/null"
        enter = f"cd /work/{number}" if check.task.files else f"mkdir /work/{number} && cd $_"
        lines.append(f"{enter} && {trial} && echo {number}")
    files["trials"] = "\n".join(lines)
    shared = replace(limits, seconds=(seconds + 1) * len(checks))
    passed = run_once("bash trials 2>/dev/null", pack_files(files), shared).output.split()
    return [str(number) in passed for number in range(len(checks))]
