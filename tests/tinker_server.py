"""SkyRL's open server of Tinker's API, on loopback."""

import os
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import httpx
import psutil

TESTS, START_S = Path(__file__).parent, 300


@cache
def installed():
    return Path(subprocess.check_output([TESTS.parent / "scripts/tinker-env"], text=True).strip())


class TinkerServer:
    def __init__(self, model, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{port}", folder
        command = [installed() / "venv/bin/python", TESTS / "hosted/skyrl_server.py", model, folder, str(port)]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        with (folder / "log").open("w") as log:
            self._process = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/api/v1/healthz").raise_for_status()
                return
            time.sleep(0.2)
        self.close()
        raise RuntimeError((folder / "log").read_text())

    def unload_adapters(self):
        """It has room for few, and keeps a dead client's for minutes."""
        with closing(sqlite3.connect(self._folder / "tinker.db", timeout=60)) as database:
            models = database.execute("SELECT model_id FROM models WHERE status NOT LIKE 'unload%'").fetchall()
        for (model,) in models:
            httpx.post(f"{self.url}/api/v1/unload_model", json={"model_id": model}, timeout=START_S)

    def close(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                process.kill()
        self._process.wait()
