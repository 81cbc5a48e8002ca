"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from claw.config.schema import Config
from claw.learn.advantages import assign_advantages
from claw.learn.learner import Learner
from claw.policy.publisher import Publisher
from claw.records import Group, turns_of
from claw.rewards.scorer import Scorer
from claw.sources.source import Source
from claw.tracking.tracker import Tracker


@dataclass
class Loop:
    config: Config
    source: Source
    scorer: Scorer
    learner: Learner
    publisher: Publisher
    tracker: Tracker

    def run(self, stop_requested: Callable[[], bool]) -> None:
        config, tracker = self.config, self.tracker
        resumed = tracker.resume(self.learner)
        with tracker.running():
            self.publisher.publish(resumed or 0)
            if resumed is None:
                with tracker.timing("step"):
                    evaluated = self.evaluate()
                tracker.log(0, [], {}, evaluated)
                tracker.save(0, self.learner)

            for step in range((resumed or 0) + 1, config.steps + 1):
                with tracker.timing("step"):
                    with tracker.timing("sample"):
                        groups = self.source.collect(step)
                    with tracker.timing("score"):
                        self.scorer.score(groups)
                        assign_advantages(groups, config.method)
                    with tracker.timing("train"):
                        learned = self.learner.update(list(turns_of(groups)), step)
                    with tracker.timing("publish"):
                        self.publisher.publish(step)

                last = step == config.steps
                tracker.log(step, groups, learned, self.evaluate() if last or step % config.eval.every == 0 else [])
                stopping = stop_requested()
                if last or stopping or step % config.checkpoint.every == 0 or tracker.is_best(step):
                    tracker.save(step, self.learner)
                if stopping:
                    break

    def evaluate(self) -> list[Group]:
        with self.tracker.timing("eval"):
            groups = self.source.evaluate()
            self.scorer.score(groups)
        return groups
