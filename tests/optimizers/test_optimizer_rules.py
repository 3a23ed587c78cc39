"""Update rules against their equations, schedules, and initializers."""

import numpy as np
import pytest
from support import compute

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.nn import initializers
from numflow.optimizers import (
    Adagrad,
    AdamW,
    Lion,
    RMSProp,
    cosine_decay,
    linear_decay,
    step_decay,
    warmup,
)


def adamw(w, g, s, t):
    s[0], s[1] = 0.9 * s[0] + 0.1 * g, 0.999 * s[1] + 0.001 * g * g
    return w * 0.95 - 0.1 * s[0] / (1 - 0.9**t) / (np.sqrt(s[1] / (1 - 0.999**t)) + 1e-8)


def rmsprop(w, g, s, t):
    s[0], s[1] = 0.99 * s[0] + 0.01 * g * g, 0.99 * s[1] + 0.01 * g
    s[2] = 0.5 * s[2] + g / (np.sqrt(s[0] - s[1] ** 2) + 1e-8)
    return w - 0.1 * s[2]


def adagrad(w, g, s, t):
    s[0] += g * g
    return w - 0.1 * g / (np.sqrt(s[0] + 2) + 1e-10)


def lion(w, g, s, t):
    direction, s[0] = np.sign(0.5 * s[0] + 0.5 * g), 0.99 * s[0] + 0.01 * g
    return w * 0.95 - 0.1 * direction


@pytest.mark.parametrize(
    ("optimizer", "equations", "roles"),
    [
        (AdamW(0.1, weight_decay=0.5), adamw, "adamw/w/m adamw/w/v"),
        (
            RMSProp(0.1, momentum=0.5, centered=True),
            rmsprop,
            "rmsprop/w/square rmsprop/w/m rmsprop/w/velocity",
        ),
        (Adagrad(0.1, initial_sum=2), adagrad, "adagrad/w/square"),
        (Lion(0.1, 0.5, weight_decay=0.5), lion, "lion/w/m"),
    ],
)
def test_a_rule_is_its_equations(graph, rng, optimizer, equations, roles):
    expected, state = rng.standard_normal(5), np.zeros((3, 5))
    w = nf.Variable(expected, "w")
    train = optimizer.minimize(nf.sum(nf.sin(w)))
    assert [v.name for v in graph.variables if "/w/" in v.name] == roles.split()
    for t in range(1, 6):
        expected = equations(expected, np.cos(expected), state, t)
    with nf.Session(graph) as session:
        session.loop(train, 5)
        np.testing.assert_allclose(session.get(w), expected, rtol=1e-10)


def test_adamw_decays_only_the_chosen_variables(graph):
    a, b = nf.Variable([1.0]), nf.Variable(1.0)
    train = AdamW(0.5, weight_decay=1, decays=lambda w: w.ndim > 0).minimize(0 * (a + b))
    with nf.Session(graph) as session:
        session.run(train)
        assert session.get([a, b]) == [0.5, 1]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (warmup(4, 4), [1, 2, 3, 4, 4, 4]),
        (warmup(4, 0), [4] * 6),
        (warmup(cosine_decay(4, 0), 0), [4] * 6),
        (linear_decay(4, 0), [4] * 6),
        (step_decay(4, 0), [4] * 6),
        (warmup(linear_decay(4, 2, final=1), 2), [2, 4, 4, 2.5, 1, 1]),
        (cosine_decay(5, 3, final=1), [5, 4, 2, 1, 1, 1]),
        (step_decay(8, 2, factor=0.5), [8, 8, 4, 4, 2, 2]),
    ],
)
def test_a_schedule_runs_in_the_loop(graph, schedule, rates):
    w = nf.Variable(np.zeros(6))
    train = nf.optimizers.SGD(schedule).minimize(-w[graph.global_step])
    with nf.Session(graph) as session:
        session.loop(train, 6)
        np.testing.assert_allclose(session.get(w), rates, rtol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda: AdamW(0.1, weight_decay=-1),
        lambda: AdamW(0.1, decays=[]),
        lambda: Lion(0.1, b2=1),
        lambda: RMSProp(0.1, decay=1),
        lambda: Adagrad(0.1, initial_sum=-1),
        lambda: warmup(0.1, -1),
        lambda: cosine_decay(0.1, -1),
        lambda: step_decay(0.1, -1),
        lambda: initializers.normal(-1),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(InvalidArgumentError, match="must be"):
        build()


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        (initializers.glorot_uniform, 2 / 900),
        (initializers.glorot_normal, 2 / 900),
        (initializers.he_uniform, 2 / 300),
        (initializers.he_normal, 2 / 300),
        (initializers.lecun_normal, 1 / 300),
        (initializers.truncated_normal(2), 4 * 0.7737),
    ],
)
def test_an_initializers_variance(initializer, variance):
    values = compute(lambda: initializer((3, 100, 200), "float32"))
    assert np.mean(values**2) == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize("shape", [(40, 40), (3, 4, 5), (4, 9)])
def test_orthogonal(shape):
    x = compute(lambda: initializers.orthogonal(shape, "float32")).reshape(-1, shape[-1])
    x = x.T if len(x) < shape[-1] else x
    np.testing.assert_allclose(x.T @ x, np.eye(x.shape[1]), atol=1e-6)
