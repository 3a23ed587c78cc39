"""Hypothesis strategies for shapes, arrays and triggers."""

from __future__ import annotations

from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from numflow._memory import Array
from numflow.graph.dtypes import as_dtype
from numflow.hooks import HookTrigger, NoHookTrigger, StepHookTrigger, TimeHookTrigger

_LARGEST = 100


def shapes(
    *, min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 9
) -> st.SearchStrategy[tuple[int, ...]]:
    """Small shapes. The default sides straddle the length of a vector register."""
    return hnp.array_shapes(
        min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    )


def arrays(
    dtype: Any = "float32", shape: Any = None, *, finite: bool = True
) -> st.SearchStrategy[Array]:
    """Arrays of `shape`, which may be a strategy and is by default `shapes()`.

    If `finite`, the elements are at most 100 in magnitude, so that sums and products stay finite.
    Otherwise they are any values of the dtype. No element is subnormal, since kernels may flush
    subnormals to zero.
    """
    dtype = as_dtype(dtype)
    lowest = 0 if dtype == np.uint8 else -_LARGEST
    bounds: dict[str, Any] = {"min_value": lowest, "max_value": _LARGEST} if finite else {}
    elements = hnp.from_dtype(dtype, allow_subnormal=False, **bounds)
    return hnp.arrays(dtype, shapes() if shape is None else shape, elements=elements)


def triggers(*, max_steps: int = 10, timed: bool = True) -> st.SearchStrategy[HookTrigger]:
    """Built-in triggers. Timed ones fire on every step or only the first, so that tests repeat."""
    steps, starts = st.integers(1, max_steps), st.integers(0, 2 * max_steps)
    kinds: list[st.SearchStrategy[HookTrigger]] = [
        st.builds(StepHookTrigger, steps, starts),
        st.just(NoHookTrigger()),
    ]
    if timed:
        kinds.append(st.builds(TimeHookTrigger, st.sampled_from([0, 1e6])))
    return st.one_of(kinds)
