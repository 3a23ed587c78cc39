"""The records about a graph that several packages share. Each is a `Declarations` subclass."""
