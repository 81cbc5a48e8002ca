"""Scorers: they turn what happened next into outcomes, verdicts and hints."""
