"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from claw.config.schema import Config
from claw.learn.learner import Learner
from claw.policy.publisher import Publisher
from claw.records import Group
from claw.results.tracker import Tracker
from claw.sources.source import Source


@dataclass
class Loop:
    config: Config
    source: Source
    learner: Learner
    publisher: Publisher
    tracker: Tracker

    def run(self, stop_requested: Callable[[], bool]) -> None:
        config, source, tracker = self.config, self.source, self.tracker
        source.stop_requested = stop_requested
        resumed = tracker.resume(self.learner)
        with tracker.running():
            step, version = self.begin(resumed)
            source.open()
            while step != config.steps:
                step += 1
                with tracker.timing("step"):
                    with tracker.timing("sample"):
                        groups = source.collect(step)
                    if groups is None:  # a stop was asked for, and the step before may not have been saved
                        if step - 1 not in tracker.folder.checkpoints.steps():
                            tracker.save(step - 1, self.learner)
                        break
                    with tracker.timing("train"):
                        learned = self.learner.learn(groups, step, version)
                    with tracker.timing("publish"):
                        self.publisher.publish(step)
                        version, reviewed = source.choose_version(step, groups)
                        if version != step:  # the update was turned down, or an older version is wanted back
                            self.learner.load(tracker.folder.checkpoints.path(version))
                            self.publisher.publish(version)

                last = step == config.steps
                evaluated = self.evaluate(version) if last or step % config.eval.every == 0 else []
                tracker.log(step, groups, learned | reviewed, evaluated)
                stopping, fatal_error = stop_requested(), tracker.fatal_error(groups)
                if last or stopping or fatal_error or step % config.checkpoint.every == 0 or tracker.is_best(step):
                    tracker.save(step, self.learner, source.wanted_checkpoints())
                self.publisher.serve(version)
                source.end_step(step)
                if fatal_error:
                    raise fatal_error
                if stopping:
                    break

    def begin(self, resumed: int | None) -> tuple[int, int]:
        """Gives the step that the run stands at, and the version that it serves."""
        version = self.source.resume(resumed or 0)
        self.publisher.publish(version)
        self.publisher.serve(version)
        if resumed is None:
            with self.tracker.timing("step"):
                evaluated = self.evaluate(version)
            self.tracker.log(0, [], {}, evaluated)
            self.tracker.save(0, self.learner)
        return resumed or 0, version

    def evaluate(self, version: int) -> list[Group]:
        with self.tracker.timing("eval"):
            return self.source.evaluate(version)
