"""checkpoints/step-N/: written atomically, and verified before use."""

import json
import logging
import math
from collections.abc import Callable, Collection
from pathlib import Path

from claw.results.files import atomic_write, checksum
from claw.results.scores import best_step

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
WEIGHTS_FOLDERS = "model", "tinker", "adapter"  # a checkpoint has one of them


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self._root / f"step-{step}"

    def weights(self, step: int) -> Path:
        return weights_in(self.path(step))

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with atomic_write(self.path(step)) as draft:
            draft.mkdir(parents=True)
            write(draft)
            files = filter(Path.is_file, sorted(draft.rglob("*")))
            digests = {file.relative_to(draft).as_posix(): checksum(file) for file in files}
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
            return all(checksum(self.path(step) / name) == digest for name, digest in digests.items())
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def best(self, scores: dict[int, float]) -> int | None:
        return best_step({step: scores.get(step, -math.inf) for step in self.steps()})

    def surplus(self, newest: int, keep: int, scores: dict[int, float], wanted: Collection[int] = ()) -> list[Path]:
        """All but the last `keep` up to step `newest`, the one that evaluated best, and those that are wanted."""
        older = [step for step in self.steps() if step <= newest][:-keep]
        spared = {self.best(scores), *wanted}
        return [self.path(step) for step in older if step not in spared]


def weights_in(checkpoint: Path) -> Path:
    """Its adapter, its whole model, or the path of its weights on Tinker."""
    return next(filter(Path.exists, map(checkpoint.joinpath, WEIGHTS_FOLDERS)), checkpoint / "adapter")
