"""Keeps the policy's modules from ending a check's Python with success, before the check has come to its verdict.

The sandbox's own Python loads this file as `usercustomize`, so it uses only the standard library.
"""

import os
import sys
from opcode import opname
from types import FrameType
from typing import Any

MESSAGE = "A module in the working folder ended the check early."
PROCESS, EXIT = os.getpid(), os._exit
OWN = os.environ.get("CLAW_CHECK_FILES", "").split("\n")
raised: Any = None  # the last exception that reached the program's top level, with its traceback


def is_policys(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    path = os.path.abspath(name)
    return not name.startswith("<") and path.startswith("/work/") and path[len("/work/") :] not in OWN


def wait_for_program(frame: FrameType, *_: Any) -> Any:
    if frame.f_globals.get("__name__") != "__main__":
        return None
    if is_policys(frame):  # its own program may end as it likes
        sys.settrace(None)
        return None
    sys.settrace(getattr)  # getattr(frame, "call", None) traces no other frame, and is quicker than a function of ours
    frame.f_trace_lines = False
    os._exit = sys.modules["posix"]._exit = exit_at_once  # type: ignore[attr-defined, assignment]
    return watch_program


def watch_program(frame: FrameType, event: str, argument: Any) -> Any:
    global raised
    if event == "exception":
        raised = argument
    elif event == "return" and raised and not opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
        _, error, trace = raised
        while trace and not is_policys(trace.tb_frame):
            trace = trace.tb_next
        if trace and isinstance(error, SystemExit) and not error.code:
            error.code = MESSAGE
    return watch_program


def exit_at_once(status: int) -> None:
    """With no caller, it was registered to run at the exit. A forked process may end as it likes."""
    caller = sys._getframe().f_back
    is_foreign = caller is None or is_policys(caller)
    EXIT(status or int(is_foreign and os.getpid() == PROCESS))


if __name__ == "usercustomize":
    sys.settrace(wait_for_program)
