"""The command `numflow trace`."""
