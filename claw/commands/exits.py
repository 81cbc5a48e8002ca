"""How every command ends: a short message and a status, not a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from claw.errors import ClawError
from claw.results.console import show_logs

INTERRUPTED = 130


@contextmanager
def as_command() -> Iterator[None]:
    show_logs()
    try:
        yield
    except ClawError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno is None:
            raise
        sys.exit(f"Error: {error}. Once that is mended, the same command with the same run_dir goes on.")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
