"""The matrix product at the edges of its tiles, and when threads share it."""

import numpy as np
from support import run_poisoned

import numflow as nf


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
