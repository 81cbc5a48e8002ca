# A weighted sum: +reward@reward.parts.game=env +reward@reward.parts.model=agentrm +reward.weights.model=0.5
_target_: claw.rewards.mix.Mix
parts: {}
weights: {}
