"""Cases for padding, windows, running sums and selection."""

import numpy as np
from hypothesis import strategies as st

import numflow as nf
from numflow.graph.build import apply
from numflow.ops.linalg import tensordot
from numflow.ops.nn import convolution
from numflow.ops.nn.channel_statistics import channel_statistics
from numflow.ops.nn.pooling import WINDOW_MAX, WINDOW_SUM
from numflow.ops.shape import slicing, windows
from numflow.ops.shape.windows import Window
from op_cases.drawing import FLOATS

SOME = [*FLOATS, "int32", "bool"]


def pad(c):
    x = c.tensor(SOME, min_rank=1)
    widths = [(c.draw(st.integers(0, 3)), c.draw(st.integers(1, 2))) for _ in x.shape]
    return nf.pad(x, widths, constant_values=c.draw(st.integers(0, 1)))


def sliding(c, dtypes=FLOATS):
    window = Window(*(c.draw(st.integers(1, most)) for most in (4, 3, 2)))
    shape = list(c.shape(1))
    axis = c.draw(st.integers(0, len(shape) - 1))
    shape[axis] += window.span - c.draw(st.integers(0, min(shape[axis], 1)))
    return c.tensor(dtypes, shape), axis, window


def fold(c):
    like, axis, window = sliding(c)
    x = c.tensor(FLOATS, windows.WINDOWS.reference(c.feeds[like], axis, window).shape)
    return apply(windows.FOLD, [x, like], x.dtype, axis=axis, window=window)


def pooling(op):
    def build(c):
        sizes = c.draw(st.sampled_from([(2, 2), (3,), (1,), (5, 4), (17,)]))
        shape = c.size(), *(n for size in sizes for n in (2, size)), c.size()
        values = c.values(c.dtype(FLOATS), shape)
        x = nf.placeholder(values.dtype, (None, *shape[1:]))
        c.feeds[x] = values
        return apply(op, [x], x.dtype)

    return build


def max_gradient(c):
    y = pooling(WINDOW_MAX)(c)
    shape = y.op.shape(c.feeds[y.inputs[0]].shape)
    dy = nf.placeholder(y.dtype, y.shape)
    c.feeds[dy] = c.values(y.dtype.name, shape)
    return y.op.grad(dy, y, 0)


def product(c):
    rows, summed = (tuple(c.size() for _ in range(c.draw(st.integers(1, 2)))) for _ in range(2))
    order = c.draw(st.permutations(range(len(rows + summed))))
    stored = c.tensor(FLOATS, [(rows + summed)[axis] for axis in order], special=False)
    b = c.values(stored.dtype.name, (np.prod(summed), c.size(1)), special=False) / 4
    matrix = nf.placeholder(b.dtype, (None, b.shape[1]))
    c.feeds[matrix] = b
    return tensordot.tensordot(nf.transpose(stored, np.argsort(order)), matrix, len(summed))


def convolve(c):
    rank, channels = c.draw(st.integers(1, 2)), c.draw(st.sampled_from([2, 16, 1]))
    spans = tuple(Window(*(c.draw(st.integers(1, n)) for n in (3, 2, 2))) for _ in range(rank))
    widths = tuple((c.draw(st.integers(0, 2)), c.draw(st.integers(0, 1))) for _ in spans)
    lengths = [window.span + c.draw(st.integers(0, 4)) for window in spans]
    x = c.tensor(FLOATS, (c.size(), *lengths, channels), special=False)
    filters = [c.size(1)] * c.draw(st.integers(0, 1))  # With none, it is depthwise.
    shape = *(window.size for window in spans), channels, *filters
    weights = nf.placeholder(x.dtype, shape)
    c.feeds[weights] = c.values(x.dtype.name, shape, special=False) / 16
    return convolution.convolve(x, weights, spans, widths, groups=1)


def convolution_gradient(i):
    def build(c):
        y = convolve(c)
        x, weights = y.inputs
        shape = y.op.shape(c.feeds[x].shape, weights.shape, **y.attrs)
        dy = nf.placeholder(y.dtype, y.shape)
        c.feeds[dy] = c.values(y.dtype.name, shape, special=False) / 16
        return y.op.grad(dy, y, i)

    return build


def statistics(c):
    """The mean plus the variance."""
    groups, places = c.draw(st.sampled_from([0, 2, 4])), c.shape(0)[:2]
    values = c.values(c.dtype(FLOATS), (c.size(1), *(n + 1 for n in places), 4), special=False)
    x = nf.placeholder(values.dtype, (None, *values.shape[1:]))
    c.feeds[x] = values
    center, offset, variance = channel_statistics(x, groups)
    return center + offset + variance


def unslices(c):
    like = c.tensor(FLOATS, min_rank=1)
    cuts = [[c.draw(st.slices(size)) for size in c.feeds[like].shape] for _ in range(3)]
    parts = [c.tensor([like.dtype.name], c.feeds[like][tuple(cut)].shape) for cut in cuts]
    indices = tuple(tuple((s.start, s.stop, s.step) for s in cut) for cut in cuts)
    return apply(slicing.UNSLICES, [*parts, like], like.dtype, indices=indices)


def cumsum(c):
    x = c.tensor(SOME, min_rank=1)
    return nf.cumsum(x, c.axis(x))


def top_k(c):
    x = c.tensor(SOME, min_rank=1)
    axis = c.axis(x)
    k = c.draw(st.integers(0, min(np.shape(c.feeds[x])[axis], 5)))
    return nf.top_k(x, k, axis)[1]


CASES = {
    "pad": pad,
    "windows": lambda c: windows.slide(*sliding(c, SOME)),
    "fold": fold,
    "tensordot": product,
    "convolution": convolve,
    "convolution_input_gradient": convolution_gradient(0),
    "convolution_weight_gradient": convolution_gradient(1),
    "channel_statistics": statistics,
    "window_max": pooling(WINDOW_MAX),
    "window_max_gradient": max_gradient,
    "window_sum": pooling(WINDOW_SUM),
    "unslices": unslices,
    "cumsum": cumsum,
    "top_k": top_k,
}
