"""The ops that are made of others, against NumPy's functions and finite differences."""

import re

import numpy as np
import pytest
from support import assert_close, calls_of, compute, plan_for, run_poisoned

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph.shapes import product
from numflow.graph.walk import ancestors


def numbers(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def check(ours, theirs, *arrays):
    """The value, and each gradient along a direction; with sizes known and left to run time."""
    expected = theirs(*arrays)
    weights = numbers(*np.shape(expected))
    for is_known in True, False:
        with nf.Graph() as graph:
            shapes = [[n if is_known or n == 1 else None for n in a.shape] for a in arrays]
            xs = [nf.placeholder("float64", shape) for shape in shapes]
            y = ours(*xs)
            gradients = nf.gradients(y * weights, xs)
        with nf.Session(graph, threads=1) as session:
            feeds = dict(zip(xs, arrays, strict=True))
            value, gradients = run_poisoned(session, (y, gradients), feeds)
        assert_close(value, expected, ulps=512)
        for i, gradient in enumerate(gradients):
            step = 1e-6 * np.cos(np.arange(gradient.size)).reshape(gradient.shape)
            up, down = (theirs(*arrays[:i], arrays[i] + s, *arrays[i + 1 :]) for s in (step, -step))
            change = np.sum((up - down) * weights) / 2
            assert np.sum(gradient * step) == pytest.approx(change, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(3, 4), (4, 5)]),
        ("kj, ji", [(3, 4), (4, 5)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("abij,jicd->dacb", [(2, 3, 4, 5), (5, 4, 2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i->...", [(3, 2, 4), (3,)]),
        ("ij,ij->i", [(3, 4), (3, 1)]),
        ("i,i", [(4,), (4,)]),
        ("i,j->ji", [(3,), (4,)]),
        (",ij->j", [(), (3, 4)]),
        ("ij,kj->", [(3, 4), (2, 4)]),
        ("ii", [(4, 4)]),
        ("ijii->ji", [(3, 2, 3, 3)]),
        ("bA", [(3, 4)]),
        ("bi,ijk,bj->bk", [(5, 3), (3, 4, 2), (5, 4)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = [numbers(*shape) for shape in shapes]
    check(lambda *xs: nf.einsum(subscripts, *xs), lambda *xs: np.einsum(subscripts, *xs), *arrays)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_einsum_keeps_the_dtype(dtype):
    a = (numbers(3, 3, 4) * 2).astype(int).astype(dtype)
    assert_close(
        compute(lambda x: nf.einsum("iij,klj->il", x, x), a), np.einsum("iij,klj->il", a, a)
    )


def test_einsum_starts_with_the_cheapest_product():
    with nf.Graph():
        y = nf.einsum("ij,jk,k->i", nf.ones((500, 500)), nf.ones((500, 500)), nf.ones(500))
    assert {node.shape for node in ancestors([y]) if node.op.name == "matmul"} == {(500, 1)}


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        (2, {}),
        ((0, 1), {"constant_values": -2.5}),
        ([(1, 2), (3, 0), (1, 1)], {"constant_values": [(1, 2), (3, 4), (5, 6)]}),
        *(
            ([(7, 2), (1, 2), (0, 9)], {"mode": mode})
            for mode in ("edge", "reflect", "symmetric", "wrap")
        ),
    ],
)
def test_pad(widths, options):
    ours, theirs = (lambda x, f=f: f(x, widths, **options) for f in (nf.pad, np.pad))
    check(ours, theirs, numbers(3, 1, 4))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack(axis):
    ours, theirs = (lambda *xs, f=f: f(xs, axis) for f in (nf.stack, np.stack))
    check(ours, theirs, numbers(3, 4), numbers(3, 4) + 1)


@pytest.mark.parametrize(("cuts", "axis"), [(3, 0), (2, -1), (1, 0), ([1, 4], 0), ([3, -3, 9], 1)])
def test_split(cuts, axis):
    def shuffled(lib):
        def function(x):
            parts = lib.split(x, cuts, axis)
            return lib.concatenate([part * i for i, part in enumerate(parts, 1)][::-1], axis)

        return function

    check(shuffled(nf), shuffled(np), numbers(6, 4))


@pytest.mark.parametrize("cut", [lambda x: nf.split(x, 100), lambda x: [x[i] for i in range(100)]])
def test_the_gradient_of_many_slices_costs_a_few_passes(cut):
    with nf.Graph():
        x = nf.placeholder("float32", [100, 8])
        [gradient] = nf.gradients(nf.stack([nf.sin(part) for part in cut(x)]), x)
    calls = calls_of(plan_for(fetches=[gradient], feeds=[x]))
    assert sum(product(call.node.shape) for call in calls) <= 4 * 800


@pytest.mark.parametrize(("shape", "axis"), [((3, 5), None), ((37, 2), 0), ((2, 64), -1)])
def test_cumsum(shape, axis):
    check(lambda x: nf.cumsum(x, axis), lambda x: np.cumsum(x, axis), numbers(*shape))


def test_a_long_cumsum_is_accurate_and_the_same_on_any_threads():
    x = np.random.default_rng(0).random(1_000_003, np.float32)
    one, two = (compute(nf.cumsum, x, threads=threads) for threads in (1, 2))
    assert np.array_equal(one, two)
    np.testing.assert_allclose(one, np.cumsum(x, dtype="float64"), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, -1])
def test_top_k_values(axis):
    def largest(x):
        return np.take(-np.sort(-x, axis), range(3), axis)

    check(lambda x: nf.top_k(x, 3, axis)[0], largest, numbers(4, 2, 9))


def test_top_k_orders_ties_infinities_and_nan():
    x = np.array([-np.inf, 2, np.nan, 2, -np.inf, np.inf, np.nan])
    values, indices = compute(lambda x: nf.top_k(x, 7), x)
    assert indices.tolist() == [2, 6, 5, 1, 3, 0, 4]
    np.testing.assert_array_equal(values, x[indices])


def test_one_hot():
    indices = np.array([[0, 2], [-3, -1]], "int32")
    expected = np.array([[[1, 0, 0], [0, 0, 1]], [[0, 0, 0], [0, 0, 0]]], "float32")
    assert_close(compute(lambda i: nf.one_hot(i, 3), indices), expected)
    first = compute(lambda i: nf.one_hot(i, 3, axis=0, dtype="bool"), indices)
    assert_close(first, np.moveaxis(expected, -1, 0) > 0)


@pytest.mark.parametrize(
    ("indices", "axis", "shape"), [([2, 0, 2, -1], 0, (4, 4)), ([[1], [1]], 1, (2, 1)), (1, 0, ())]
)
def test_scatter_add(indices, axis, shape):
    def added(x, updates):
        x = x.copy()
        np.add.at(x, (*[slice(None)] * axis, indices), updates)
        return x

    check(lambda x, u: nf.scatter_add(x, indices, u, axis), added, numbers(3, 4), numbers(*shape))


def test_scatter_add_counts_and_checks_its_indices():
    def count(indices):
        return nf.scatter_add(nf.zeros(3, "int64"), indices, 1)

    assert_close(compute(count, [2, 0, 2]), np.array([1, 0, 2]))
    with pytest.raises(InvalidArgumentError, match="index 3, which is out of range"):
        compute(count, [0, 3])


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: nf.einsum("ij,jk", x, x), "4 != 3 for the label 'j'"),
        (lambda x: nf.einsum("ii", x), "3 != 4"),
        (lambda x: nf.einsum("ijk", x), "does not label 2 axes"),
        (lambda x: nf.einsum("ij,jk", x), "needs 2 operands"),
        (lambda x: nf.einsum("ij->k", x), "must be an operand's"),
        (lambda x: nf.einsum("...j->j", x), "needs a '...'"),
        (lambda x: nf.einsum("i.j", x), "is not like"),
        (lambda x: nf.pad(x, -1), "cannot be negative"),
        (lambda x: nf.pad(x, 1.5), "pad_width must be an integer"),
        (lambda x: nf.pad(x, [1, 2, 3]), "a pair for each axis"),
        (lambda x: nf.pad(x, 1, "mean"), "the mode must be"),
        (lambda x: nf.stack([x, x.T]), "3 != 4"),
        (lambda x: nf.stack([]), "at least one"),
        (lambda x: nf.split(x, 2), "does not divide into 2"),
        (lambda x: nf.split(x, 0), "does not divide into 0"),
        (lambda x: nf.cumsum(x, 2), "axis 2 is out of range"),
        (lambda x: nf.top_k(x, 5), "has no 5 largest"),
        (lambda x: nf.top_k(x, -1), "k must be from 0 to"),
        (lambda x: nf.one_hot(x, 3), "must be integers"),
        (lambda x: nf.one_hot([1], -1), "cannot be -1"),
        (lambda x: nf.scatter_add(x, [0.5], 1), "integer indices"),
    ],
)
def test_bad_arguments_are_refused(build, complaint):
    with nf.Graph(), pytest.raises(InvalidArgumentError, match=re.escape(complaint)):
        build(nf.ones((3, 4)))
