"""For each registered op, a way to draw an application of it."""

import numpy as np
from array_cases import ARRAY_CASES
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import numflow as nf
from numflow.graph.build import apply
from numflow.ops import sources
from numflow.ops.math import elementwise, scalars
from numflow.ops.nn import normalization, softmax
from numflow.ops.shape import indexing, slicing
from numflow.ops.stateful import hashing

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


def power(c):
    dtype = [c.dtype(NUMBERS)]
    base = c.tensor(dtype, positive=c.smooth)
    return nf.power(base, c.tensor(dtype, c.narrowed(c.feeds[base].shape), positive=True))


def cast(c):
    x = c.tensor(ALL, positive=True, special=False)
    if c.smooth:
        return nf.cast(nf.cast(x * 1e-3, "float32"), "float64")
    return nf.cast(x, c.dtype([dtype for dtype in ALL if dtype != x.dtype]))


def where(c):
    a, b = c.pair(ALL)
    return nf.where(c.feed(c.values("bool", c.narrowed(c.feeds[a].shape))), a, b)


def matmul(c):
    dtype, (m, k, n) = [c.dtype(NUMBERS)], (c.size() for _ in range(3))
    batch = c.draw(st.sampled_from([(), (2,), (3, 2)]))

    def factor(batch, rows, columns):
        if c.draw(st.booleans()):
            return nf.swapaxes(c.tensor(dtype, (*batch, columns, rows), special=False), -1, -2)
        return c.tensor(dtype, (*batch, rows, columns), special=False)

    first, second = c.draw(st.permutations([batch, c.narrowed(batch)]))
    return factor(first, m, k) @ factor(second, k, n)


def reshape(c):
    x = c.tensor(least=1)
    sizes = c.draw(st.permutations([*c.feeds[x].shape, 1]))
    return nf.reshape(x.T if c.draw(st.booleans()) else x, [-1, *sizes[1:]])


def transpose(c):
    x = c.tensor()
    return nf.transpose(x, c.draw(st.permutations(range(x.ndim))))


def broadcast_to(c):
    like = c.tensor(min_rank=1)
    return nf.broadcast_to(c.tensor(shape=c.narrowed(c.feeds[like].shape)), (2, *nf.shape(like)))


def index_of(c, x):
    index = [
        c.draw(st.slices(size) | st.integers(-size, size - 1) if size else st.just(slice(1, None)))
        for size in c.feeds[x].shape
    ]
    return tuple(i if isinstance(i, int) else (i.start, i.stop, i.step) for i in index)


def slice_(c):
    x = c.tensor(min_rank=1)
    return slicing.sliced(x, index_of(c, x))


def unslice(c):
    like = c.tensor(min_rank=1)
    index = index_of(c, like)
    part = c.tensor(shape=slicing.SLICE.reference(c.feeds[like], index).shape)
    return apply(slicing.UNSLICE, [part, like], part.dtype, index=index)


def pieces(c):
    dtype, shape = [c.dtype(ALL)], c.shape(1)
    axis = c.draw(st.integers(0, len(shape) - 1))
    count = c.draw(st.sampled_from([2, 3, 1]))
    shapes = [(*shape[:axis], c.size(), *shape[axis + 1 :]) for _ in range(count)]
    return [c.tensor(dtype, shape) for shape in shapes], axis


def part(c):
    xs, axis = pieces(c)
    whole = c.feed(np.concatenate([c.feeds[x] for x in xs], axis))
    return apply(slicing.PART, [whole, *xs[:2]], whole.dtype, axis=axis)


def taking(c, checked):
    x = c.tensor(ALL, min_rank=1, least=1)
    axis = c.axis(x) % x.ndim
    size = c.feeds[x].shape[axis]
    return x, c.positions(size, c.shape()[:2], -size if checked else 0), axis


def scatter(op):
    def build(c):
        like, indices, axis = taking(c, checked=op is indexing.SCATTER_ADD)
        shape = np.take(c.feeds[like], c.feeds[indices], axis).shape
        updates = c.tensor(FLOATS, shape)
        return apply(op, [updates, indices, like], updates.dtype, axis=axis)

    return build


def put(c):
    """Only the rows that were put are defined."""
    like = c.tensor(min_rank=1, least=1)
    rows, *row = c.feeds[like].shape
    indices = c.positions(rows, (c.size(),), -1)
    updates = c.tensor(NUMBERS, (len(c.feeds[indices]), *row))
    named = c.feeds[indices][c.feeds[indices] >= 0]
    return indexing.gather(indexing.put(updates, indices, like), c.feed(named))


def labelled(c):
    logits = c.tensor(FLOATS, min_rank=1, least=1, special=False)
    *shape, classes = c.feeds[logits].shape
    return logits, c.positions(classes, shape, 0)


def bits(c, shape=None):
    return c.feed(c.random.integers(-(2**63), 2**63, c.shape() if shape is None else shape))


