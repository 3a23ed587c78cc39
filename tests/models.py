"""Small models that use each kind of layer, and what saving and export tests do with them."""

import numpy as np

import numflow as nf
from numflow import nn


def _gradient(y, x):
    return nf.gradients(nf.sum(nf.sin(y)), [x])[0]


def cnn(x):
    layers = [nn.Conv2D(4, 3, padding="same"), nn.MaxPool2D(2), nn.BatchNorm(), nn.relu]
    layers += [nn.Conv2D(4, 2, groups=2), nn.Conv2D(4, 1, groups=4), nn.AvgPool2D(2)]
    y = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Dense(3))(x, training=False)
    return {"y": nn.softmax(y), "dx": _gradient(y, x)}


def unet(x):
    down = nn.Conv2D(4, 3, stride=2, padding="same", padding_mode="reflect")(x)
    up = nn.ConvTranspose2D(2, 3, stride=2, padding="same")(nn.GroupNorm(2)(down))
    y = nn.resize(up, nf.shape(x)[1:3], method="linear") + x
    return {"y": nn.AdaptiveAvgPool(3)(nn.Resize(scale=2)(y)), "dx": _gradient(y, x)}


def attention(ids):
    x = nn.LayerNorm()(nn.Embedding(7, 4)(ids))
    return {"y": nn.gelu(nn.MultiHeadAttention(2)(x, key_mask=ids > 0))}


def recurrent(x):
    y = nn.LSTM(3)(nn.GRU(3, return_sequences=True)(x))
    return {"y": y, "dx": _gradient(y, x)}


def nested_scans(x):
    def outer(total, row):
        inner, kept = nf.scan(lambda c, v: (nf.tanh(c + v * total), c), total, row, reverse=True)
        return nf.after(nf.check(inner < 5, "too {large}"), inner), kept

    last, rows = nf.scan(outer, 0.5, x)
    return {"y": last, "rows": rows, "dx": _gradient(last + nf.sum(rows), x)}


def control_flow(x):
    """Of its branches, the one with a bad index and a failing check is never taken."""

    def step(state):
        n, h = state
        never = lambda h: nf.after(nf.check(False, "taken"), h * x[99] + nf.log(-abs(h)))  # noqa: E731
        h = nf.cond(n > 9, never, lambda h: nf.tanh(h + x), h)
        return n + 1, nf.cond(n % 2 == 0, lambda: h * h, lambda: h)

    rows = nf.shape(x)[0]
    _, y = nf.while_loop(lambda state: state[0] < rows, step, (0, x), max_steps=5)
    idle = nf.while_loop(lambda h: rows > 99, lambda h: h * x[99], x, max_steps=2)
    power = nf.while_loop(lambda v: v < nf.sum(x * x), lambda v: 2 * v, 1.0)
    return {"y": y, "power": power, "dx": _gradient(nf.remat(nf.tanh)(y + idle), x)}


def custom_gradient(x):
    y = nf.custom_gradient(lambda x: (nf.floor(x), lambda dy: 3 * dy))(x)
    return {"y": y, "dx": _gradient(y, x)}


# For each: the input's static shape, and the shape of an example.
MODELS = {
    cnn: ((None, 6, 6, 2), (3, 6, 6, 2)),
    unet: ((None, None, None, 2), (3, 5, 6, 2)),
    attention: ((None, None), (3, 5)),
    recurrent: ((None, None, 2), (3, 4, 2)),
    nested_scans: ((None, None), (3, 4)),
    control_flow: ((None, 2), (3, 2)),
    custom_gradient: ((None, 2), (3, 2)),
}


def example(model):
    random, shape = np.random.default_rng(0), MODELS[model][1]
    if model is attention:  # The first row is fully masked.
        return random.integers(0, 7, shape) * [[0], [1], [1]]
    return random.standard_normal(shape, np.float32)


def saved(path, function, dtype="float32", shape=(None,), value=None, **options):
    """Saves `function` of the input `x`, and returns what its session makes of `value`."""
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder(dtype, shape)
        outputs = function(x)
        outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    with nf.Session(graph) as session:
        nf.save(path, session, {"x": x}, outputs, **options)
        return None if value is None else session.run(outputs, {x: value})
