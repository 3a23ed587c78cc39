"""Checks gradients against finite differences."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Tensor
from numflow.ops import api as ops
from numflow.runtime.session import Session
from numflow.transforms.reverse import gradients

_MAX_PROBES = 200  # The most elements of one input that are checked; they are a random sample.


def check_gradients(
    function: Callable[..., Tensor],
    *inputs: Any,
    order: int = 1,
    step: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Raises `AssertionError` unless the gradients of `function` match central differences.

    `function` gets a tensor for each of `inputs`, in a graph of its own. Float inputs are made
    float64 and differentiated, up to `order` times. Keep them away from kinks, such as relu's at 0.
    """
    order, step = integer("order", order, 1), real("step", step)
    arrays = [np.array(x) for x in inputs]
    arrays = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    floats = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    if not floats:
        raise InvalidArgumentError("check_gradients needs an input of floats, such as 1.0.")
    rng = np.random.default_rng(0)
    with Graph(seed=0) as graph, Session(graph) as session:
        xs = [ops.placeholder(x.dtype, x.shape) for x in arrays]
        feeds, ys = dict(zip(xs, arrays, strict=True)), [function(*xs)]
        if not isinstance(ys[0], Tensor) or ys[0].dtype != np.float64:
            raise InvalidArgumentError(
                f"check_gradients needs a float64 result, not {ys[0]!r}; give layers that dtype."
            )
        # Every run has to draw the same random numbers. A random op that some write depends on
        # repeats its draw in a run that makes only other writes, so one write is built and another
        # is run.
        scratch = ops.Variable(np.float64(0), trainable=False)
        scratch.assign(ops.sum(ys[0]))
        run = functools.partial(session.run, feeds=feeds, targets=scratch.assign(0))
        for nth in range(1, order + 1):
            # Random weights, because errors can cancel in a plain sum, as they do for a softmax.
            weights = [rng.standard_normal(np.shape(y)) for y in run(ys)]
            total: Any = sum(ops.sum(y * w) for y, w in zip(ys, weights, strict=True))
            found = zip(floats, gradients(total, [xs[i] for i in floats]), strict=True)
            ys = [ops.zeros_like(xs[i]) if y is None else y for i, y in found]
            for i, claimed in zip(floats, run(ys), strict=True):
                for flat in rng.permutation(claimed.size)[:_MAX_PROBES]:
                    at = tuple(map(int, np.unravel_index(flat, claimed.shape)))
                    slope = _central_difference(run, total, arrays[i], at, step)
                    if not abs(claimed[at] - slope) <= atol + rtol * abs(slope):
                        raise AssertionError(
                            f"The gradient of order {nth} for input {i} at {list(at)} is "
                            f"{claimed[at]:.8g}, but differences give {slope:.8g}."
                        )


def _central_difference(
    run: Callable[..., Any], y: Tensor, x: Array, at: tuple[int, ...], step: float
) -> float:
    """Estimates the derivative of `y` by `x[at]`. `x` is an array that `run` feeds."""
    middle, ends = x[at], []
    step *= max(abs(middle), 1)
    for x[at] in middle + step, middle - step:
        ends.append(float(run(y)))
    x[at] = middle
    return (ends[0] - ends[1]) / (2 * step)
