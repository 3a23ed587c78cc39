"""Kernels that the CPU offers in place of an op's expansion."""

import numba
import numpy as np
import pytest

import numflow as nf
from numflow.backends.cpu.kernels import offered, written
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind, Op
from numflow.ops.math import scalars
from numflow.ops.shape import sorting


@numba.njit
def extremes(rows, least, most, ordered, last):
    """Sorts each row by insertion."""
    for i, row in enumerate(rows):
        for j, value in enumerate(row):
            while j and ordered[j - 1] > value:
                ordered[j], j = ordered[j - 1], j - 1
            ordered[j] = value
        least[i], most[i] = ordered[0], ordered[last]


@pytest.fixture
def min_max():
    """An op with two results, and the dtypes for which its expansion has been used."""
    expanded = []

    def expand(x):
        expanded.append(x.dtype.name)
        return nf.min(x, -1), nf.max(x, -1)

    op = Op("min_max", Kind.COMPOSITE, lambda x: (x[:-1],) * 2, dtypes="T -> T T", expand=expand)

    def extras(rows, least, most):
        return written.Scratch(rows.shape[1:], rows.dtype), -1

    @offered.offer(op)
    def choose(node):
        [x] = node.inputs
        offer = offered.Offer(extremes, x.ndim - 1, cycles=10**5, extras=extras)
        return offer if x.dtype == "int64" else None

    yield op, expanded
    del REGISTRY[op.name]


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_one_kernel_makes_several_results_unless_it_declines(min_max, dtype):
    (op, expanded), array = min_max, np.random.default_rng(0).integers(-99, 99, (6, 4, 3), dtype)
    with nf.Graph() as graph:
        x = nf.placeholder(dtype, [None, 4, None])
        low, high = build.call_all(op, x.T)
        spread = high - low
    with nf.Session(graph, threads=3) as session:
        np.testing.assert_array_equal(session.run(spread, {x: array}), np.ptp(array.T, -1))
        np.testing.assert_array_equal(session.run(high, {x: array}), array.T.max(-1))
    assert set(expanded) == {dtype} - {"int64"}


def test_only_a_composite_op_takes_an_offer_and_only_one():
    with pytest.raises(ValueError, match="composite"):
        offered.offer(scalars.ADD)
    with pytest.raises(ValueError, match="already offers"):
        offered.offer(sorting.TOP_K)(lambda node: None)
