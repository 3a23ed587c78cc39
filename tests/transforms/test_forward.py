"""Forward mode against the reverse walk."""

import numpy as np
import pytest
from support import assert_close, calls_of, evaluate, plan_for

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph.op import Kind
from numflow.ops.nn.normalization import normalize

MODELS = {
    "column": lambda x, w: nf.tanh(nf.tanh(x @ w[:1]) @ w) @ w[:, :1] * x,
    "joined": lambda x, w: nf.sin(nf.concatenate([x, nf.ones_like(x), x * x], 1) @ w),
    "views": lambda x, w: nf.exp(((x + w[0]) @ w)[:, 1:, None] @ w[:1]),
    "vector": lambda x, w: nf.sin(nf.sum(nf.tanh(x * w[0] @ w), 1)) * x[:, 0],
    "rows as columns": lambda x, w: nf.tanh((x * w[0] @ w)[:, 0] * x),
    "guarded": lambda x, w: nf.where(x > 0, nf.log(x), 0) * w[0] @ w,
    "recomputed": lambda x, w: nf.remat(lambda x: nf.tanh(nf.tanh(x @ w[:1]) @ w))(x),
    "mixing rows": lambda x, w: nf.tanh((x - nf.mean(x)) * w[0] @ w),
    "reversed rows": lambda x, w: nf.tanh((x * w[0] @ w)[::-1] * x),
    "on the right": lambda x, w: nf.tanh(nf.tanh(x @ x.T) @ x * w[0]),
    "stopped": lambda x, w: nf.tanh(nf.stop_gradient(x) * x * w[0] @ w),
}


@pytest.mark.parametrize("name", MODELS)
def test_both_ways_agree_to_the_second_order_and_for_the_weights(graph, rng, name):
    x, w = nf.placeholder("float64", (None, 1)), nf.Variable(rng.standard_normal((3, 3)))
    y = MODELS[name](x, w)

    def derivatives(mode):
        first = nf.gradients(y, [x], mode=mode)[0]
        second = nf.gradients(first, [x], mode=mode)[0]
        return first, second, *nf.gradients(second * first, [w])

    if name not in ("column", "joined", "views", "vector", "guarded", "recomputed", "stopped"):
        with pytest.raises(InvalidArgumentError, match="in forward mode"):
            derivatives("forward")
        return
    with nf.Session(graph) as session:
        both = [derivatives("forward"), derivatives("reverse")]
        found = session.run(both, {x: [[0.5], [-1], [0], [2]]})
    for actual, expected in zip(*found, strict=True):
        assert np.isfinite(actual).all()
        assert_close(actual, expected, ulps=4096)


@pytest.mark.parametrize(
    ("layer", "across_rows"),
    [
        (nf.nn.gelu, None),
        (nf.identity, None),
        (lambda h: normalize(h, 1e-5, True), None),
        (nf.nn.softmax, lambda h: nf.nn.softmax(h, axis=0)),
        (nf.nn.log_softmax, lambda h: nf.nn.log_softmax(h, axis=-2)),
        (lambda h: nf.cumsum(h, 1), lambda h: nf.cumsum(h, 0)),
        (lambda h: h[:, [2, 0, 0]], lambda h: h[[1, 0]]),
        (lambda h: h.at[:, 1].set(h[:, 0]).at[:, [0, 0]].add(h[:, 1:]), lambda h: h.at[0].set(1)),
        (lambda h: nf.pad(h, [(0, 0), (1, 2)]), lambda h: nf.pad(h, 1)),
        (lambda h: nf.gradients(h[:, 0] * h[:, 1], [h])[0], None),
    ],
)
def test_ops_along_the_other_axes(graph, layer, across_rows):
    x = nf.placeholder("float64", (None, 1))
    h = nf.sin(x * np.arange(1.0, 4))
    found = []
    for mode in "forward", "reverse":
        y = nf.exp(layer(h) * x)
        for _ in range(3):
            found.append(y := nf.gradients(y, [x], mode=mode)[0])
    values = evaluate(found, {x: np.array([[0.5], [-1]])})
    np.testing.assert_allclose(values[:3], values[3:], 1e-9)
    if across_rows:
        with pytest.raises(InvalidArgumentError, match="in forward mode"):
            nf.gradients(across_rows(h), [x], mode="forward")


def test_each_order_adds_one_product_to_a_layer_and_two_to_its_gradient(graph):
    x, dense = nf.random.uniform((8, 1)), nf.nn.Dense
    u = nf.nn.Sequential(dense(4), nf.tanh, dense(4), nf.tanh)(x)
    [curvature] = nf.gradients(nf.gradients(u, [x], mode="forward")[0], [x], mode="forward")
    calls = calls_of(plan_for(nf.optimizers.SGD(1).minimize(nf.sum(curvature))))
    assert sum(call.kind is Kind.MATMUL and 1 not in call.node.shape for call in calls) == 9
