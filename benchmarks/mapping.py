"""Times `nf.vmap` against JAX's: per-example gradients, and a step of an ensemble.

Each side runs the same function of the same arrays, and their results are compared first.
`python benchmarks/mapping.py [NAME ...]` prints the fastest of several alternating rounds.
"""

import functools
import math
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import numflow as nf
from numflow import nn

RANDOM = np.random.default_rng(0)
GOAL = 1.0  # JAX's time over numflow's.


def jax_mlp(weights, x):
    for w, b in zip(weights[:-2:2], weights[1::2], strict=False):
        x = jax.nn.relu(x @ w + b)
    return x @ weights[-2] + weights[-1]


def jax_cnn(weights, x):
    x = x[None]
    for w, b in weights[:2], weights[2:4]:
        x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        windows = 1, 2, 2, 1
        x = jax.lax.reduce_window(
            jax.nn.relu(x + b), -jnp.inf, jax.lax.max, windows, windows, "VALID"
        )
    return jax_mlp(weights[4:], x.ravel())


def mlp(*widths):
    hidden = (layer for width in widths[:-1] for layer in (nn.Dense(width), nn.relu))
    return nn.Sequential(*hidden, nn.Dense(widths[-1]))


def cnn():
    blocks = ((nn.Conv2D(n, 3, padding="same"), nn.relu, nn.MaxPool2D(2)) for n in (16, 32))
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Dense(10))


def clipped(xp, slopes):
    norm = xp.sqrt(sum(xp.sum(slope * slope) for slope in slopes))
    return [slope * (1 / xp.maximum(norm, 1)) for slope in slopes]


def per_example(make_model, jax_model, shape, clips):
    """Each example's gradients; with `clips`, only the sum of those clipped to a norm of 1."""
    images, labels = RANDOM.standard_normal(shape, "float32"), RANDOM.integers(0, 10, shape[0])
    with nf.Graph(seed=0) as graph:
        model, x, y = make_model(), nf.Variable(images), nf.Variable(labels)
        model(x)

        def loss(weights, x, y):
            return nn.softmax_cross_entropy(model.with_weights(weights)(x[None])[0], y)

        def one(x, y):
            slopes = nf.grad(loss)(model.variables, x, y)
            return clipped(nf, slopes) if clips else slopes

        results = [nf.sum(g, 0) if clips else g for g in nf.vmap(one)(x, y)]
        # Like JAX's, the results stay on the device.
        kept = [nf.Variable(nf.zeros_like(g)) for g in results]
        step = nf.group([v.assign(g) for v, g in zip(kept, results, strict=True)])

    def jax_one(weights, x, y):
        slopes = jax.grad(lambda weights: -jax.nn.log_softmax(jax_model(weights, x))[y])(weights)
        return clipped(jnp, slopes) if clips else slopes

    def jax_step(_, weights, x, y):
        return [g.sum(0) if clips else g for g in jax.vmap(jax_one, (None, 0, 0))(weights, x, y)]

    session = nf.Session(graph)
    return session, step, kept, jax_step, (session.get(model.variables), images, labels)


def ensemble():
    """A step of SGD for 32 MLPs, on one batch of 256 rows."""
    rows, targets = (RANDOM.standard_normal((256, n), "float32") for n in (100, 1))
    with nf.Graph(seed=0) as graph:
        model = nn.Ensemble(lambda: mlp(128, 128, 1), 32)
        loss = nf.sum(nf.square(model(nf.Variable(rows, trainable=False)) - targets)) / 256
        step = nf.optimizers.SGD(1e-3).minimize(loss)

    def jax_step(weights, x, y):
        slopes = jax.vmap(jax.grad(lambda own: jnp.mean(jnp.square(jax_mlp(own, x) - y))))(weights)
        return [w - 1e-3 * slope for w, slope in zip(weights, slopes, strict=True)]

    return nf.Session(graph), step, model.variables, jax_step, (rows, targets)


MLP = functools.partial(per_example, lambda: mlp(128, 10), jax_mlp, (128, 784))
CNN = functools.partial(per_example, cnn, jax_cnn, (64, 28, 28, 1))
CASES = {
    "mlp": lambda: MLP(clips=False),
    "mlp-clipped": lambda: MLP(clips=True),
    "cnn": lambda: CNN(clips=False),
    "cnn-clipped": lambda: CNN(clips=True),
    "ensemble": ensemble,
}


def race(name):
    session, step, variables, jax_step, arguments = CASES[name]()
    state, arguments = jax.device_put((session.get(variables), arguments))
    jax_step = jax.jit(jax_step, donate_argnums=0, keep_unused=True)  # So that it reuses memory.

    def theirs():
        nonlocal state
        state = jax.block_until_ready(jax_step(state, *arguments))

    sides = {"numflow": lambda: session.run(step), "JAX": theirs}
    for side in sides.values():
        side()
    for own, other in zip(session.get(variables), state, strict=True):
        # Rounding can move a near tie in max pooling, and with it one example's gradient.
        assert np.linalg.norm(own - other) < 1e-2 * np.linalg.norm(other)
    best = dict.fromkeys(sides, math.inf)
    for _ in range(4):
        for key, side in sides.items():
            for _ in range(5):
                start = time.perf_counter()
                side()
                best[key] = min(best[key], time.perf_counter() - start)
    times = ", ".join(f"{key} {seconds * 1e3:.2f} ms" for key, seconds in best.items())
    print(f"{name}: {times}; {best['JAX'] / best['numflow']:.2f}x, for a goal of {GOAL}x")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        race(name)
