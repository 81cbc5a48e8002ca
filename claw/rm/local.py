"""Runs a reward model in this process."""

import threading
from collections.abc import Sequence
from typing import Any

from claw.rm.client import ScoringError


class ModelBackend:
    def __init__(self, path: str, device: str | None = None, *, batch_tokens: int = 4096) -> None:
        """`path` is a sequence classifier's hub name or folder. Without a device, it takes a GPU if there is one."""
        from claw.rm.classifier import Classifier  # a client alone needs no torch

        self._classifier, self._batch_tokens = Classifier(path, device), batch_tokens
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
