"""Optimizers. Each is its equations in ordinary ops, which the compiler fuses like any others."""

from numflow.declarations.training_ops import Update
from numflow.optimizers.accumulate import Accumulate
from numflow.optimizers.quasi_newton.lbfgs import LBFGS
from numflow.optimizers.rate_finder import RateSearch, find_learning_rate
from numflow.optimizers.rules import SGD, Adagrad, Adam, AdamW, Lion, Muon, RMSProp
from numflow.optimizers.schedules import cosine_decay, linear_decay, step_decay, warmup
from numflow.optimizers.sync import SyncReplicas
from numflow.optimizers.update_rule import Rule

__all__ = [
    "LBFGS",
    "SGD",
    "Accumulate",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Muon",
    "RMSProp",
    "RateSearch",
    "Rule",
    "SyncReplicas",
    "Update",
    "cosine_decay",
    "find_learning_rate",
    "linear_decay",
    "step_decay",
    "warmup",
]
