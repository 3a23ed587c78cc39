"""Layers, losses and optimizers."""

import numpy as np
import pytest
from support import classifier, compute

import numflow as nf
from numflow.errors import InvalidArgumentError


class Residual(nf.nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = nf.nn.Dense(2, use_bias=False)

    def build(self, x):
        self.gain = nf.Variable(np.ones(x.shape[-1], "float32"), "gain")
        self.seen = nf.Variable(0.0, "seen", trainable=False)

    def call(self, x):
        return x + self.gain * self.inner(x)


def test_variables_are_named_by_path_and_shared_between_calls(graph):
    model = nf.nn.Sequential(nf.nn.Dense(3), nf.nn.relu, nf.nn.Dense(2), Residual())
    other = nf.nn.Dense(1)
    for _ in range(2):
        other(model(nf.placeholder("float32", [None, 4])))
    assert [(v.name, v.shape) for v in model.variables + other.variables] == [
        ("sequential/dense/weights", (4, 3)),
        ("sequential/dense/bias", (3,)),
        ("sequential/dense_1/weights", (3, 2)),
        ("sequential/dense_1/bias", (2,)),
        ("sequential/residual/gain", (2,)),
        ("sequential/residual/seen", ()),
        ("sequential/residual/dense/weights", (2, 2)),
        ("dense/weights", (2, 1)),
        ("dense/bias", (1,)),
    ]
    assert len(graph.variables) == 10
    with pytest.raises(InvalidArgumentError, match=r"matmul 'dense'.*5 != 2"):
        other(np.ones((1, 5)))
    with nf.Graph(), pytest.raises(InvalidArgumentError, match="another graph"):
        other(np.ones((1, 2)))


def test_a_frozen_layer_is_not_trained(graph):
    frozen, head = Residual(), nf.nn.Dense(1)
    frozen.trainable = False
    loss = nf.mean(head(frozen(nf.ones((3, 2)))))
    pairs = nf.optimizers.SGD(1).compute_gradients(loss)
    assert [v.name for _, v in pairs] == ["dense/weights", "dense/bias"]
    frozen.trainable = True
    assert [v.name for v in frozen.trainable_variables] == [
        "residual/gain",
        "residual/dense/weights",
    ]


def test_dropout(graph):
    x, layer = nf.ones((200, 500)), nf.nn.Dropout(0.25)
    with pytest.raises(InvalidArgumentError, match="training=True or training=False"):
        nf.nn.Sequential(layer)(x)
    assert layer(x, training=False) is x
    switch = nf.placeholder("bool", [])
    y = layer(x, training=switch)
    with nf.Session(graph) as session:
        dropped, gradient = session.run([y, nf.gradients(y, x)[0]], {switch: True})
        assert np.all(session.run(y, {switch: False}) == 1)
    assert np.unique(dropped).tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert np.array_equal(gradient, dropped)


def test_losses_give_one_value_per_example():
    a, b = np.array([[1.0, 2], [3, 5]]), np.array([1.0, 1])
    error = nf.nn.squared_error
    wide, column = compute(lambda a, b: (error(a, a * 0), error(a[:, :1], b)), a, b)
    assert (wide.tolist(), column.tolist()) == ([2.5, 17], [0, 4])
    logits = np.float32([[1e4, 0, -np.inf], [0, 0, 0]])
    entropy = compute(nf.nn.softmax_cross_entropy, logits, np.uint8([1, 2]))
    assert entropy.tolist() == pytest.approx([1e4, np.log(3)])


def momentum_by_hand(w, gradient, rates):
    v = 0
    for rate in rates:
        v = 0.9 * v + gradient(w)
        w = w - rate * v
    return w


def adam_by_hand(w, gradient, rates):
    m = v = 0
    for t, rate in enumerate(rates, 1):
        m, v = 0.8 * m + 0.2 * gradient(w), 0.99 * v + 0.01 * gradient(w) ** 2
        w = w - rate * m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-3)
    return w


@pytest.mark.parametrize(
    ("make", "by_hand"),
    [
        (lambda rate: nf.optimizers.SGD(rate, 0.9), momentum_by_hand),
        (lambda rate: nf.optimizers.Adam(rate, 0.8, 0.99, 1e-3), adam_by_hand),
    ],
)
def test_optimizer_follows_its_equations_with_a_schedule_and_a_scale(graph, make, by_hand):
    start = np.array([1.0, -2, 0.5])
    w = nf.Variable(start)
    optimizer = make(lambda step: 0.1 / (1 + step.astype("float64")))
    loss = nf.sum(nf.sin(w))
    train = optimizer.minimize(loss)
    assert (optimizer.loss is loss, graph.optimizers) == (True, [optimizer])
    with nf.Session(graph) as session:
        session.loop(train, 10)
        session.set({optimizer.lr_scale: 0.5})
        session.loop(train, 10)
        rates = [0.1 / (1 + step) * (1 if step < 10 else 0.5) for step in range(20)]
        np.testing.assert_allclose(session.get(w), by_hand(start, np.cos, rates), rtol=1e-12)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: nf.optimizers.SGD(-1), "at least 0 and finite, not -1"),
        (lambda w: nf.optimizers.Adam(float("nan")), "not nan"),
        (lambda w: nf.optimizers.Adam(1e-3, b2=1), "b2.*below 1"),
        (lambda w: nf.optimizers.SGD(1).minimize(w), "nf.mean"),
        (lambda w: nf.optimizers.SGD(1).minimize(nf.constant(1.0)), "none of the variables"),
        (lambda w: nf.optimizers.SGD(w).minimize(nf.sum(w)), "must be a scalar"),
        (lambda w: nf.optimizers.SGD(1).apply_gradients([(w[:1], w)]), "no gradient for"),
        (lambda w: nf.nn.Dropout(1), "below 1"),
        (lambda w: nf.nn.Dense(0), "units"),
        (lambda w: nf.nn.Dense(2, weight_initializer=np.ones((3, 2)))(w), r"shape \[2, 2\]"),
        (lambda w: nf.nn.Sequential([nf.nn.relu]), "layers and functions"),
    ],
)
def test_bad_settings_are_refused(graph, make, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make(nf.Variable([1.0, 2.0]))


def test_a_classifier_learns():
    job = classifier()
    logits = job.model(job.x, training=False)
    with nf.Session(job.graph) as session:
        session.loop(job.train, 500)
        assert np.mean(session.run(logits, {job.x: job.features}).argmax(1) == job.labels) > 0.95
