"""Prunes Optuna's trials, and runs a sweep in one numflow session."""

from numflow_optuna._pruner import Pruner
from numflow_optuna._sweep import Sweep

__all__ = ["Pruner", "Sweep"]
