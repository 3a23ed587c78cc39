"""Hooks: code that runs at given steps of training, and costs nothing between them."""

from numflow.hooks.averaging import AverageWeights
from numflow.hooks.evaluator import Evaluator
from numflow.hooks.feeding import FeedFn, FinalOps
from numflow.hooks.guard import NanGuard
from numflow.hooks.logger import (
    LossLogger,
    ReplicaLogger,
    RunLoss,
    StepRateLogger,
    TensorLogger,
    log,
)
from numflow.hooks.named import create
from numflow.hooks.plateau import EarlyStopping, ReduceOnPlateau
from numflow.hooks.profiler import Profiler
from numflow.hooks.recorder import Recorder
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.saver import CheckpointSaver
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import StopAfterSeconds, StopAtStep, StopOnLossChange
from numflow.hooks.support.status import GraphStatus, SessionStatus
from numflow.hooks.support.task_scope import Task
from numflow.hooks.triggered import TriggeredHook
from numflow.hooks.triggers import HookTrigger, NoHookTrigger, StepHookTrigger, TimeHookTrigger

__all__ = [
    "AverageWeights",
    "CheckpointSaver",
    "EarlyStopping",
    "Evaluator",
    "FeedFn",
    "FinalOps",
    "GraphStatus",
    "Hook",
    "HookTrigger",
    "LossLogger",
    "NanGuard",
    "NoHookTrigger",
    "Profiler",
    "Recorder",
    "ReduceOnPlateau",
    "ReplicaLogger",
    "RunLoss",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunResult",
    "SessionStatus",
    "StepHookTrigger",
    "StepRateLogger",
    "StopAfterSeconds",
    "StopAtStep",
    "StopOnLossChange",
    "Task",
    "TensorLogger",
    "TimeHookTrigger",
    "TriggeredHook",
    "create",
    "log",
]
