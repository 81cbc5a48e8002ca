"""checkpoints/step-N/: written atomically, and verified before use."""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from claw.results.files import atomic_write

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self._root / f"step-{step}"

    def weights(self, step: int) -> Path:
        """Its adapter, its whole model, or the path of its weights on Tinker."""
        others = (self.path(step) / name for name in ("model", "tinker"))
        return next(filter(Path.exists, others), self.path(step) / "adapter")

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with atomic_write(self.path(step)) as draft:
            draft.mkdir(parents=True)
            write(draft)
            files = [file for file in sorted(draft.rglob("*")) if file.is_file()]
            digests = {file.relative_to(draft).as_posix(): _digest(file) for file in files}
            (draft / MANIFEST).write_text(json.dumps({"sha256": digests}, indent=2))

    def latest(self) -> int | None:
        """The newest intact checkpoint. A damaged one is passed over."""
        for step in reversed(self.steps()):
            if self.is_intact(step):
                return step
            log.warning("%s is damaged, and is passed over.", self.path(step))
        return None

    def is_intact(self, step: int) -> bool:
        try:
            digests = json.loads((self.path(step) / MANIFEST).read_text())["sha256"]
            return all(_digest(self.path(step) / name) == digest for name, digest in digests.items())
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def best(self, scores: dict[int, float]) -> int | None:
        return best_step({step: scores.get(step, -1.0) for step in self.steps()})

    def surplus(self, newest: int, keep: int, scores: dict[int, float], wanted: Collection[int] = ()) -> list[Path]:
        """All but the last `keep` up to step `newest`, the one that evaluated best, and those that are wanted."""
        best, older = self.best(scores), [step for step in self.steps() if step <= newest][:-keep]
        return [self.path(step) for step in older if step != best and step not in wanted]


def scores_of(metrics: Iterable[dict[str, Any]]) -> dict[int, float]:
    """Each version's success. Agent programs' own evaluations are logged a step after the version that played."""
    return {row.get("eval/version", row["step"]): row["eval/success"] for row in metrics if "eval/success" in row}


def merits_of(metrics: Sequence[dict[str, Any]]) -> dict[int, float]:
    """What the best version is chosen by: success on validation tasks, or their outcome where that is not measured.

    A run that has no such tasks has only its evaluations.
    """
    for kind in ("validation", "eval"):
        key = f"{kind}/outcome" if any(row.get(f"{kind}/unchecked") for row in metrics) else f"{kind}/success"
        if merits := {row.get(f"{kind}/version", row["step"]): row[key] for row in metrics if key in row}:
            return merits
    return {}


def best_step(scores: dict[int, float]) -> int | None:
    """Returns the step with the highest score. Ties go to the latest."""
    return max(scores, key=lambda step: (scores[step], step), default=None)


def _digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
