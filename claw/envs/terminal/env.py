"""The terminal environment."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from claw.config.fields import number
from claw.envs.base import UNCHECKED, Observation, Transition
from claw.envs.from_file import FileEnvironment
from claw.envs.taskfiles import Row, row_for
from claw.envs.taskfiles.columns import ABSENT, find
from claw.envs.taskfiles.values import as_text, is_blank, parse_nested
from claw.envs.terminal.chores import draw_chore
from claw.envs.terminal.sandbox import MB, SandboxLimits, pack_files, require_sandbox, run_command
from claw.envs.tools import answer_calls, shown_results, text_tool
from claw.errors import ClawError
from claw.markup import COMMON, well_formed

TOOLS = [text_tool("bash", "Runs a shell command in the working folder.", "command")]
PROMPT = "Do the task with the bash tool. When it is done, say so, and call no tool."


@dataclass
class Terminal(FileEnvironment):
    """Gives an instruction and some files. After the policy's commands, the task's check decides."""

    tasks: str | None = None  # a file with the columns instruction, check and files; null generates chores
    question: str = "instruction"  # the column that holds the instruction
    answer: str | None = "check"  # the column that holds the check: a command that exits with 0 if the task is done
    system_prompt: str = PROMPT  # the system message
    hint: str | None = "Call bash with this command: {solution}"  # for the teacher, where a task has a `solution`
    max_steps: int = number(6, at_least=1)  # replies after which the check is run in any case
    limits: SandboxLimits = field(default_factory=SandboxLimits)

    local_options = ("tasks", "test_tasks", "limits")
    own_columns = ("files", "solution")

    def __post_init__(self) -> None:
        require_sandbox()
        super().__post_init__()

    def check_row(self, row: Row) -> None:
        if sum(len(text.encode()) + 4096 for text in _files(row).values()) > self.limits.disk_mb * MB:
            raise ClawError(f"{row.place}: its files are over {self.limits.disk_mb} MB. Raise env.limits.disk_mb.")

    def reset(self, seed: int) -> Observation:
        if self.rows or seed in self.test_seeds():
            return self.start(row_for(seed, self.rows, self.test_rows).values)
        instruction, files, check, solution = draw_chore(seed)
        return self.start({self.question: instruction, "files": files, self.answer or "": check, "solution": solution})

    def start(self, task: dict[str, Any]) -> Observation:
        """No sandbox starts before the first command."""
        start = self.first_observation(task, tools=TOOLS)
        self._check = (start.row or {}).get(self.answer or "")
        self._solution = _cell(task, "solution")
        self._folder, self._steps = pack_files(_files(Row("The task", task))), 0
        return start

    def reference_reply(self) -> str | None:
        return self._solution and COMMON.write([{"name": "bash", "arguments": {"command": self._solution}}])

    def step(self, reply: str) -> Transition:
        self._steps, self._failed = self._steps + 1, False
        results = answer_calls(reply, self._call)
        self._failed |= any(result.startswith("Error:") for result in results)
        info: dict[str, Any] = {"verdict": -1} if self._failed else {}
        if self.hint and self._solution and self._steps == 1:  # later, the files may have changed
            info["hint"] = self.hint.replace("{solution}", self._solution)
        if results and self._steps < self.max_steps:
            return Transition(shown_results(results, TOOLS), 0.0, False, info=info)
        if self._check is None:
            return Transition(Observation("\n".join(results)), 0.0, True, info=info | {UNCHECKED: True})
        passed = run_command(as_text(self._check), self._folder, self.limits).status == 0
        seen = "\n".join([*results, "The check passes." if passed else "The check fails."])
        return Transition(Observation(seen), float(passed), True, passed, info)

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if name != "bash" or not isinstance(command := arguments.get("command"), str):
            return "Error: the one tool is bash, and its one argument is command."
        status, output, self._folder = run_command(command, self._folder, self.limits)
        self._failed |= status != 0
        return f"Exit code {status}\n{output}".strip()


def _cell(values: dict[str, Any], column: str) -> Any:
    """An object of empty files is not blank."""
    value = find(values, column)
    return None if value is ABSENT or (is_blank(value) and not isinstance(value, dict)) else value


def _files(row: Row) -> dict[str, str]:
    given = _cell(row.values, "files") or {}
    if not isinstance(files := parse_nested(given) if isinstance(given, str) else given, dict):
        raise ClawError(f'{row.place}: files must be an object, such as {{"notes.txt": "its text"}}.')
    files = {name: text for name, text in files.items() if text is not None}  # Arrow gives every row every name
    for name, text in files.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or any(str(one) in files for one in path.parents):
            raise ClawError(f"{row.place}: '{name[:80]}' cannot be a file in the working folder. Give another path.")
        if not isinstance(text, str):
            raise ClawError(f"{row.place}: the content of '{name[:80]}' is not text. Put it in quotes.")
    return {name: well_formed(text) for name, text in files.items()}
