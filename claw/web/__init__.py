"""What claw's own servers share: who may ask and how much, reading a body, and running in the background."""
