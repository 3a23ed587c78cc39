"""Cases for the array API's scalar functions, special functions and random integers."""

import numpy as np
from hypothesis import strategies as st

import numflow as nf
from numflow.graph.build import call
from numflow.ops.math import gamma, special
from numflow.ops.shape import sizes
from numflow.ops.stateful import hashing
from op_cases.basic import bits
from op_cases.drawing import FLOATS, binary, unary


def bounded_integer(c):
    counter = bits(c)
    shape = c.feeds[counter].shape
    most = c.random.integers(-(2**63), 2**63, shape) >> c.random.integers(0, 64, shape)
    return hashing.bounded_integer(bits(c, ()), counter, c.feed(most))


def within(function, low, high):
    """A function that has gradients only from `low` to `high`."""

    def build(c):
        return function(
            c.feed(c.random.uniform(low, high, c.shape())) if c.smooth else c.tensor(FLOATS)
        )

    return build


def shift(function):
    def build(c):
        x = c.tensor(["int32", "int64", "uint8"])
        amounts = c.random.integers(-2, 8 * x.dtype.itemsize + 2, c.feeds[x].shape)
        return function(x, c.feed(np.asarray(amounts).astype(x.dtype)))

    return build


def polygamma(c):
    """Between the negative poles the values are too ill-conditioned for a fixed tolerance."""
    x = c.tensor(FLOATS, positive=True)
    return call(gamma.POLYGAMMA, x, order=c.draw(st.integers(0, 1)))


def shorten(c):
    a, b = sorted(c.random.integers(0, 5, 2))
    return call(sizes.SHORTEN, c.feed(np.arange(b) * 3), c.feed(np.arange(a)))


CASES = {
    "shorten": shorten,
    **{name: unary(getattr(nf, name), FLOATS) for name in ["sinh", "cosh", "asinh", "signbit"]},
    **{name: unary(getattr(nf, name), FLOATS, True) for name in ["log2", "log10", "lgamma"]},
    **{name: binary(getattr(nf, name), FLOATS) for name in ["atan2", "hypot", "logaddexp"]},
    **{name: binary(getattr(nf, name), FLOATS) for name in ["copysign", "nextafter"]},
    "acosh": within(nf.acosh, 1.2, 3),
    "atanh": within(nf.atanh, -0.8, 0.8),
    "rint": unary(nf.round, FLOATS),
    "bitwise_left_shift": shift(nf.bitwise_left_shift),
    "bitwise_right_shift": shift(nf.bitwise_right_shift),
    "polygamma": polygamma,
    "log_ndtr": unary(lambda x: call(special.LOG_NDTR, x), ["float64"]),
    "ndtri_exp": lambda c: call(special.NDTRI_EXP, -c.tensor(["float64"], positive=True)),
    "bounded_integer": bounded_integer,
}
