"""Optimizers. Each is its equations in ordinary ops, which the compiler fuses like any others."""

from numflow.optimizers.accumulate import Accumulate
from numflow.optimizers.rules import SGD, Adam
from numflow.optimizers.sync import SyncReplicas

__all__ = ["SGD", "Accumulate", "Adam", "SyncReplicas"]
