"""The two places where a reward model can run: at a URL, or in this process."""

import os
import threading
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from claw.config.addresses import shown_url
from claw.rewards.models.client import ScoringError
from claw.runtime.calls import CallError, retry
from claw.runtime.http.client import client_for, post

DEFAULT_URL = "http://127.0.0.1:28080"
URL_VARIABLE = "RM_API_URL"
KEY_VARIABLE = "CLAW_RM_API_KEY"


class HttpBackend:
    def __init__(self, url: str | None = None, *, timeout_s: float = 300, retries: int = 2) -> None:
        self.url = (url or os.environ.get(URL_VARIABLE) or DEFAULT_URL).rstrip("/")
        self._retries = retries
        self._http = client_for(self.url, KEY_VARIABLE, timeout_s)

    def score_batch(self, states: Sequence[Any], max_length: int) -> Any:
        body = {"states": states, "max_length": max_length}
        try:
            return retry(lambda: post(self._http, "score_batch", body, itemgetter("scores")), self._retries)
        except CallError as error:
            raise ScoringError(f"The reward model at {shown_url(self.url)} gave no scores. {error}") from error

    def close(self) -> None:
        self._http.close()


class ModelBackend:
    def __init__(self, path: str, device: str | None = None, *, batch_tokens: int = 4096) -> None:
        """`path` is a sequence classifier's hub name or folder. Without a device, it takes a GPU if there is one."""
        from claw.rewards.models.classifier import Classifier  # a client alone needs no torch

        self._classifier = Classifier(path, device)
        self._batch_tokens = batch_tokens
        self._busy = threading.Lock()
        self.max_length = self._classifier.max_length

    def score_batch(self, states: Sequence[Any], max_length: int) -> list[dict[str, Any]]:
        with self._busy:
            try:
                read = [self._classifier.read(state, max_length) for state in states]
            except ValueError as error:
                raise ScoringError(str(error)) from error
            scores = self._classifier.score_all([one.ids for one in read], self._batch_tokens)
        return [
            {"score": score, "n_tokens": len(one.ids), "truncated": one.truncated}
            for score, one in zip(scores, read, strict=True)
        ]

    def close(self) -> None:
        pass
