"""Layers that are called with other weights, and ensembles, which stack theirs."""

import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, plan_for

import numflow as nf
from numflow import nn
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.op import Kind

X = np.random.default_rng(0).standard_normal((8, 4), "float32")


class Odd(nn.Layer):
    """Makes a variable in `__init__`, computes from one in `build`, and writes another."""

    def __init__(self):
        super().__init__()
        self.gain = nf.Variable(np.float32(2), "gain")

    def build(self, x):
        weights = nf.Variable(nf.random.normal((4, 4)), "weights")
        self.hidden = lambda: weights
        self.turned = weights.T
        self.calls = nf.Variable(np.float32(0), "calls", trainable=False)

    def call(self, x):
        return nf.after(self.calls.assign_add(1), x @ self.hidden() @ self.turned * self.gain)


def normalized():
    return nn.Sequential(nn.Dense(4), nn.BatchNorm(), nn.relu, nn.Dense(1))


def test_any_layer_takes_other_weights_but_its_input_keeps_its_own(graph, rng):
    first = (layer := Odd())(X)
    gain, weights, calls = layer.variables
    other = rng.standard_normal((4, 4))
    second = layer.with_weights([3.0, other, 0.0])(first)
    named = layer.with_weights({gain: gain * 2, calls.name: calls})(weights)
    with nf.Session(graph) as session:
        w, (a, b, c) = session.get(weights), session.run([first, second, named])
        assert session.get(calls) == 1
    np.testing.assert_allclose(b, a @ other @ other.T * 3, 1e-4, 1e-4)
    np.testing.assert_allclose(c, w @ w @ w.T * 4, 1e-4, 1e-4)


def test_a_gradient_passes_through_an_inner_step(graph):
    (layer := nn.Dense(1, use_bias=False))(X)
    [w] = layer.variables

    def loss(weights):
        return nf.mean(nf.square(layer.with_weights(weights)(X)))

    def step(weights, _):
        return [weights[0] - 0.1 * nf.grad(loss)(weights)[0]], None

    [slope] = nf.gradients(loss(nf.scan(step, [w], length=2)[0]), [w])
    with nf.Session(graph) as session:
        curvature = X.T @ X / 4
        steps = np.linalg.matrix_power(np.eye(4) - 0.1 * curvature, 2)
        expected = steps.T @ curvature @ steps @ session.get(w)
        np.testing.assert_allclose(session.run(slope), expected, 1e-4, 1e-5)


def test_statistics_can_be_replaced_and_are_never_updated(graph, tmp_path):
    x = nf.placeholder("float32", X.shape)
    (layer := nn.BatchNorm())(x, training=False)
    moved = layer.with_weights({layer.mean: np.ones(4), layer.variance: np.full(4, 4)})
    doubled = layer.with_weights([2 * v for v in layer.trainable_variables])(x, training=True)
    train = nf.optimizers.SGD(0.1).minimize(nf.sum(doubled * x))
    with nf.Session(graph) as session:
        np.testing.assert_allclose(session.run(moved(X, training=False)), (X - 1) / 2, 1e-5)
        session.run(train, {x: X})
        scale, _, mean, variance = session.get(layer.variables)
        with pytest.raises(InvalidArgumentError, match="was called with training=True"):
            nf.save(tmp_path / "model", session, {"x": x}, {"y": doubled})
    assert (scale != 1).all()
    assert (mean == 0).all()
    assert (variance == 1).all()


