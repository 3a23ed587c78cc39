"""Kernels that the CPU offers in place of an op's expansion."""

import numba
import numpy as np
import pytest

import numflow as nf
from numflow.backends.cpu.kernels import offered, written
from numflow.backends.cpu.run import partition
from numflow.errors import InvalidArgumentError
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind, Op
from numflow.ops.linalg import matmul
from numflow.ops.shape import selection


def traced(graph, fetches, feeds, threads=None):
    """The results, and how many kernels made them."""
    options, metadata = nf.RunOptions(trace_level=nf.RunOptions.FULL_TRACE), nf.RunMetadata()
    with nf.Session(graph, threads=threads) as session:
        results = session.run(fetches, feeds)
        session.run(fetches, feeds, options=options, run_metadata=metadata)
    return results, len({x.node_name for d in metadata.step_stats.dev_stats for x in d.node_stats})


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8"])
def test_top_k_has_the_results_of_its_expansion(dtype, monkeypatch):
    rng, k = np.random.default_rng(0), 9
    monkeypatch.setattr(offered, "MIN_K", k)
    pool = [0, 1, 2, 100, 127]
    if dtype.startswith("float"):  # A subnormal number ties with zero on x86.
        pool += [np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        pool += [np.iinfo(dtype).min, np.iinfo(dtype).max]
    with nf.Graph() as graph:
        x = nf.placeholder(dtype, [None, 5, None])
        fetches = nf.top_k(x, k)
    shapes = (3, 5, k), (0, 5, 20), (7, 5, 12), (40, 5, 33)
    feeds = [{x: rng.choice(np.array(pool, dtype), shape)} for shape in shapes]
    feeds.append({x: np.arange(250).astype(dtype).reshape(1, 5, 50)})
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 100)
    with nf.Session(graph, threads=3) as session:
        own = [session.run(fetches, feed) for feed in feeds]
        with pytest.raises(InvalidArgumentError, match=f"size 4 has no {k} largest"):
            session.run(fetches, {x: np.zeros((1, 5, 4), dtype)})
    monkeypatch.setattr(offered, "MIN_K", k + 1)
    with nf.Session(graph) as session:
        for feed, results in zip(feeds, own, strict=True):
            assert [y.tobytes() for y in session.run(fetches, feed)] == [
                y.tobytes() for y in results
            ]


@pytest.mark.parametrize(("shape", "axis"), [((300,), 0), ((300, 4), 0), ((2, 300), 1)])
def test_top_k_takes_a_few_kernels_however_large_k_is(shape, axis):
    array = np.random.default_rng(0).standard_normal(shape)
    with nf.Graph() as graph:
        x = nf.placeholder("float64", shape)
        (_, indices), kernels = traced(graph, nf.top_k(x, 200, axis), {x: array})
    np.testing.assert_array_equal(indices, np.argsort(-array, axis).take(range(200), axis))
    assert kernels < 12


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
        offered.offer(matmul.MATMUL)
    with pytest.raises(ValueError, match="already offers"):
        offered.offer(selection.TOP_K)(lambda node: None)
