"""What a run leaves behind and shows: its folder, W&B and the console."""
