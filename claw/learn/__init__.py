"""From scored episodes to an update: advantages, the teacher, the loss and the optimiser."""
