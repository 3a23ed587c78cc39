"""The matrix product at the edges of its tiles, and when threads share it."""

import numpy as np
import pytest
from support import assert_identical, run_poisoned

import numflow as nf
from numflow import _system
from numflow.backends.cpu.kernels.matmul import settings
from numflow.backends.cpu.run import partition


def check_sizes(dtype, all_sizes):
    """Multiplies in each layout, with and without an epilogue. Small integers make it exact."""
    rng = np.random.default_rng(0)
    with nf.Graph() as graph:
        inputs = a, a_t, b, b_t = [nf.placeholder(dtype, (None, None)) for _ in range(4)]
        biases = [nf.placeholder(dtype, (None,)) for _ in range(2)]
        products = [a @ b, a_t.T @ b_t.T, a_t.T @ b + biases[0], a @ b_t.T + biases[1]]
    with nf.Session(graph, threads=1) as session:
        for m, k, n in all_sizes:
            x, y, z = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((m, k), (k, n), n))
            feeds = dict(zip(inputs + biases, (x, x.T, y, y.T, z, z), strict=True))
            results = run_poisoned(session, products, feeds)
            for result, added in zip(results, (0, 0, z, z), strict=True):
                np.testing.assert_array_equal(result, x @ y + added, f"{m, k, n}", strict=True)


def test_every_shape_of_tile_and_edge():
    rows, columns = [*range(1, 10), 13, 70], [1, 10, 16, 17, 40, 60, 64, 90, 125]
    check_sizes("float32", [(m, 1 + (m + n) % 11, n) for m in rows for n in columns])


@pytest.fixture
def split_kinds(monkeypatch):
    """The kinds of the calls whose sums have been divided among threads."""
    kinds, block_shares = [], partition._block_shares

    def noting(task, *others):
        kinds.append(task.call.kind.name)
        return block_shares(task, *others)

    monkeypatch.setattr(partition, "_block_shares", noting)
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 1000)
    monkeypatch.setattr(_system, "cores", lambda: 4)
    return kinds


def on_threads(graph, fetches, feeds):
    """Fetches with one thread, and checks that more threads give the same bits."""
    results = []
    for threads in 1, 2, 3:
        with nf.Session(graph, threads=threads) as session:
            results.append(run_poisoned(session, fetches, feeds))
        assert_identical(results[-1], results[0])
    return results[0]


@pytest.mark.parametrize(("rows", "columns"), [(256, 37), (131, 20), (6000, 10), (66_500, 3)])
def test_sums_over_rows_that_threads_share(rows, columns, split_kinds, rng):
    arrays = rng.standard_normal((rows, 12), "float32"), rng.random((rows, columns), "float32")
    with nf.Graph() as graph:
        inputs = [nf.placeholder("float32", (None, array.shape[1])) for array in arrays]

        def sums(x, y, lib):
            x, y = x + x, y + y
            first = x.T @ y
            # The last product needs the first, so it must wait for it.
            return [first, y.T @ x + 1, x.T @ y[:, :1], lib.sum(y, 0), x.T @ (y @ first.T)]

        fetches = sums(*inputs, nf)
    results = on_threads(graph, fetches, dict(zip(inputs, arrays, strict=True)))
    assert set(split_kinds) == {"MATMUL", "REDUCE"}
    for ours, exact in zip(results, sums(*(x.astype("float64") for x in arrays), np), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5 * abs(exact).max())


def test_a_shared_sum_whose_run_time_width_is_1_keeps_its_epilogue(split_kinds, rng):
    with nf.Graph() as graph:
        x, y = nf.placeholder("float32", (None, 12)), nf.placeholder("float32", (None, None))
        offsets = np.arange(12, dtype="float32")[:, None]
        result = (x + x).T @ y + offsets
    a, b = (rng.integers(-4, 5, (2048, columns)).astype("float32") for columns in (12, 1))
    assert_identical(on_threads(graph, result, {x: a, y: b}), (a + a).T @ b + offsets)
    assert "MATMUL" in split_kinds


def test_a_convolutions_gradient_that_threads_share(split_kinds, rng):
    images = rng.standard_normal((13, 20, 20, 2), "float32")
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", (None, 20, 20, 2))
        layer = nf.nn.Conv2D(5, 3)
        fetches = nf.gradients(nf.sum(nf.square(layer(x))), layer.variables)
    on_threads(graph, fetches, {x: images})
    assert "MATMUL" in split_kinds


def test_a_row_of_a_product_does_not_depend_on_the_other_rows(rng):
    a, b = rng.standard_normal((300, 200), "float32"), rng.standard_normal((200, 4), "float32")
    with nf.Graph() as graph:
        x = nf.placeholder("float32", (None, 200))
        y = x @ b
    with nf.Session(graph) as session:
        assert_identical(session.run(y, {x: a[:2]}), session.run(y, {x: a})[:2])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_few_rows_times_a_large_matrix_have_the_bits_that_many_rows_give(dtype, rng):
    shapes = (9, 1043), (1043, 1101), (1101,)
    a, b, bias = (rng.standard_normal(shape, dtype) for shape in shapes)
    with nf.Graph() as graph:
        x = nf.placeholder(dtype, (None, 1043))
        products = [x @ b + bias, x @ nf.constant(b.T).T + bias]
    many = on_threads(graph, products, {x: a})
    np.testing.assert_allclose(many[1], a @ b + bias, atol=1e-3)
    for rows in 1, 3, 8:
        assert_identical(on_threads(graph, products, {x: a[:rows]}), [y[:rows] for y in many])


def test_results_so_large_that_the_tiles_prefetch_for_the_epilogue():
    check_sizes("float32", [(301, 3, 270), (130, 77, 530), (1100, 530, 70)])


def test_leaving_out_rows_of_zeros_changes_no_bit_and_hides_no_nan(rng, monkeypatch):
    dy, x, w = (rng.standard_normal(s, "float32") for s in ((1100, 141), (1100, 100), (100, 141)))
    for start, stop in (0, 20), (50, 51), (300, 340), (367, 734), (1090, 1100):
        dy[start:stop] = 0
    dy[310, -1] = dy[320, 0] = 1
    cases = [(dy, x, w), (dy, x.copy(), w.copy())]
    cases[1][1][5, 99], cases[1][2][99, 140] = np.nan, np.inf
    found = []
    for least in 96, 10**6:
        monkeypatch.setattr(settings, "_LEAST_SEARCHED", least)
        with nf.Graph() as graph:
            # The last placeholder differs, so that the second graph shares no plan with the first.
            inputs = [nf.placeholder("float32", (None, y.shape[1])) for y in (dy, x)]
            inputs.append(nf.placeholder("float32", (100 if found else None, 141)))
            products = [inputs[0] @ inputs[2].T + 1, inputs[1].T @ inputs[0]]
        feeds = [dict(zip(inputs, case, strict=True)) for case in cases]
        found.append([y for feed in feeds for y in on_threads(graph, products, feed)])
    np.testing.assert_equal(*found)
    np.testing.assert_allclose(found[0][1], x.T @ dy, atol=1e-3)
    assert np.isnan(found[0][2][0, 99])
    assert np.isnan(found[0][3][99]).all()
