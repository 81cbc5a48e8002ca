"""claw trains language-model agents from what happened next."""
