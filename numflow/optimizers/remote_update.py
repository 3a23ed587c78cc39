"""The tensors that report an update which was made outside the run, from workers' gradients.

They are host ops, so they cost nothing unless they are fetched. Each asks a resource for its
`last_update`, and before the first update gives zeros for a gradient and NaN for a number.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.declarations.training_ops import Update
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64, INT64, DType
from numflow.graph.shapes import Shape
from numflow.optimizers.contribution import Contribution, Pairs, StepSpec, tensors_of
from numflow.runtime.host import host_ops
from numflow.runtime.host.replicas import LastUpdate


def _read_number(run: host_ops.HostRun, node: Tensor) -> Any:
    last: LastUpdate | None = run.resource(node).last_update
    value = np.nan if last is None else getattr(last, node.attrs["field"])
    return np.full(node.attrs["shape"], value, node.dtype)[()]


def _read_mean(run: host_ops.HostRun, node: Tensor) -> Array:
    last: LastUpdate | None = run.resource(node).last_update
    if last is None:
        return np.zeros([size or 0 for size in node.shape], node.dtype)
    means, indices = last.means(), node.attrs["indices"]
    mean: Array = means[node.attrs["position"]]
    return mean.copy() if indices is None else mean[means[indices] >= 0]


# Host ops that wait are called in the order of their creation, so these follow the update's op.
_NUMBER = host_ops.define("update_number", _read_number, waits=True, acts=False)
_MEAN = host_ops.define("update_mean", _read_mean, waits=True, acts=False)


def remote_update(optimizer: Any, path: str, sent: Contribution, spec: StepSpec) -> Update:
    """Builds the update that the resource at `path` makes of contributions like `sent`."""
    graph, pairs, at = spec.rate.graph, Pairs(), 0

    def number(field: str, dtype: DType, shape: Shape) -> Tensor:
        return host_ops.build(_NUMBER, graph, path, (), (dtype, shape), field=field)

    def mean(dtype: DType, shape: Shape, position: int, indices: int | None = None) -> Tensor:
        result = dtype, shape
        return host_ops.build(_MEAN, graph, path, (), result, position=position, indices=indices)

    for like, w in sent.terms[0].pairs:
        if isinstance(like, Tensor):
            pairs.append((mean(w.dtype, w.shape, at), w))
        else:
            indices = mean(INT64, (None,), at, at)
            values = mean(w.dtype, (None, *w.shape[1:]), at + 1, at)
            pairs.append((like._replace(indices=indices, values=values), w))
        at += len(tensors_of(like))
    loss = spec.loss
    if loss is not None and sent.terms[0].loss is not None:
        loss = number("loss", loss.dtype, loss.shape)
    return Update(optimizer, pairs, number("rate", FLOAT64, ()), loss, sent.is_due)
