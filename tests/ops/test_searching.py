"""Searching, sets, segments and the sparse product, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_identical, compute, evaluate, examples, run_poisoned

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph.build import apply
from numflow.ops.linalg import sparse

NUMBERS = st.lists(st.sampled_from([0, 1, -2.5, 7, np.inf, -np.inf, np.nan]), max_size=12)


def padded(array, size, fill):
    return np.concatenate([array, np.full(size, fill, array.dtype)])[:size]


@examples(4)
@given(NUMBERS, st.sampled_from([1, 2]), st.integers(0, 26), st.booleans())
def test_nonzero_and_unique_are_numpys_in_a_fixed_size(numbers, rows, size, is_known):
    """The ops' references compute the results, so nothing is compiled."""
    array = np.tile(np.float64(numbers), (rows, 1))
    with nf.Graph():
        x = nf.placeholder("float64", array.shape if is_known else [None, None])
        options = {"size": size, "truncate": True}
        made = [*nf.nonzero(x, fill_value=-1, **options), *nf.unique_all(x, **options)]
        made += nf.unique_values(x, fill_value=99, **options), nf.count_nonzero(x, 1)
    values, first, inverse, counts = np.unique(array, True, True, True, equal_nan=False)
    expected = [padded(places, size, -1) for places in np.nonzero(array)]
    expected += padded(values, size, values[0] if numbers else 0), padded(first, size, 0), inverse
    expected += padded(counts, size, 0), padded(values, size, 99), np.count_nonzero(array, 1)
    for found, wanted in zip(evaluate(made, {x: array}), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@examples(2)
@given(NUMBERS.filter(len), NUMBERS, st.sampled_from(["left", "right"]), st.booleans())
def test_searchsorted_is_numpys(table, values, side, is_known):
    table, values, order = np.array(table), np.array(values), np.argsort(table)
    with nf.Graph():
        x = nf.placeholder("float64", table.shape if is_known else [None])
        [found] = evaluate([nf.searchsorted(x, values, side=side, sorter=order)], {x: table})
    np.testing.assert_array_equal(found, np.searchsorted(table, values, side, order), strict=True)


def test_a_size_that_is_too_small_fails_whichever_result_is_fetched(graph):
    x = nf.placeholder("int64", [4])
    message, counted = r"found 4 .* size is 3.*truncate", nf.unique_counts(x, size=3)
    for y in *nf.nonzero(x, size=3), *nf.unique_all(x, size=3):
        with pytest.raises(ValueError, match=message):
            evaluate([y], {x: np.array([4, 3, 2, 1])})
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match=message):
            session.run(counted, {x: [4, 3, 2, 1]})
        found = session.run(counted, {x: [5, 2, 5, 5]})
        assert (found.values.tolist(), found.counts.tolist()) == ([2, 5, 2], [1, 3, 0])
        assert session.run(nf.searchsorted(x[:0], x), {x: [4, 3, 2, 1]}).tolist() == [0] * 4


def test_segments(graph):
    x, ids = nf.placeholder("float32", [None, 2]), nf.placeholder("int32", [None])
    sums, maxima = nf.segment_sum(x, ids, 3), nf.segment_max(x, ids, nf.shape(x)[0])
    feeds = {x: [[1, 5], [2, np.nan], [3, 5]], ids: [2, 0, 2]}
    with nf.Session(graph) as session:
        found = session.run([sums, maxima, *nf.gradients(maxima[2], [x])], feeds)
        np.testing.assert_array_equal(found[0], [[2, np.nan], [0, 0], [4, 10]])
        np.testing.assert_array_equal(found[1], [[2, np.nan], [-np.inf] * 2, [3, 5]])
        np.testing.assert_array_equal(found[2], [[0, 0.5], [0, 0], [1, 0.5]])
        for bad in -1, 3:
            with pytest.raises(InvalidArgumentError, match=f"id {bad}, but the count is 3"):
                session.run(sums, feeds | {ids: [0, bad, 0]})
        many = {x: np.full((10**6, 2), 0.1), ids: np.zeros(10**6, int)}
        np.testing.assert_allclose(session.run(sums, many)[0], 1e5, rtol=1e-5)


@pytest.mark.parametrize("columns", [(), (3,), (150,)])
def test_a_sparse_product_and_its_gradient_on_any_threads(columns):
    rng = np.random.default_rng(0)
    rows, places = rng.integers(700, size=(2, 9000))  # With repeats, a long row and empty rows.
    rows[:3000] = 5
    matrix = scipy.sparse.coo_array((rng.standard_normal(9000) / 9, (rows, places)), (900, 700))
    array, dy = (rng.standard_normal((n, *columns), "float32") for n in (700, 900))

    def product(x, dy):
        return (y := nf.sparse_matmul(matrix, x)), *nf.gradients(y * dy, [x])

    found = compute(product, array, dy, threads=1)
    assert_close(found[0], (matrix @ array).astype("float32"), 256)
    assert_close(found[1], (matrix.T @ dy).astype("float32"), 256)
    assert_identical(found, compute(product, array, dy, threads=3))


@pytest.mark.parametrize("width", [1, 3])
def test_the_sparse_kernel_skips_entries_that_a_damaged_file_may_hold(graph, width):
    far = 2**31 - 1
    table = nf.constant([[0, 0, 0, 0, 0, far], [1, far, -far, 0, 0, 0], [0, 0, 0, far, -far, 0]])
    table, x = table.astype("int32"), nf.constant(np.float32([[1] * width, [2] * width]))
    starts = nf.constant([0, far, -far], "int32")
    inputs = [nf.ones(6), x, starts, table, starts, table]
    with nf.Session(graph) as session:
        found = run_poisoned(session, apply(sparse.SPARSE_MATMUL, inputs, x.dtype))
    assert found.tolist() == [[3] * width, [0] * width]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (nf.nonzero, "needs size="),
        (nf.unique_values, "needs size="),
        (lambda x: nf.nonzero(x, size=-1), "cannot be -1"),
        (lambda x: nf.nonzero(x[0, 0], size=1), "scalar"),
        (lambda x: nf.searchsorted(x, 1), "vector"),
        (lambda x: nf.searchsorted(x[0], 1, side="up"), "'left' or 'right'"),
        (lambda x: nf.segment_sum(x, [0, 1], 2), "3 != 2"),
        (lambda x: nf.segment_max(x, [0.0, 1, 1], 2), "integers"),
        (lambda x: nf.sparse_matmul(np.eye(3), x), "SciPy sparse matrix, not this ndarray"),
        (lambda x: nf.sparse_matmul(scipy.sparse.eye_array(4), x), "4 != 3"),
        (lambda x: nf.sparse_matmul(scipy.sparse.eye_array(3), x, values=x[0]), "3 entries"),
    ],
)
def test_bad_arguments_are_refused(graph, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build(nf.zeros((3, 4)))
