"""What a table's columns mean, and how each is encoded as an input or as the target."""
