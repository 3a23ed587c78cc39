"""numflow: a training engine that compiles a step into fused kernels and runs it natively."""

# ruff: noqa: I001
import typing as _typing
from types import ModuleType as _ModuleType

from numflow import (
    data as data,
    distributed as distributed,
    errors as errors,
    files as files,
    hooks as hooks,
    linalg as linalg,
    nn as nn,
    optimizers as optimizers,
    random as random,
    timeline as timeline,
)
from numflow.graph.core import Graph as Graph
from numflow.graph.core import Operation as Operation
from numflow.graph.core import Tensor as Tensor
from numflow.hooks.dispatch.monitored import MonitoredSession as MonitoredSession
from numflow.hooks.spec import hookimpl as hookimpl
from numflow.ops import methods as _methods  # noqa: F401  It gives tensors their operators.
from numflow.ops import array_api as _array_api
from numflow.ops.api import *  # noqa: F403
from numflow.runtime.accumulators.dense import Accumulator as Accumulator
from numflow.runtime.accumulators.graph_ops import (
    ConditionalAccumulator as ConditionalAccumulator,
    SparseConditionalAccumulator as SparseConditionalAccumulator,
)
from numflow.runtime.accumulators.sparse import (
    IndexedSlices as IndexedSlices,
    SparseAccumulator as SparseAccumulator,
)
from numflow.runtime.checkpoints.job import Job as Job
from numflow.runtime.checkpoints.snapshots import Snapshot as Snapshot
from numflow.runtime.evaluation import Evaluation as Evaluation
from numflow.runtime.additions.checks import PendingUpdate as PendingUpdate
from numflow.runtime.host.containers import reset_containers as reset_containers
from numflow.runtime.requests import cycle as cycle
from numflow.runtime.session import Session as Session
from numflow.saved.export import export_onnx as export_onnx
from numflow.saved.model import SavedModel as SavedModel, load as load, save as save
from numflow.functions import function as function
from numflow.functions import grad as grad
from numflow.functions import value_and_grad as value_and_grad
from numflow.functions.mapping import hessian as hessian, jacobian as jacobian, vmap as vmap
from numflow.functions.remat import remat as remat
from numflow.transforms.reverse import gradients as gradients

__array_api_version__, __array_namespace_info__ = _array_api.VERSION, _array_api.NamespaceInfo

if _typing.TYPE_CHECKING:
    from numflow.proto import RunMetadata as RunMetadata, RunOptions as RunOptions
else:
    _LAZY = "RunMetadata", "RunOptions"

    def __getattr__(name):
        """Imports protobuf's classes on first use: that is slow, and most jobs need none."""
        if name not in _LAZY:
            raise AttributeError(f"module 'numflow' has no attribute {name!r}")
        from numflow import proto

        return getattr(proto, name)

    # Each name is exported by importing it above. Of the submodules, which Python also binds here,
    # the public ones are those with an `__all__`.
    __all__ = sorted(
        name
        for name, value in {**globals(), **dict.fromkeys(_LAZY)}.items()
        if name[0] != "_" and (not isinstance(value, _ModuleType) or hasattr(value, "__all__"))
    )
