"""Where groups of episodes come from: environments (`play`), conversations (`chat`) or agent `programs`."""
