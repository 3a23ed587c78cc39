"""`nf.remat` changes the memory that a gradient needs, and no bit of any result."""

import numpy as np
import pytest
from support import assert_close, assert_identical, plan_for, state_of

import numflow as nf
from numflow import nn
from numflow.compiler.bind.binding import Binding
from numflow.errors import InvalidArgumentError


def plain(f):
    return f


def arena_of(target, x, shape):
    plan = plan_for(target, feeds=[x])
    return Binding(plan, [shape]).arena.size


def block(width=16):
    return nn.Sequential(
        nn.Dense(4 * width), nn.gelu, nn.Dense(4 * width), nf.tanh, nn.Dense(width)
    )


def stack(wrap, x, depth=8):
    for _ in range(depth):
        x = x + wrap(block())(x)
    return x


def nested(wrap, x):
    for _ in range(3):
        x = wrap(lambda x: stack(wrap, x, 3))(x)
    return x


def scanned(wrap, x):
    return nf.scan(lambda h, _: (wrap(block())(h), None), x, length=32)[0]


def of_scans(wrap, x):
    for _ in range(8):
        x = wrap(lambda x: scanned(plain, x))(x)
    return x


def mapped(wrap, x):
    return nf.vmap(lambda row: stack(wrap, row))(x)


@pytest.mark.parametrize("model", [stack, nested, scanned, of_scans, mapped])
def test_the_arena_shrinks(model):
    sizes = []
    for wrap in plain, nf.remat:
        with nf.Graph():
            x = nf.placeholder("float32", (None, 16))
            train = nf.optimizers.Adam(1e-3).minimize(nf.mean(model(wrap, x * 2) ** 2))
        sizes.append(arena_of(train, x, (4096, 16)))
    assert sizes[1] < sizes[0] / 3


def test_training_is_the_same_with_dropout_batch_norm_and_accumulation(rng):
    data, states, names = rng.standard_normal((24, 4), "float32"), [], []
    for wrap in plain, nf.remat:
        with nf.Graph(seed=0) as graph:
            inner = nn.Sequential(nn.Dense(4), nn.BatchNorm(), nf.tanh, nn.Dropout(0.5))
            model = nn.Sequential(wrap(inner), wrap(nn.Dense(4)))
            x = nf.data.Dataset(data).repeat().batch(16).next()
            loss = wrap(lambda x, model=model: nf.mean(model(x, training=True) ** 2))(x)
            train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2).minimize(loss)
        with nf.Session(graph) as session:
            session.loop(train, 3)
            states.append(state_of(session))
        names.append([v.name for v in model.variables])
    assert_identical(*states)
    assert names[0] == names[1]


def test_it_composes_on_arrays():
    def f(x):
        return nf.sum(nf.sin(x) ** 2)

    x, g = np.float32([[1, 2], [3, 4]]), nf.remat(f)
    assert_close(g(x), np.sum(np.sin(x) ** 2))
    for found in nf.grad(g), nf.vmap(nf.grad(g)), nf.remat(nf.grad(nf.remat(nf.function(f)))):
        np.testing.assert_allclose(found(x), np.sin(2 * x), 1e-5)


def test_an_inner_tensor_has_a_gradient_but_cannot_be_fed_to_one(graph):
    x, inner = nf.placeholder("float32", ()), []
    y = nf.remat(lambda x: inner.append(x * 2) or inner[0] ** 2)(x)
    with nf.Session(graph) as session:
        assert session.run([inner[0], *nf.gradients(y, inner)], {x: 3}) == [6, 12]
        assert session.run(y, {inner[0]: 5}) == 25
        with pytest.raises(InvalidArgumentError, match="cannot be fed"):
            session.run(nf.gradients(y, x), {x: 3, inner[0]: 5})