def test_weights_that_do_not_fit_are_refused(graph):
    with pytest.raises(FailedPreconditionError, match="until it has been called"):
        (layer := nn.Dense(2)).with_weights([])
    layer(X)
    for weights, message in [
        ([layer.weights], "its 2 variables or its 2 trainable ones, not a list of 1"),
        (layer.weights, "not a Variable"),
        ({"bias": 0}, "got 'bias', not one of its variables"),
        ({layer.bias: np.ones(3)}, r"needs float32\[2\] for 'dense/bias', not float32\[3\]"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            layer.with_weights(weights)


def test_an_ensemble_trains_as_its_members_would_alone(tmp_path):
    def job(model):
        with nf.Graph(seed=0) as graph:
            x = nf.placeholder("float32", [None, 4])
            loss = nf.sum(nf.square(model(x, training=True) - x[:, :1]))
            return graph, x, nf.optimizers.SGD(0.01).minimize(loss), model(x, training=False)

    graph, x, train, y = job(ensemble := nn.Ensemble(normalized, 3))
    assert graph.model_variables == ensemble.variables == ensemble.layer.variables
    assert ensemble.variables[0].name == "ensemble/sequential/dense/weights"
    with nf.Session(graph) as session:
        before = session.get(ensemble.variables)
        session.loop(train, 3, {x: X})
        after, last = session.get(ensemble.variables), ensemble.member(-1)(x, training=False)
        predicted, by_last = session.run([y, last], {x: X})
        nf.save(tmp_path / "model", session, {"x": x}, {"y": y})
    assert before[0].shape == (3, 4, 4)
    assert len(np.unique(before[0])) == 48
    assert_close(by_last, predicted[2])
    assert_identical([nf.load(tmp_path / "model")(x=X)["y"]], [predicted])
    graph, x, train, y = job(alone := normalized())
    with nf.Session(graph) as session:
        for i in range(3):
            session.set({v: stack[i] for v, stack in zip(alone.variables, before, strict=True)})
            session.loop(train, 3, {x: X})
            for value, stack in zip(session.get(alone.variables), after, strict=True):
                np.testing.assert_allclose(stack[i], value, 1e-4, 1e-5)
            np.testing.assert_allclose(predicted[i], session.run(y, {x: X}), 1e-4, 1e-5)


def test_only_members_that_take_a_branch_update_its_statistics(graph):
    class Gated(nn.Layer):
        def build(self, x):
            self.norm = nn.BatchNorm()

        def call(self, x, training):
            return nf.cond(x[0, 0] > 0, lambda: self.norm(x, training=training), lambda: x)

    xs, ensemble = np.stack([abs(X), -abs(X)]), nn.Ensemble(Gated, 2, in_axes=0)
    train = nf.optimizers.SGD(0.1).minimize(nf.sum(ensemble(xs, training=True) * xs))
    with nf.Session(graph) as session:
        session.run(train)
        means = session.get(ensemble.layer.norm.mean)
    np.testing.assert_allclose(means, [0.1 * xs[0].mean(0), np.zeros(4)], 1e-5)


def test_ensembles_nest_and_take_any_layer_and_a_row_for_each_member(graph):
    ensemble = nn.Ensemble(lambda: nn.Ensemble(Odd, 2, in_axes=0), 3)
    y = ensemble(X.reshape(2, 4, 4))
    with nf.Session(graph) as session:
        y, (gain, w, calls) = session.run(y), session.get(ensemble.variables)
    assert (gain == 2).all()
    assert (calls == 1).all()
    assert len(np.unique(w)) == 96
    np.testing.assert_allclose(y, X.reshape(2, 4, 4) @ w @ w.swapaxes(2, 3) * 2, 1e-4, 1e-4)


def test_members_drop_out_independently_and_freeze_together(graph):
    ensemble = nn.Ensemble(lambda: nn.Sequential(nn.Dropout(0.5), nn.Dense(1)), 3)
    ensemble(X, training=True)
    dense = ensemble.layer.layers[1]
    dense.bias.trainable = False
    assert [v.shape for v in ensemble.trainable_variables] == [(3, 4, 1)]
    same = ensemble.with_weights([nf.ones((3, 4, 1))])(X, training=True)
    with nf.Session(graph) as session:
        assert len(np.unique(session.run(same), axis=0)) == 3
        assert session.get(dense.weights).shape == (3, 4, 1)
        with pytest.raises(InvalidArgumentError, match="member of an Ensemble"):
            session.run(dense.weights * 2)


def test_an_ensemble_is_batched_products_with_no_copies(graph):
    def member():
        return nn.Sequential(nn.Dense(16), nn.relu, nn.Dropout(0.1), nn.Dense(16))

    x = nf.placeholder("float32", [None, 4])
    loss = nf.sum(nf.square(nn.Ensemble(member, 3)(x, training=True)))
    calls = calls_of(plan_for(nf.optimizers.SGD(0.1).minimize(loss), feeds=[x]))
    assert sum(call.kind is Kind.MATMUL for call in calls) == 5
    assert not [
        call for call in calls if call.kind is Kind.MAP and call.domain.shape[1:2] == (None,)
    ]


def test_bad_ensembles_are_refused(graph):
    (built := nn.Dense(1))(X)
    for make, message in [
        (lambda: nn.Ensemble(nn.Dense(1), 2), "a function that makes a layer"),
        (lambda: nn.Ensemble(normalized, 0), "count must be at least 1"),
        (lambda: nn.Ensemble(lambda: nn.relu, 2)(X), "to return a layer"),
        (lambda: nn.Ensemble(lambda: built, 2)(X), "to make a new layer"),
        (lambda: nn.Ensemble(normalized, 2, in_axes=0)(X), r"same size .* not \[2, 8\]"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            make()
