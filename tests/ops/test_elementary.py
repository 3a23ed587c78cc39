"""The accuracy of elementary and special functions over their whole range, and special values."""

import numpy as np
import pytest
from scipy import special
from support import compute, evaluate

import numflow as nf
from numflow.graph.build import call
from numflow.ops.math import gamma

UNARY = "tan asin acos atan sinh cosh asinh acosh atanh log2 log10 round trunc reciprocal signbit"
UNARY += " sin expm1 log1p"
BINARY = "atan2 hypot logaddexp copysign nextafter floor_divide remainder"
SPECIAL = [0, 0.5, 1, 2, 2.5, 3, np.inf]
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def spread(dtype, rng, count=4000):
    """Positive numbers of all sizes, and more of them where functions change their method."""
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.tiny) + 3, np.log(info.max) - 0.01, count))
    steps = 10 ** rng.uniform(np.log10(info.eps), 0, count // 4)
    near = [centre + sign * steps for centre in (1, 2, 1.4616321449683623) for sign in (1, -1)]
    edge = np.log(info.max) + rng.uniform(-1, 1, 50)
    return np.concatenate([sizes, rng.uniform(0, 12, count), *near, edge, [info.max]]).astype(dtype)


def assert_accurate(name, actual, expected, ulps=8, absolute=0):
    if actual.dtype == bool:
        np.testing.assert_array_equal(actual, expected, name)
        return
    info = np.finfo(actual.dtype)
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype)
    tolerance = 2 * info.tiny + absolute * info.eps
    np.testing.assert_allclose(actual, expected, ulps * info.eps, tolerance, err_msg=name)
    is_zero = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]), name)


@DTYPES
def test_functions_of_one_number(dtype, rng):
    x = np.concatenate([spread(dtype, rng), SPECIAL, [np.nan]], dtype=dtype)
    x = np.concatenate([x, -x])
    results = compute(lambda x: {name: getattr(nf, name)(x) for name in UNARY.split()}, x)
    for name, actual in results.items():
        with np.errstate(all="ignore"):
            assert_accurate(name, actual, getattr(np, name)(x.astype("float64")))


@DTYPES
def test_functions_of_two_numbers(dtype, rng):
    grid = [x.ravel() for x in np.meshgrid(*[[*SPECIAL, *-np.array(SPECIAL), np.nan]] * 2)]
    wide = spread(dtype, rng)
    others = np.where(rng.random(len(wide)) < 0.5, rng.permutation(wide), wide * 0.7)
    a, b = (
        np.concatenate([x, y * rng.choice([-1, 1], len(y))], dtype=dtype)
        for x, y in zip(grid, (wide, others), strict=True)
    )
    results = compute(lambda a, b: {name: getattr(nf, name)(a, b) for name in BINARY.split()}, a, b)
    for name, actual in results.items():
        part = slice(len(grid[0]) if name in ("floor_divide", "remainder") else None)
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(a, b)
        ulps = 0 if name in ("copysign", "nextafter") else 4
        assert_accurate(name, actual[part], expected[part], ulps, absolute=name == "logaddexp")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results["nextafter"], np.nextafter(a, b))  # Subnormals too.


@DTYPES
def test_exact_results_are_exact(dtype):
    def results(xp, twos, tens, legs):
        return xp.log2(twos), xp.log10(tens), xp.hypot(legs[0], legs[1]), xp.round(twos * 1.5)

    twos, tens = np.arange(-126, 127), np.arange(-30, 31)
    inputs = 2.0**twos, [float(f"1e{k}") for k in tens], [[3, 5, 20], [4, 12, 21]]
    found = compute(lambda *xs: results(nf, *xs), *(np.asarray(x, dtype) for x in inputs))
    np.testing.assert_equal(found, (twos, tens, [5, 13, 29], np.round(2.0**twos * 1.5)))


def test_rounding_to_decimals():
    floats, integers = (
        np.array([0.125, -2.675, 1250, 1e300, np.nan]),
        np.int32([15, 25, -15, -26, 4]),
    )
    found = compute(
        lambda x, n: (x.round(2), x.round(-2), n.round(-1), n.round(1)), floats, integers
    )
    expected = [0.12, -2.68, 1250, 1e300, np.nan], [0, -0.0, 1200, 1e300, np.nan]
    np.testing.assert_equal(found, (*map(np.array, expected), integers.round(-1), integers))


def test_the_power_of_a_half_at_special_values():
    found = compute(lambda x: x**0.5, [-np.inf, -0.0, 4.0, -1.0])
    assert_accurate("pow", found, np.array([np.inf, 0, 2, np.nan]))


@DTYPES
def test_gamma_functions(dtype, rng):
    def functions(x):
        return [nf.lgamma(x), *(call(gamma.POLYGAMMA, x, order=order) for order in (0, 1, 2))]

    positive = np.concatenate([spread(dtype, rng), SPECIAL, [np.nan]], dtype=dtype)
    negative = -(rng.integers(0, 40, 500) + rng.uniform(0.05, 0.95, 500)).astype(dtype)
    poles = np.array([-1, -2, -1e30], dtype)
    for x, ulps, absolute in (positive, 12, 0), (negative, 64, 512), (poles, 0, 0):
        wide, found = x.astype("float64"), compute(functions, x)
        # SciPy's own error near the zeros of lgamma is absolute, unless it is given the distance.
        expected = [special.gammaln(wide), *(special.polygamma(k, wide) for k in range(3))]
        for zero in 1, 2:
            t, k = np.clip(wide - zero, -0.4, 0.4)[:, None], np.arange(2, 60)
            series = (special.zeta(k, zero) * (-t) ** k / k).sum(1) + special.psi(zero) * t[:, 0]
            expected[0] = np.where((abs(wide - zero) < 0.4) & (wide != zero), series, expected[0])
        for order, (actual, wanted) in enumerate(zip(found, expected, strict=True), -1):
            with np.errstate(over="ignore"):
                wanted = wanted.astype(dtype) + 0  # The sign of a zero does not matter here.
            assert_accurate(f"order {order}", actual + 0, wanted, ulps, absolute)


def test_two_gradients_of_the_functions_that_are_not_ops():
    t = np.array([0.3, -0.8])
    cosine, secant = np.sqrt(1 - t * t), 1 / np.cos(t)
    derivatives = {
        nf.tan: [secant**2, 2 * np.tan(t) * secant**2],
        nf.asin: [1 / cosine, t / cosine**3],
        nf.acos: [-1 / cosine, -t / cosine**3],
        nf.atan: [1 / (1 + t * t), -2 * t / (1 + t * t) ** 2],
    }
    for function, expected in derivatives.items():
        with nf.Graph():
            [first] = nf.gradients(function(x := nf.constant(t)), [x])
        np.testing.assert_allclose(evaluate([first, *nf.gradients(first, [x])], {}), expected)


def test_gradients_at_the_edges():
    def slopes(x):
        edge, zero, huge, lowest = x
        ys = nf.asin(edge), nf.hypot(zero, zero), nf.atan2(zero, zero), nf.asinh(huge)
        ys += nf.hypot(huge, huge), nf.logaddexp(lowest, lowest), nf.logaddexp(huge, huge)
        return [nf.sum(nf.gradients(y, [x])[0]) for y in ys]

    with nf.Graph(dtype="float64"):
        found = evaluate(slopes(nf.constant([1, 0, 1e300, -np.inf])), {})
    np.testing.assert_allclose(found, [np.inf, 0, 0, 1e-300, 2**0.5, 0, 1])
