"""What the `claw` command does, other than serving: build a run, check, eval, export and sweeps."""
