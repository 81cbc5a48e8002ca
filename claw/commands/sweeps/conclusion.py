"""The end of a sweep: its report, the comparison in W&B, and its exit status."""

from claw.commands.sweeps.sweep import Sweep
from claw.errors import ClawError
from claw.results.console import say, show_table
from claw.results.folder import FREE_KEYS, without
from claw.results.report import experiments, tables
from claw.results.report.write import write_report
from claw.results.wandb_logger import WandbLogger


def conclude(sweep: Sweep, experiment: str | None) -> None:
    outcomes = sweep.outcomes()
    failed = {name: error for name, error in outcomes.items() if error}
    if any(sweep.path.glob("*/summary.json")):
        arms = write_report([sweep.path], failed)
        shown = [tables.scores(arms), tables.differences(arms)]
        shown += [experiments.against_record(experiment, arms)] if experiment else []
        for table in shown:
            show_table(table.title, table.columns, table.rows)
        changed = without(dict.fromkeys(sweep.changed_keys()), (*FREE_KEYS, "experiment", "seed"))
        if experiment and changed:
            say(f"The command set {', '.join(changed)}, so this may not be the experiment that is on record.")
        contents = {table.title: (table.columns, table.rows) for table in [*shown, tables.per_run(arms)] if table.rows}
        mirror = WandbLogger(sweep.path, arms[0].runs[0].config["wandb"] | {"name": "comparison"}, {}, "comparison")
        mirror.log_comparison(contents, sweep.path / "report.png")
        mirror.close({"status": "finished"})
        say(f"Report: {sweep.path / 'report.html'}")
    if failed:
        listed = "".join(f"\n  {name}: {error}" for name, error in failed.items())
        raise ClawError(f"{len(failed)} of {len(outcomes)} jobs failed:{listed}\n{sweep.resuming()}")