def shuffle(c):
    count = c.draw(st.sampled_from([5, 1, 64, 1000, 2**20 + 1, 2**32 - 1]))
    return hashing.shuffle(c.positions(count, c.shape(), 0), bits(c, ()), count)


def size(c):
    x = nf.placeholder("float32", [2, None])
    c.feeds[x] = np.zeros((2, c.size()), "float32")
    return nf.shape(x)[1]


def extent(c):
    return apply(sources.BATCH_RANGE, [nf.constant(c.size(least=1))], np.dtype("int64"))


CASES = {
    "extent": extent,
    **ARRAY_CASES,
    **{name: unary(getattr(nf, name), NUMBERS) for name in ["negative", "abs", "sign", "square"]},
    **{name: unary(getattr(nf, name), NUMBERS) for name in ["floor", "ceil"]},
    **{
        name: unary(getattr(nf, name), FLOATS)
        for name in ["exp", "expm1", "sin", "cos", "tanh", "erf"]
    },
    **{name: unary(getattr(nf, name), FLOATS) for name in ["isnan", "isinf", "isfinite"]},
    **{name: unary(getattr(nf, name), FLOATS, positive=True) for name in ["sqrt", "log", "log1p"]},
    **{name: unary(getattr(nf, name), ALL) for name in ["identity", "stop_gradient"]},
    **{name: binary(getattr(nf, name), ALL) for name in ["add", "multiply", "maximum", "minimum"]},
    **{name: binary(getattr(nf, name), ALL) for name in ["equal", "not_equal", "less", "greater"]},
    **{name: binary(getattr(nf, name), ALL) for name in ["less_equal", "greater_equal"]},
    **{name: binary(getattr(nf, name), NUMBERS) for name in ["floor_divide", "remainder"]},
    **{f"bitwise_{name}": binary(getattr(nf, f"bitwise_{name}"), BITS) for name in ("and", "or")},
    "bitwise_xor": binary(nf.bitwise_xor, BITS),
    "subtract": binary(nf.subtract, NUMBERS),
    "divide": binary(nf.divide, FLOATS),
    "chain": binary(scalars.chain, FLOATS),
    "invert": unary(nf.invert, BITS),
    "relu": unary(nf.nn.relu, NUMBERS),
    "sigmoid": unary(nf.nn.sigmoid, FLOATS),
    "copy": unary(lambda x: scalars.call(scalars.COPY, x), ALL),
    "after": unary(lambda x: nf.after([], x), ALL),
    "require": lambda c: elementwise.require(c.tensor(["int32"]) < 10, "never"),
    "power": power,
    "cast": cast,
    "where": where,
    "sum": reduction(nf.sum, ALL),
    "prod": lambda c: nf.prod(c.tensor(NUMBERS, (c.size(), c.size())), c.draw(st.integers(0, 1))),
    "max": reduction(nf.max, ALL, least=1),
    "min": reduction(nf.min, ALL, least=1),
    "argmax": along_axis(nf.argmax, ALL, keepdims=True),
    "argmin": along_axis(nf.argmin, ALL, keepdims=True),
    "softmax": along_axis(nf.nn.softmax, FLOATS),
    "log_softmax": along_axis(nf.nn.log_softmax, FLOATS),
    "softmax_cross_entropy": lambda c: nf.nn.softmax_cross_entropy(*labelled(c)),
    "label_mask": lambda c: apply(softmax.LABEL_MASK, labelled(c)[::-1], np.dtype(bool)),
    "matmul": matmul,
    "reshape": reshape,
    "transpose": transpose,
    "broadcast_to": broadcast_to,
    "slice": slice_,
    "unslice": unslice,
    "concatenate": lambda c: nf.concatenate(*pieces(c)),
    "part": part,
    "take": lambda c: nf.take(*taking(c, checked=True)),
    "gather": lambda c: indexing.gather(*taking(c, checked=False)),
    "scatter_add": scatter(indexing.SCATTER_ADD),
    "scatter": scatter(indexing.SCATTER),
    "put": put,
    "gelu": lambda c: nf.nn.gelu(c.tensor(FLOATS), approximate=c.draw(st.booleans())),
    "normalize": lambda c: normalization.normalize(
        c.tensor(FLOATS, min_rank=1, special=False), 0.1, c.draw(st.booleans())
    ),
    "constant": lambda c: nf.constant(c.values(c.dtype(ALL), c.shape())),
    "iota": lambda c: sources.iota(nf.shape(c.tensor())),
    "size": size,
    "threefry": lambda c: hashing.mix(bits(c, ()), bits(c)),
    "unit_interval": lambda c: hashing.unit_interval(bits(c), np.dtype(c.dtype(FLOATS))),
    "shuffle": shuffle,
}


def allowed_ulps(name, expected):
    """The rounding error of a long sum follows the size of its terms, even where they cancel."""
    if name in ("tensordot", "matmul", "convolution") and expected.dtype.kind == "f":
        return 64 * max(1, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)) / 4)
    return 512 if name == "sum" else 64
