"""The `numflow` command: flags, messages and output files around the library."""
