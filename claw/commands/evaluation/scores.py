"""The tables that `claw eval` shows and saves. Every interval is over tasks."""

from collections.abc import Iterator, Sequence

from claw.records import Group, episodes_of
from claw.results.metrics import by_env, measures_success
from claw.results.report import tables
from claw.results.report.statistics import Estimate, mean, pass_at, share, sign_test

COLUMNS = ["measure", "tasks", "value", "low", "high"]


def task_scores(groups: Sequence[Group], ks: Sequence[int]) -> dict[str, list[float]]:
    """Each measure's value on each task. A failed episode counts as a try that did not succeed."""
    return {
        f"{name} {measure}".strip(): values
        for name, some in ({"": groups} | by_env(groups)).items()
        for measure, values in _measures(some, ks)
    }


def estimate(values: Sequence[float]) -> Estimate:
    """Wilson's interval where each task is either solved or not, and otherwise a bootstrap."""
    return share(round(sum(values)), len(values)) if set(values) <= {0, 1} else mean(values)


def scores_table(scores: dict[str, list[float]], title: str) -> tables.Table:
    rows = [[name, len(values), *cells(estimate(values))] for name, values in scores.items()]
    return tables.Table(f"{title}, with 95% intervals", COLUMNS, rows)


def difference_table(first: dict[str, list[float]], second: dict[str, list[float]], title: str) -> tables.Table:
    """Pairing takes out how hard each task is, so the interval is narrower than the two separate ones suggest."""
    rows = []
    for name in (name for name in first if name in second):
        changes = [after - before for before, after in zip(first[name], second[name], strict=True)]
        better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
        rows.append([name, len(changes), *cells(mean(changes)), better, worse, round(sign_test(better, worse), 4)])
    return tables.Table(f"{title}, with paired 95% intervals", [*COLUMNS, "better", "worse", "sign test p"], rows)


def _measures(groups: Sequence[Group], ks: Sequence[int]) -> Iterator[tuple[str, list[float]]]:
    if not measures_success(list(episodes_of(groups))):
        return
    tries, solved = len(groups[0].episodes), [sum(one.success for one in group.episodes) for group in groups]
    yield "success" if tries == 1 else f"mean@{tries}", [count / tries for count in solved]
    doubling = [2**power for power in range(tries.bit_length())]
    for k in sorted({*ks} or {*doubling, tries}) if tries > 1 else ():
        yield f"pass@{k}", [pass_at(k, count, tries) for count in solved]


def cells(value: Estimate) -> list[float]:
    return [round(number, 3) for number in vars(value).values()]
