"""What a plugin needs to write files as numflow does."""

from numflow._files import explaining, locking, writing

__all__ = ["explaining", "locking", "writing"]
