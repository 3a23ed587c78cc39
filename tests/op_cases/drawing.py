"""`Case`, which draws an op's inputs, and the commonest forms of a case."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import numflow as nf

FLOATS = ["float32", "float64"]
NUMBERS = [*FLOATS, "int32", "int64", "uint8"]
BITS = ["int32", "int64", "uint8", "bool"]
ALL = [*NUMBERS, "bool"]
SIZES = st.sampled_from([3, 1, 2, 0, 9, 17, 35])
SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -1]


class Case:
    """Draws inputs as placeholders, and remembers their values.

    With `smooth`, floats are small float64 arrays with no ties or special values, to differentiate.
    """

    def __init__(self, draw, smooth=False):
        self.draw, self.smooth, self.feeds = draw, smooth, {}
        self.random = np.random.default_rng(draw(st.integers(0, 2**16)))

    def dtype(self, choices):
        return "float64" if self.smooth else self.draw(st.sampled_from(choices))

    def size(self, least=0):
        return max(self.draw(st.sampled_from([3, 2, 1]) if self.smooth else SIZES), least)

    def shape(self, min_rank=0, least=0):
        ranks = [rank for rank in (2, 1, 3, 0) if rank >= min_rank]
        return tuple(self.size(least) for _ in range(self.draw(st.sampled_from(ranks))))

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = shape[self.draw(st.integers(0, len(shape))) :]
        return tuple(1 if self.draw(st.booleans()) else size for size in kept)

    def axis(self, x):
        return self.draw(st.integers(-x.ndim, x.ndim - 1))

    def axes(self, x):
        return self.draw(st.none() | hnp.valid_tuple_axes(x.ndim))

    def values(self, dtype, shape, positive=False, special=True):
        if dtype == "bool":
            return self.random.random(shape) < 0.5
        if dtype not in FLOATS:
            return self.random.integers(0 if positive or dtype == "uint8" else -9, 10, shape, dtype)
        array = np.array(self.random.uniform(0.2 if positive else -3, 3, shape), dtype)
        if self.smooth:  # Finite differences fail near a pole.
            return np.array(np.copysign(np.maximum(np.abs(array), 0.2 + np.abs(array) / 9), array))
        if special and self.draw(st.booleans()):
            chosen = self.random.random(shape) < 0.2
            array[chosen] = self.random.choice(SPECIAL, chosen.sum())
        return array

    def feed(self, array):
        """A placeholder for `array`; some of its sizes are left to run time."""
        array = np.asarray(array)
        shape = [None if size != 1 and self.draw(st.booleans()) else size for size in array.shape]
        x = nf.placeholder(array.dtype, shape)
        self.feeds[x] = array
        return x

    def tensor(self, dtypes=ALL, shape=None, min_rank=0, least=0, **options):
        shape = self.shape(min_rank, least) if shape is None else shape
        return self.feed(self.values(self.dtype(dtypes), shape, **options))

    def pair(self, dtypes, positive=False):
        dtype, shape = [self.dtype(dtypes)], self.shape()
        shapes = self.draw(st.permutations([shape, self.narrowed(shape)]))
        return [self.tensor(dtype, shape, positive=positive) for shape in shapes]

    def positions(self, size, shape, least):
        return self.feed(self.random.integers(least, size, shape))


def unary(function, dtypes, positive=False):
    return lambda c: function(c.tensor(dtypes, positive=positive and c.smooth))


def binary(function, dtypes):
    return lambda c: function(*c.pair(dtypes))


def reduction(function, dtypes, least=0):
    def build(c):
        x = c.tensor(dtypes, least=least)
        return function(x, c.axes(x), keepdims=True)

    return build


def along_axis(function, dtypes, **options):
    def build(c):
        x = c.tensor(dtypes, min_rank=1, least=1)
        return function(x, c.axis(x), **options)

    return build
