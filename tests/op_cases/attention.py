"""Attention and its gradients. Few forms are drawn, since each compiles its own kernels."""

from hypothesis import strategies as st

import numflow as nf
from numflow.ops.nn import attention
from op_cases.drawing import FLOATS


def attended(c):
    """Attention with all extras but dropout, and then its inputs that have gradients."""
    dtype, batch, queries, keys = c.dtype(FLOATS), min(c.size(), 2), 3, 4

    def fed(array):
        """A placeholder whose first size is left to run time."""
        x = nf.placeholder(array.dtype, [None, *array.shape[1:]])
        c.feeds[x] = array
        return x

    query, key, value, bias = (
        fed(c.values(dtype, (batch, *shape), special=False) / 2)
        for shape in ((queries, 4, 3), (keys, 2, 3), (keys, 2, 2), (1, queries, keys))
    )
    if c.smooth:  # tests/nn/test_attention.py differentiates the rest, with far less compiling.
        return (
            attention.attention(query, key, value, 0.75, 2, bias=bias)[0],
            query,
            key,
            value,
            bias,
        )
    extras = {
        "bias": bias,
        "mask": fed(c.random.random((batch, 4, queries, keys)) < 0.8),
        "last": fed(c.random.integers(-2, keys + 4, (batch, 1, queries, 1))),
    }
    return attention.attention(query, key, value, 0.75, 2, **extras)[0], query, key, value, bias


def gradient(inputs):
    def build(c):
        y, *xs = attended(c)
        weights = c.values(y.dtype.name, y.shape[1:], special=False)
        number = inputs[-1] if c.smooth else c.draw(st.sampled_from(inputs))
        return nf.gradients(y * weights, [xs[number]])[0]

    return build


CASES = {
    "attention": lambda c: attended(c)[0],
    "attention_gradient": gradient([0, 1, 2]),
    "attention_scores_gradient": gradient([3]),
}
