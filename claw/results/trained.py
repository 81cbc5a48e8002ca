"""What a set of weights has been trained on, as far as run folders record it."""

from collections.abc import Iterator
from pathlib import Path

from claw.data.identity import continues, names_in
from claw.messages import Message
from claw.results.folder import FIRST_STAGE, RunFolder

TRAINED_BEFORE = "trained_before"  # in summary.json: held-out tasks that the run's starting weights had been trained on
MAX_DEPTH = 3  # of weights in their run's folder, as in checkpoints/step-9/adapter


def names_trained_on(weights: str | Path) -> set[str]:
    """The names of the tasks that the run of these weights has seen, and the runs that it started from."""
    names = set[str]()
    for run in _lineage(Path(weights), set()):
        names.update(run.summary().get(TRAINED_BEFORE, ()))  # the earlier run may be gone
        for episode in run.episode_log.read(lambda row: row["kind"] == "train"):
            later: list[Message] = []
            for turn in reversed(episode["turns"]):
                if turn["skipped"] != "held_out":
                    names.update(turn.get("shows", ()))
                    if not continues(later, turn["messages"]):
                        later = turn["messages"]
                        names.update(names_in(later))
    return names


def _lineage(weights: Path, found: set[Path]) -> Iterator[RunFolder]:
    path = weights.expanduser().resolve()
    runs = map(RunFolder, [path, *path.parents[:MAX_DEPTH]] if path.is_dir() else [])
    run = next((run for run in runs if run.config_file.is_file() and run.summary()), None)
    if run and run.path not in found:
        found.add(run.path)
        yield run
        yield from _lineage(run.path / FIRST_STAGE, found)
        yield from _lineage(Path(run.config()["model"]["path"]), found)
