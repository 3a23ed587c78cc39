"""The optimizers that `--optimizer` offers. To offer another, add a row to `OPTIMIZERS`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numflow import optimizers


class OptimizerChoice(NamedTuple):
    """An optimizer, and what training a table needs to know about it.

    Attributes:
        make: Makes the optimizer from a learning rate.
        learning_rate: The default learning rate.
        slots: How many arrays of state it keeps for each weight, for estimating memory.
    """

    make: Callable[[float], optimizers.Rule]
    learning_rate: float
    slots: int


OPTIMIZERS = {
    "adam": OptimizerChoice(optimizers.Adam, 1e-3, slots=2),
    "adamw": OptimizerChoice(optimizers.AdamW, 1e-3, slots=2),
    "adagrad": OptimizerChoice(optimizers.Adagrad, 1e-2, slots=1),
    "rmsprop": OptimizerChoice(optimizers.RMSProp, 1e-3, slots=1),
    "sgd": OptimizerChoice(lambda rate: optimizers.SGD(rate, momentum=0.9), 1e-2, slots=1),
}
