"""A model with every op that can be saved. Its preprocessing records an input and the results.

A stored file never changes. After adding an op, add it here, and store the model in a new file:

    python tests/golden_model.py tests/goldens/model_NAME.safetensors
"""

import sys

import numpy as np

import numflow as nf
from numflow import nn
from numflow.ops.math import scalars
from numflow.ops.shape import indexing
from numflow.ops.stateful import hashing


def elementwise(x):
    n, a, b = nf.cast(x * 9, "int64"), x, x[::-1] + 1
    unary = nf.negative, nf.abs, nf.sign, nf.floor, nf.ceil, nf.square, nf.sqrt, nf.exp, nf.expm1
    unary += nf.log, nf.log1p, nf.sin, nf.cos, nf.tanh, nf.erf, nn.sigmoid, nn.relu, nn.gelu
    unary += nf.identity, nf.stop_gradient, nf.isnan, nf.isinf, nf.isfinite
    binary = nf.subtract, nf.divide, nf.floor_divide, nf.remainder, nf.power, nf.maximum, nf.minimum
    binary += nf.equal, nf.not_equal, nf.less, nf.less_equal, nf.greater, nf.greater_equal
    terms = [f(a) for f in unary] + [f(a, b) for f in binary] + [~n, n & 5, n | 5, n ^ 5]
    terms += [scalars.call(scalars.COPY, a), hashing.shuffle(n, nf.constant(7), 10)]
    return sum(nf.cast(term, "float32") * (1 + i / 64) for i, term in enumerate(terms))


def outputs_of(x):
    """`x` is [None, 4], from 0 to 1."""
    random = np.random.default_rng(0)
    w = nf.Variable(random.standard_normal((2, 1, 4), np.float32), "w")
    labels, first = nf.argmax(x, 1), nf.argmin(x, 1)
    image = nn.Conv1D(4, 2, weight_initializer=w)(x[:, :, None])
    pooled = nn.MaxPool1D(2, stride=1)(image) + nn.AvgPool1D(2, stride=1)(image)
    rows = nf.concatenate([x, nf.pad(x, [(0, 0), (1, 0)])[:, :4]])
    rounded = nf.custom_gradient(lambda x: (nf.floor(x), lambda dy: 2 * dy))(x)
    loss = nf.sum(nn.softmax_cross_entropy(x, labels)) + nf.sum(rows * rows) + nf.sum(rounded)
    loss += nf.sum(pooled) + nf.sum(nf.take(x, labels, 1)) + nf.sum(x[:, 0]) + nf.sum(x[:, 1])
    last, steps = nf.scan(lambda c, row: (c * row + 1, c), nf.ones(4), x, reverse=True)
    places = nf.constant([1, 0])
    put = indexing.put(indexing.gather(x, places), places, x)
    return {
        "elementwise": elementwise(x),
        "gradient": nf.gradients(loss, [x])[0],
        "pooled": pooled,
        "losses": nn.softmax_cross_entropy(x, first),
        "normalized": nn.log_softmax(nn.LayerNorm()(x) @ w[0, 0, :, None] * x),
        "reduced": nf.prod(x, 1) + nf.max(x, 1) - nf.min(x, 1) + nf.sum(x, 1),
        "looked_up": nn.Embedding(4, 1, weight_initializer=w[0].T)(labels),
        "running": nf.cumsum(x, 1),
        "top": nf.top_k(x, 1)[1],
        "moved": indexing.scatter(indexing.gather(put, places), places, x),
        "random": nf.after(nf.group(nf.check(x >= 0, "negative")), nf.random.uniform(nf.shape(x))),
        "last": last * nf.shape(x)[0],
        "steps": steps,
    }


if __name__ == "__main__":
    value = np.random.default_rng(1).uniform(0.1, 1, (3, 4)).astype("float32")
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", [None, 4])
        outputs = outputs_of(x)
    with nf.Session(graph) as session:
        recorded = {"x": value, "results": session.run(outputs, {x: value})}
    with nf.Session(graph) as session:
        nf.save(sys.argv[1], session, {"x": x}, outputs, preprocessing=recorded)
