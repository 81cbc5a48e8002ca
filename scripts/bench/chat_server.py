"""A real `env=chat` in a process of its own."""

import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def chat_server(overrides: Sequence[str]) -> Iterator[str]:
    """Gives its URL. What it says after that goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = "env=chat", "env.port=0", f"run_dir={folder}", "wandb.mode=disabled"
        command = [sys.executable, "-um", "claw.run", *fixed, *overrides]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
            try:
                urls = (found[1] for line in run.stdout or () if (found := re.match("Ready.* (http.*)/", line)))
                url = next(urls, None) or sys.exit("The run did not start.")
                threading.Thread(target=sys.stderr.writelines, args=[run.stdout], daemon=True).start()
                yield url
            finally:
                run.kill()
