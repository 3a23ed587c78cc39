"""Sums of very many float32 terms, in every op that adds."""

import numpy as np
import pytest
from support import assert_identical, compute

import numflow as nf

MILLION = 1_000_000


@pytest.mark.parametrize(("count", "tolerance"), [(16_383, 5e-4), (16_385, 1e-5), (MILLION, 1e-5)])
def test_the_gradient_of_many_takes_of_one_row(count, tolerance):
    def gradient(table, ids):
        return nf.gradients(nf.mean(nf.take(table, ids, 0)), [table])[0]

    found = compute(gradient, np.ones((3, 1), "float32"), np.ones(count, "int64"))
    np.testing.assert_allclose(found, [[0], [1], [0]], rtol=tolerance)


def test_a_scatter_of_an_ordinary_batch_adds_in_float32_in_order(rng):
    ids, updates = rng.integers(0, 3, 16_384), rng.random((16_384, 1), "float32")
    expected = np.zeros((3, 1), "float32")
    found = compute(lambda *xs: nf.scatter_add(*xs, 0), expected, ids, updates)
    np.add.at(expected, ids, updates)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_scatter_is_accurate_and_the_same_on_any_number_of_threads(axis, rng):
    ids = np.minimum(rng.geometric(0.4, 30_000), 39)  # Some rows get thousands, and some get one.
    shape = (2,) * axis + (40, 37)
    updates = np.broadcast_to(rng.random(37, "float32"), (*shape[:axis], len(ids), 37))
    arrays = np.zeros(shape, "float32"), ids, updates
    alone, shared = (
        compute(lambda *xs: nf.scatter_add(*xs, axis), *arrays, threads=n) for n in (1, 3)
    )
    exact = np.bincount(ids, minlength=40)[:, None] * updates[..., :1, :].astype("float64")
    np.testing.assert_allclose(alone, exact, rtol=1e-5)
    assert_identical([alone], [shared])


def test_a_product_with_a_very_long_inner_axis():
    def product(a, b):
        return nf.broadcast_to(a, (2, 20 * MILLION)) @ nf.broadcast_to(b, (20 * MILLION, 3))

    found = compute(product, np.float32([[0.1], [0.7]]), np.float32([1, 2, 3]))
    np.testing.assert_allclose(found, np.outer([0.1, 0.7], [2e7, 4e7, 6e7]), rtol=1e-5)


@pytest.mark.parametrize("depth", [65_536, 65_537, 66_100, 131_073])
def test_products_are_exact_where_a_group_of_blocks_ends(depth, rng):
    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in ((13, depth), (depth, 19)))
    for threads in 1, 3:
        np.testing.assert_array_equal(compute(nf.matmul, a, b, threads=threads), a @ b)


@pytest.mark.parametrize("length", [MILLION, None])
def test_the_gradient_of_a_long_scan_for_a_tensor_that_each_step_uses(graph, length):
    w, xs = nf.constant(1.0), nf.placeholder("float32", [length])
    _, ys = nf.scan(lambda carry, x: (carry, w * x), None, xs)
    with nf.Session(graph) as session:
        [found] = session.run(nf.gradients(nf.mean(ys), [w]), {xs: np.ones(MILLION)})
    assert (found.dtype, found) == ("float32", pytest.approx(1, rel=1e-6))


def test_many_repeats_of_a_row_in_one_sparse_gradient():
    accumulator, ids = nf.SparseAccumulator("float32", [5, 1]), np.full(MILLION, 3)
    ids[7] = 1
    accumulator.apply_grad(ids, np.full((MILLION, 1), 1e-6, "float32"))
    np.testing.assert_allclose(accumulator.take_grad(1).values, [[1e-6], [1]], rtol=1e-5)
