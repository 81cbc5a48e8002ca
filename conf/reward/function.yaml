# Your own function(messages, **arguments), one written for TRL, or a verl compute_score. See docs/rewards.md.
_target_: claw.rewards.function.Function
function: ???  # module.name, or file.py:name
arguments: {}
timeout_s: 120
parallel: 8
in_process: false
