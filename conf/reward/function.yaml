# Your own function(messages, **arguments) scores each episode.
_target_: claw.rewards.function.Function
function: ???
arguments: {}
