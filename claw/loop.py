"""The training loop: collect, learn, publish, evaluate."""

from collections.abc import Callable
from dataclasses import dataclass

from claw.config.schema import Config
from claw.engines.publisher import Publisher
from claw.records import Group, Metrics
from claw.results.tracker import Tracker
from claw.sources.source import Source
from claw.trainers.learner import Learner
from claw.trainers.schedule import Schedule


@dataclass
class Loop:
    """The objects of a run, and the steps between them."""

    config: Config
    source: Source
    learner: Learner
    publisher: Publisher
    tracker: Tracker
    schedule: Schedule

    def run(self, stop_requested: Callable[[], bool]) -> None:
        learner = self.learner
        tracker = self.tracker
        self.source.components.stop_requested = stop_requested
        resumed = tracker.resume(learner)
        with tracker.running():
            step, version = self.start(resumed)
            self.schedule.resume(tracker.history[-1])
            while step != self.config.steps and not tracker.spending.used_up():
                step += 1
                with tracker.timing("sample"):
                    groups = self.collect(step)
                if groups is None:  # a stop was asked for
                    tracker.ensure_saved(step - 1, learner)
                    break
                with tracker.timing("train"):
                    batch = learner.prepare(groups, version)
                    batch.rate_share = self.source.rate_share(groups)
                    metrics = learner.update(batch, step, self.source.abandons_update)
                progress = self.schedule.advance(step)
                with tracker.timing("publish"):
                    version, checks = self.publish(step, groups)
                evaluated, measured = self.evaluate(step, version)
                tracker.log(step, groups, metrics | checks | progress | measured, evaluated)
                if not self.end_step(step, version, groups, stopping=stop_requested() or tracker.spending.used_up()):
                    break

    def start(self, resumed: int | None) -> tuple[int, int]:
        """Returns the step that the run stands at, and the version that it serves."""
        version = self.source.resume(resumed or 0)
        self.publisher.publish(version)
        self.publisher.serve(version)
        if resumed is None:
            evaluated, measured = self.evaluate(0, version)
            self.tracker.log(0, [], measured, evaluated)
            self.tracker.save(0, self.learner)
        self.source.open()
        return resumed or 0, version

    def collect(self, step: int) -> list[Group] | None:
        groups = self.source.collect(step)
        self.source.withhold(groups or [])
        return groups

    def publish(self, step: int, groups: list[Group]) -> tuple[int, Metrics]:
        """Returns the version to serve: the new one, or an older one if the source rejects it or rolls back."""
        if self.source.samples_from(step):
            self.publisher.publish(step)
        version, metrics = self.source.choose_version(step, groups)
        if version != step:
            self.learner.load(self.tracker.folder.checkpoints.path(version))
            self.publisher.publish(version)
        return version, metrics

    def evaluate(self, step: int, version: int) -> tuple[dict[str, list[Group]], Metrics]:
        """Returns the groups by the prefix of their metrics, and what is measured without playing."""
        source = self.source
        if step and not source.evaluation_due(step):
            return {}, {}
        with self.tracker.timing("eval"), self.schedule.paused():
            tested = source.evaluate(version) if source.test_due(step) else []
            return {"eval": tested, "validation": source.validate(version)}, source.measure()

    def end_step(self, step: int, version: int, groups: list[Group], stopping: bool) -> bool:
        """Saves before serving, so that a crash cannot lose a served version. Returns whether to continue."""
        error = self.tracker.fatal_error(groups)
        if stopping or error or self.tracker.checkpoint_due(step):
            self.tracker.save(step, self.learner, self.source.wanted_checkpoints())
        if self.source.samples_from(step):
            self.publisher.serve(version)
        self.source.end_step(step)
        if error:
            raise error
        return not stopping
