"""The messages that ask for and describe a run, with TensorFlow's field names and numbers.

Either side parses the other's bytes. Fields that only TensorFlow has a use for are reserved, and
survive a round trip as unknown fields. After editing a .proto file, run `tox -e proto -- --write`.
"""

from numflow.proto.run_pb2 import RunMetadata, RunOptions

__all__ = ["RunMetadata", "RunOptions"]
