"""Clients that chat without a break in all three formats, and remember every reply that they were given whole."""

import json
import threading
import time
from contextlib import suppress
from itertools import count
from typing import Any

import httpx

from faults.commands import KEY

ROUTES = "chat/completions", "responses", "messages"
LAST_EVENTS = "[DONE]", "response.completed", "response.incomplete", "message_stop"
WISH = "keep it shorter"


class Users:
    def __init__(self, port: int, clients: int, pause_s: float, wish_every: int = 0) -> None:
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=600, trust_env=False)
        self.acknowledged: list[tuple[str, str]] = []  # the session, and what was asked
        self.failures = 0
        self._numbers, self._over, self._wish_every = count(1), threading.Event(), wish_every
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
            with suppress(httpx.HTTPError, ValueError):
                messages += [{"role": "assistant", "content": self._ask(messages, number)}]
                self._ask([*messages, {"role": "user", "content": self._feedback(number)}], number)
                continue
            self.failures += bool(self.acknowledged)
            time.sleep(0.2)

    def _feedback(self, number: int) -> str:
        if self._wish_every and number % self._wish_every == 0:
            return f"{WISH}, {number} words"
        return "thanks" if number % 5 < 3 else "wrong"

    def _ask(self, messages: list[dict[str, str]], number: int) -> str:
        route, streams = ROUTES[number % 3], number % 2 == 0
        body = {"input": messages} if route == "responses" else {"messages": messages, "max_tokens": 8}
        headers = {"X-Session-Id": str(number)}
        response = self.http.post(f"/v1/{route}", json=body | {"stream": streams}, headers=headers).raise_for_status()
        if streams:
            lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
            if not any(name in "".join(lines[-1:]) for name in LAST_EVENTS):
                raise ValueError("The stream was cut short.")
            parts = [json.loads(line) for line in lines if line != "[DONE]"]
        else:
            parts = [response.json()]
        if any(part.get("error") for part in parts):
            raise ValueError("The stream ended in an error.")
        self.acknowledged.append((str(number), messages[-1]["content"]))
        return "".join(map(_text_of, parts))


def _text_of(part: dict[str, Any]) -> str:
    """Of a whole answer, or of one event of a stream."""
    match part:
        case {"choices": [{"message": said} | {"delta": said}]}:
            return said.get("content") or ""
        case {"delta": str(text) | {"text": text}} | {"content": [{"text": text}]}:
            return text
        case {"output": [{"content": [{"text": text}]}]}:
            return text
    return ""
