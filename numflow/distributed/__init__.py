"""Synchronous training on many machines, which survives slow and dead workers."""

from numflow.distributed.launch import train

__all__ = ["train"]
