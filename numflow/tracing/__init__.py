"""Tracing: turns timed runs into `RunMetadata`, and `RunMetadata` into tables and timelines."""
