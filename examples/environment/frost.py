"""python -m claw.run env=custom env._target_=frost.Frost steps=10 train.optimizer=muon"""

from claw.envs import Environment, Observation, Transition


class Frost(Environment):
    system_prompt = "Say whether water freezes at this temperature."

    def reset(self, seed: int) -> Observation:
        self.degrees = seed % 100 - 50
        return Observation(f"{self.degrees} degrees", choices=("ice", "water"), prefill="It is ")

    def step(self, reply: str) -> Transition:
        answer = "ice" if self.degrees < 0 else "water"
        right = reply.endswith(answer)
        return Transition(
            Observation("Done."), float(right), done=True, success=right, info={"hint": f"It is {answer}."}
        )
