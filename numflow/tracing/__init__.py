"""From timed runs to `RunMetadata`, and from that to tables and timelines."""
