"""The distributions of random ops. Seeds are fixed, and a wrong distribution fails by far."""

import numpy as np
import pytest
from scipy import stats

import numflow as nf
from numflow.errors import InvalidArgumentError

N, UNLIKELY = 40_000, 1e-4


def draw(build, runs=None):
    with nf.Graph(seed=0) as graph:
        y = build()
    with nf.Session(graph) as session:
        return session.run(y) if runs is None else [session.run(y) for _ in range(runs)]


def assert_frequencies(values, probabilities):
    counts = np.bincount(values, minlength=len(probabilities))
    assert stats.chisquare(counts, np.multiply(probabilities, len(values))).pvalue > UNLIKELY


def test_integers_are_unbiased():
    # The remainder of 64 bits would make the first third of the wide range twice as likely.
    third = 2**62
    small, wide, rows, one = draw(
        lambda: [
            nf.random.integers(N, low=-2, high=3, dtype="int32"),
            nf.random.integers(N, low=-2 * third, high=third),
            nf.random.integers((N, 2), high=nf.constant([2, 256]), dtype="uint8"),
            nf.random.integers((), low=7, high=8),
        ]
    )
    assert (small.dtype, wide.dtype, rows.dtype, one) == ("int32", "int64", "uint8", 7)
    assert_frequencies(small + 2, [1 / 5] * 5)
    assert_frequencies(wide // third + 2, [1 / 3] * 3)
    assert_frequencies(rows[:, 0] * np.int64(256) + rows[:, 1], [1 / 512] * 512)


def test_categorical_follows_the_softmax():
    p = np.array([0.5, 0.3, 0.19, 0.01])
    logits = np.float32([*np.log(p), -np.inf])
    drawn, columns = draw(
        lambda: [
            nf.random.categorical(logits, shape=N),
            nf.random.categorical(nf.full((3, N), 1e30), axis=0),
        ]
    )
    assert drawn.max() == 3
    assert_frequencies(drawn, p)
    assert_frequencies(columns, [1 / 3] * 3)


def test_bernoulli_and_gumbel():
    coins, gumbel = draw(
        lambda: [nf.random.bernoulli((N, 3), p=[0, 0.2, 1]), nf.random.gumbel(N, loc=1, scale=2)]
    )
    assert not coins[:, 0].any()
    assert coins[:, 2].all()
    assert_frequencies(coins[:, 1], [0.8, 0.2])
    assert stats.kstest(gumbel, stats.gumbel_r(1, 2).cdf).pvalue > UNLIKELY


def test_every_permutation_is_equally_likely():
    orders, counts = np.unique(
        draw(lambda: nf.random.permutation(4), 2400), axis=0, return_counts=True
    )
    assert len(orders) == 24
    assert (np.sort(orders) == np.arange(4)).all()
    assert stats.chisquare(counts).pvalue > UNLIKELY
    table = np.arange(40).reshape(2, 20)
    mixed = draw(lambda: nf.random.permutation(table, axis=1))
    assert (mixed != table).any()
    assert (mixed[:, mixed[0].argsort()] == table).all()


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: nf.random.integers(2, high=0), "from 0 up to 0 is empty"),
        (lambda: nf.random.integers(2, high=nf.constant(-1)), "from 0 up to -1 is empty"),
        (lambda: nf.random.integers(2, high=257, dtype="uint8"), "does not fit uint8"),
        (lambda: nf.random.integers(2, high=2.5), "must be integers"),
        (lambda: nf.random.bernoulli(2, p=1.5), "not 1.5"),
        (lambda: nf.random.bernoulli(2, p=[0.5, np.nan]), "not from 0 to 1"),
        (lambda: nf.random.categorical([-np.inf, -np.inf]), "only -inf"),
        (lambda: nf.random.categorical([0, np.nan]), "NaN"),
        (lambda: nf.random.truncated_normal(2, low=3), "needs low < high"),
        (lambda: nf.random.permutation(-1), "cannot be -1"),
    ],
)
def test_bad_parameters_are_refused(build, text):
    with pytest.raises(InvalidArgumentError, match=text):
        draw(build)


def test_truncated_normal_is_right_in_far_tails():
    low = np.array([-2, -np.inf, 0, 8, -np.inf, 1000, -40.01, 3])
    high = np.array([2, np.inf, np.inf, 9, -30, np.inf, -40, 3.5])
    low, high = np.append(low, [-1e-20, 1e200]), np.append(high, [1e-20, np.inf])
    drawn = draw(
        lambda: nf.random.truncated_normal((N // 4, 10), low=low, high=high, dtype="float64")
    )
    assert ((low <= drawn) & (drawn <= high)).all()
    expected = [*map(stats.truncnorm, low[:8], high[:8]), stats.uniform(-1e-20, 2e-20)]
    for column, distribution in zip(drawn.T, expected, strict=False):
        assert stats.kstest(column, distribution.cdf).pvalue > UNLIKELY


def test_truncated_normal_has_gradients_for_its_bounds():
    def slopes():
        low, high = nf.constant([0.0, 1.0]), nf.constant([np.inf, 2.0])
        mean = nf.mean(nf.random.truncated_normal((N, 2), low=low, high=high), 0)
        return nf.gradients(mean, [low, high])

    slope = (stats.truncnorm.mean(1.001, 2) - stats.truncnorm.mean(0.999, 2)) / 0.002
    by_low, by_high = draw(slopes)
    assert [*by_low, by_high[0]] == pytest.approx([2 / np.pi, slope, 0], abs=0.01)


def test_run_time_sizes():
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", [None, 2])
    n = nf.shape(x)[0]
    drawn = nf.random.permutation(n), nf.random.categorical(x), nf.random.integers(n, high=n + 1)
    with nf.Session(graph) as session:
        for rows in 0, 5:
            order, classes, picks = session.run(drawn, {x: np.tile([-np.inf, 0], (rows, 1))})
            assert (sorted(order), classes.tolist()) == ([*range(rows)], [1] * rows)
            assert [0 <= pick <= rows for pick in picks] == [True] * rows
