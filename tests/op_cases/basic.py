"""Cases for arithmetic, reductions, views, gathers, softmax and hashing."""

import numpy as np
from hypothesis import strategies as st

import numflow as nf
from numflow.graph.build import apply
from numflow.ops import sources
from numflow.ops.math import elementwise, scalars
from numflow.ops.nn import normalization, softmax
from numflow.ops.shape import indexing, slicing
from numflow.ops.stateful import hashing
from op_cases.drawing import ALL, BITS, FLOATS, NUMBERS, along_axis, binary, reduction, unary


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
