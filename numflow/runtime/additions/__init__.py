"""What a session adds to the training runs that it is asked for: checks, step targets and sums."""
