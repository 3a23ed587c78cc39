"""Checkpoints: their format, and saving and resuming a session's state."""
