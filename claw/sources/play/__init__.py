"""The source in which the policy plays an environment."""
