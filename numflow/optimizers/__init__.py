"""Optimizers. Each is its equations in ordinary ops, so the compiler fuses it like anything else."""

from numflow.optimizers.rules import SGD, Adam

__all__ = ["SGD", "Adam"]
