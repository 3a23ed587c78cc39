"""Hooks: code that runs at given steps of training, and costs nothing between them."""

from numflow.hooks.logger import TensorLogger
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import StopAtStep
from numflow.hooks.triggered import TriggeredHook
from numflow.hooks.triggers import HookTrigger, NoHookTrigger, StepHookTrigger, TimeHookTrigger

__all__ = [
    "Hook",
    "HookTrigger",
    "NoHookTrigger",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunResult",
    "StepHookTrigger",
    "StopAtStep",
    "TensorLogger",
    "TimeHookTrigger",
    "TriggeredHook",
]
