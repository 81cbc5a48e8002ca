"""Reports on runs and sweeps: statistics over seeds, figures, and a page to read episodes in."""
