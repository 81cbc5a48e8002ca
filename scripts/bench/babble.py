"""A workload as an environment: random words of exact lengths."""

from dataclasses import dataclass

from bench.workloads import WORKLOADS, reward, words
from claw.envs import Environment, Observation, Transition

words(1, "")  # loads the tokenizer now, and not in each of the server's threads at once


@dataclass
class Babble(Environment):
    workload: str

    def reset(self, seed: int) -> Observation:
        self.task, self.turn = seed, 0
        self.system_prompt = WORKLOADS[self.workload].system(seed)
        return Observation(WORKLOADS[self.workload].observation(seed, 0))

    def step(self, reply: str) -> Transition:
        self.turn += 1
        text = WORKLOADS[self.workload].observation(self.task, self.turn, reply)
        return Transition(Observation(text), reward(reply), done=False)
