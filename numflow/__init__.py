"""numflow: a training engine that compiles the whole step with Numba and runs it natively."""

import typing as _typing

from numflow import data, distributed, errors, files, hooks, nn, optimizers, random, timeline
from numflow.graph.graph import Graph
from numflow.graph.node import Operation
from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.hooks.spec import hookimpl
from numflow.ops.control.custom import custom_op
from numflow.ops.control.custom_gradient import custom_gradient
from numflow.ops.control.scan import scan
from numflow.ops.linalg.einsum import einsum
from numflow.ops.linalg.matmul import matmul
from numflow.ops.math.cumsum import cumsum
from numflow.ops.math.elementwise import (
    abs,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    identity,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    remainder,
    sign,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from numflow.ops.math.reductions import (
    all,
    any,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from numflow.ops.shape.indexing import take
from numflow.ops.shape.padding import pad
from numflow.ops.shape.selection import one_hot, scatter_add, top_k
from numflow.ops.shape.slicing import concatenate, split, stack
from numflow.ops.shape.views import broadcast_to, expand_dims, reshape, squeeze, swapaxes, transpose
from numflow.ops.sources import constant, ones, ones_like, placeholder, shape, zeros, zeros_like
from numflow.ops.stateful.state import Variable, after, check, group
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.graph_ops import (
    ConditionalAccumulator,
    SparseConditionalAccumulator,
)
from numflow.runtime.accumulators.sparse import IndexedSlices, SparseAccumulator
from numflow.runtime.checkpoints.job import Job
from numflow.runtime.containers import reset_containers
from numflow.runtime.requests import cycle
from numflow.runtime.session import Session
from numflow.saved.export import export_onnx
from numflow.saved.model import SavedModel, load, save
from numflow.transforms.function import function, grad, value_and_grad
from numflow.transforms.reverse import gradients

if _typing.TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions
else:

    def __getattr__(name):
        """Protobuf is slow to import, and most jobs never need it."""
        if name not in ("RunMetadata", "RunOptions"):
            raise AttributeError(f"module 'numflow' has no attribute {name!r}")
        from numflow import proto

        return getattr(proto, name)


__all__ = [
    "Accumulator",
    "ConditionalAccumulator",
    "Graph",
    "IndexedSlices",
    "Job",
    "MonitoredSession",
    "Operation",
    "RunMetadata",
    "RunOptions",
    "SavedModel",
    "Session",
    "SparseAccumulator",
    "SparseConditionalAccumulator",
    "Tensor",
    "Variable",
    "abs",
    "add",
    "after",
    "all",
    "any",
    "argmax",
    "argmin",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "cast",
    "ceil",
    "check",
    "clip",
    "concatenate",
    "constant",
    "cos",
    "cumsum",
    "custom_gradient",
    "custom_op",
    "cycle",
    "data",
    "distributed",
    "divide",
    "einsum",
    "equal",
    "erf",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "export_onnx",
    "files",
    "floor",
    "floor_divide",
    "function",
    "grad",
    "gradients",
    "greater",
    "greater_equal",
    "group",
    "hookimpl",
    "hooks",
    "identity",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "load",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "nn",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "optimizers",
    "pad",
    "placeholder",
    "power",
    "prod",
    "random",
    "remainder",
    "reset_containers",
    "reshape",
    "save",
    "scan",
    "scatter_add",
    "shape",
    "sign",
    "sin",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "tanh",
    "timeline",
    "top_k",
    "transpose",
    "value_and_grad",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
