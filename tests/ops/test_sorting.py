"""`sort`, `argsort` and `top_k` against NumPy, on rows long enough to be partitioned."""

import gpus
import numpy as np
import pytest
from support import calls_of, evaluate, plan_for, run_poisoned, run_python

import numflow as nf
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run import partition
from numflow.errors import InvalidArgumentError
from numflow.ops.shape import sorting

DTYPES = ["float32", "float64", "int32", "int64"]
LENGTHS = [*range(9, 40), 63, 64, 65, 127, 128, 129, 255, 256, 257, 300, 511, 1153, 2049, 20_011]


def rows_of(dtype, length, rng):
    """Random bits, few values, extremes, near ties, one value, and rows that are in order."""
    bits = f"i{np.dtype(dtype).itemsize}"
    if dtype.startswith("float"):
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1]
    else:
        pool = [np.iinfo(dtype).min, np.iinfo(dtype).max, -1, 0]
    near = np.ones(length, dtype).view(bits) + rng.integers(0, 3 * length, length, bits)
    rows = [
        rng.integers(np.iinfo(bits).min, np.iinfo(bits).max, length, bits).view(dtype),
        rng.integers(-3, 3, length),
        rng.choice(np.array(pool, dtype), length),
        near.view(dtype),
        np.full(length, pool[1]),
        np.arange(length),
        -np.arange(length),
    ]
    return np.array([row.astype(dtype) for row in rows])


def check(dtype, lengths, ks=(1, 2, 9), run=run_poisoned, **options):
    rng = np.random.default_rng(0)
    with nf.Graph() as graph:
        x = nf.placeholder(dtype, [None, None])
        fetches = [f(x, descending=d) for f in (nf.sort, nf.argsort) for d in (False, True)]
        fetches += (y for k in ks for y in nf.top_k(x, k))
    with nf.Session(graph, **options) as session, np.errstate(invalid="ignore"):
        for length in lengths:
            feeds = {x: rows_of(dtype, length, rng)}
            found = run(session, fetches, feeds)
            for a, b in zip(found, evaluate(fetches, feeds), strict=True):
                np.testing.assert_array_equal(a, b, strict=True)
            np.testing.assert_array_equal(found[0], np.sort(feeds[x]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_length_and_kind_of_row(dtype, monkeypatch):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 1000)
    check(dtype, LENGTHS, threads=3)
    check(dtype, [2000, 300_000], ks=[2000])
    check(dtype, range(9), ks=[0])


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_other_vector_widths(vector_bytes):
    if vector_bytes == processor.vector_bytes():
        return  # The other tests have this width.
    run_python(f"""
        from ops import test_searching, test_sorting
        from numflow.backends.cpu.llvm import processor as host
        host.vector_bytes = lambda: {vector_bytes}
        test_sorting.check("float32", test_sorting.LENGTHS)
        test_searching.test_a_sparse_product_and_its_gradient_on_any_threads(())
    """)


def test_on_cuda():
    with gpus.using("gpu" if gpus.HAS_DRIVER else "host"):
        check("float64", [513, 700, 1024], ks=[300], run=gpus.run_poisoned, device="cuda")


def test_the_expansion_for_other_devices_is_the_reference(graph):
    x = nf.constant(rows_of("float32", 12, np.random.default_rng(0)))
    for descending in False, True:
        pair = sorting.ARGSORT.expand(x, descending), nf.argsort(x, descending=descending)
        np.testing.assert_array_equal(*evaluate(pair, {}))
    assert len(calls_of(plan_for(fetches=nf.top_k(nf.zeros(5000), 2000)))) < 20


def test_axes_bytes_and_a_row_that_is_too_short(graph):
    array = np.random.default_rng(0).integers(0, 256, (4, 3, 5)).astype("uint8")
    x = nf.placeholder("uint8", [4, 3, None])
    fetches = nf.sort(x, 0), nf.argsort(x, None), nf.sort(x > 99, 1)
    expected = np.sort(array, 0), np.argsort(array, None, kind="stable"), np.sort(array > 99, 1)
    with nf.Session(graph) as session:
        for a, b in zip(session.run(fetches, {x: array}), expected, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
        with pytest.raises(InvalidArgumentError, match="size 5 has no 6 largest"):
            session.run(nf.top_k(x, 6), {x: array})
