"""`hardware=tinker`: an engine and a trainer whose weights are on the Tinker service."""
