"""Clients that chat without a break, and remember every reply that they were given whole."""

import json
import threading
import time
from contextlib import suppress
from itertools import count

import httpx


class Users:
    def __init__(self, port: int, clients: int, pause_s: float) -> None:
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
        self.acknowledged: list[str] = []
        self.failures = 0
        self._numbers, self._over = count(), threading.Event()
        self._threads = [threading.Thread(target=self._talk, args=[pause_s], daemon=True) for _ in range(clients)]
        for thread in self._threads:
            thread.start()

    def leave(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _talk(self, pause_s: float) -> None:
        while not self._over.wait(pause_s):
            number = next(self._numbers)
            messages = [{"role": "user", "content": f"hello {number}"}]
            with suppress(httpx.HTTPError, LookupError, ValueError):
                messages += [{"role": "assistant", "content": self._ask(messages, number)}]
                self._ask([*messages, {"role": "user", "content": "thanks" if number % 3 else "wrong"}], number)
                continue
            self.failures += bool(self.acknowledged)
            time.sleep(0.2)

    def _ask(self, messages: list[dict[str, str]], number: int) -> str:
        body = {"messages": messages, "stream": number % 2 == 0, "session_id": str(number)}
        response = self.http.post("/v1/chat/completions", json=body).raise_for_status()
        if not body["stream"]:
            parts = [response.json()]
        elif not response.text.endswith("[DONE]\n\n"):
            raise ValueError("The stream was cut short.")
        else:
            parts = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
        choices = [part["choices"][0] for part in parts]
        self.acknowledged.append(parts[0]["id"])
        return "".join((one.get("message") or one.get("delta", {})).get("content") or "" for one in choices)
