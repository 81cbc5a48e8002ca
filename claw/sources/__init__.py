"""Where groups of episodes come from."""
