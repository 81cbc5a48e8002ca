"""A real `env=chat` in a process of its own."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

KEY = secrets.token_hex()
HEADERS = {"Authorization": f"Bearer {KEY}"}


@contextmanager
def chat_server(overrides: Sequence[str]) -> Iterator[str]:
    """Gives its URL. What it says after that goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = "env=chat", "env.port=0", f"run_dir={folder}", "wandb.mode=disabled"
        command = [sys.executable, "-um", "claw.run", *fixed, *overrides]
        environment = os.environ | {"CLAW_API_KEY": KEY}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as run:
            try:
                urls = (found[1] for line in run.stdout or () if (found := re.match("Ready.* (http.*)/", line)))
                url = next(urls, None) or sys.exit("The run did not start.")
                threading.Thread(target=sys.stderr.writelines, args=[run.stdout], daemon=True).start()
                yield url
            finally:
                run.kill()
