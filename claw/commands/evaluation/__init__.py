"""`claw eval`: scores a checkpoint or a plain model, or compares two task by task."""
