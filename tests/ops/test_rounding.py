"""Statistics and draws where float32's rounding could decide the result."""

import numpy as np
import pytest
from support import compute

import numflow as nf


def standardized(x, axis):
    x = x.astype("float64")
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


@pytest.fixture
def rows(rng):
    """Three constant rows, and two whose spread is a few units in the last place of their mean."""
    centers = np.float32([[1234.56], [1.7e9], [-3.3e30], [1234.56], [1.7e9]])
    steps = rng.integers(-2, 3, (5, 300)) * [[0], [0], [0], [1], [1]]
    return (centers + steps * np.spacing(centers)).astype("float32")


def test_layer_norm_of_rows_that_are_constant_or_nearly_so(rows):
    found = compute(nf.nn.LayerNorm(), rows)
    assert not found[:3].any()
    np.testing.assert_allclose(found, standardized(rows, 1), atol=1e-5)


def test_var_and_std_of_rows_that_are_constant_or_nearly_so(rows):
    var, std = compute(lambda x: (nf.var(x, 1), nf.std(x, 1, ddof=1)), rows)
    np.testing.assert_allclose(var, rows.astype("float64").var(1), rtol=1e-5)
    np.testing.assert_allclose(std, rows.astype("float64").std(1, ddof=1), rtol=1e-5)


def test_batch_norm_of_constant_channels_in_training_and_afterwards(graph, rows):
    layer, x = nf.nn.BatchNorm(), nf.constant(rows.T)
    y = layer(x, training=True)
    train = nf.optimizers.SGD(0.0).minimize(nf.sum(y))
    with nf.Session(graph) as session:
        np.testing.assert_allclose(session.run(y), standardized(rows.T, 0), atol=1e-5)
        session.loop(train, 300)
        assert not session.run(layer(x, training=False))[:, :3].any()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(100, 101, "float32"), (-9001, -9000, "float32"), (2e14, 2e14 + 1, "float64")],
)
def test_a_uniform_draw_stays_below_its_upper_bound(low, high, dtype):
    def draws():
        return nf.random.uniform([500_000], low=low, high=high, dtype=dtype, name="u")

    found = compute(draws)
    fraction = compute(lambda: nf.random.uniform([500_000], dtype=dtype, name="u"))
    plain = low + fraction * (high - low)
    assert (plain == high).any()
    np.testing.assert_array_equal(found, np.where(plain == high, low, plain))


def test_a_uniform_draw_over_a_range_wider_than_the_largest_float():
    found = compute(lambda: nf.random.uniform([1000], low=-3e38, high=3e38)) / 3e38
    assert -1 <= found.min() < -0.9
    assert 0.9 < found.max() < 1
