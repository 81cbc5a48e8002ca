"""Reads a run's scores out of its metrics, and says which version is the best."""

from collections.abc import Sequence

from claw.results.files import Row

LOSS = "validation/loss"


def by_version(metrics: Sequence[Row], key: str) -> dict[int, float]:
    """Agent programs' own evaluations are logged a step after the version that played, and so name that version."""
    version_key = f"{key.partition('/')[0]}/version"
    return {int(row[version_key if version_key in row else "step"]): row[key] for row in metrics if key in row}


def merit_key(metrics: Sequence[Row]) -> str:
    """What the best version is chosen by: success on validation tasks, or their outcome where that is not measured.

    A run that has no such tasks has only its evaluations. Where all score 0, as free text does, the loss decides.
    """
    kind = (
        "validation" if any("validation/success" in row or "validation/outcome" in row for row in metrics) else "eval"
    )
    key = f"{kind}/outcome" if any(row.get(f"{kind}/unchecked") for row in metrics) else f"{kind}/success"
    scores_nothing = not any(row.get(key) for row in metrics)
    return LOSS if scores_nothing and any(LOSS in row for row in metrics) else key


def merits_of(metrics: Sequence[Row]) -> dict[int, float]:
    """By version. Higher is better."""
    key = merit_key(metrics)
    return {version: -value if key == LOSS else value for version, value in by_version(metrics, key).items()}


def best_step(scores: dict[int, float]) -> int | None:
    """Returns the step with the highest score. Ties go to the latest."""
    return max(scores, key=lambda step: (scores[step], step), default=None)


def milestones(metrics: Sequence[Row]) -> dict[str, Row]:
    """The first, the final and the best version, each with its step, and its success if it was evaluated."""
    scores = by_version(metrics, "eval/success")
    if not scores:
        return {}
    steps = {"first": min(scores), "final": max(scores), "best": best_step(merits_of(metrics)) or 0}
    return {name: {"step": step, "success": scores.get(step)} for name, step in steps.items()}
