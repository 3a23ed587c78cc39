"""The registry test's cases for padding, windows, running sums and selection."""

import numpy as np
from hypothesis import strategies as st

import numflow as nf
from numflow.graph.build import apply
from numflow.ops import convolution, slicing, windows
from numflow.ops.windows import Window

FLOATS = ["float32", "float64"]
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


ARRAY_CASES = {
    "pad": pad,
    "windows": lambda c: windows.slide(*sliding(c, SOME)),
    "fold": fold,
    "window_max": pooling(convolution.WINDOW_MAX),
    "window_sum": pooling(convolution.WINDOW_SUM),
    "unslices": unslices,
    "cumsum": cumsum,
    "top_k": top_k,
}
