# The environment's own rewards, and the verdicts and hints that it gives for each turn.
_target_: claw.rewards.env.EnvScorer
verdicts: true
hints: true
