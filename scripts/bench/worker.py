"""Runs one measurement in a process of its own, so that memory and threads are its alone."""

import gc
import json
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1]


def measure(
    function: str, python: str = sys.executable, limit_s: float | None = None, **arguments: Any
) -> dict[str, Any]:
    """Raises subprocess.TimeoutExpired after `limit_s`. The result has the process's whole time as `wall_s`."""
    print(f"{function} {arguments}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [python, "-m", "bench.worker", function, json.dumps(arguments), str(result)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(SCRIPTS), os.getenv("PYTHONPATH", "")])}
        place = None if python == sys.executable else folder  # a peer may write its caches where it stands
        started = time.monotonic()
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=variables,
            cwd=place,
            timeout=limit_s,
        )
        if done.returncode:
            sys.exit(f"{function} failed with status {done.returncode}:\n{done.stdout[-3000:]}")
        print(f"  {result.read_text()}", file=sys.stderr)  # so that a later failure loses nothing
        return arguments | json.loads(result.read_text()) | {"wall_s": time.monotonic() - started}


def peak_gb() -> float:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    function, arguments, result = sys.argv[1:]
    run = pkgutil.resolve_name(f"bench.{function}")
    gc.freeze()  # as claw's own entry point does after its imports
    measured = run(**json.loads(arguments))
    Path(result).write_text(json.dumps(measured | {"peak_gb": peak_gb()}))
