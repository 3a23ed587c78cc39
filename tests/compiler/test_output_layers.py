"""A wide output layer is computed with its cross-entropy, in blocks of rows."""

import numpy as np
import pytest

import numflow as nf
from numflow.compiler.passes import output_layers

WIDTH, CLASSES = 12, output_layers.MIN_CLASSES + 37


def calls(session, fetches):
    """The first words of the plan's calls that have large results."""
    lines = session.explain(fetches).split("\nkernel 1")[0].splitlines()
    heads = [line.split()[0] for line in lines if line.startswith("    ") and line[4] != " "]
    return heads.count("output_layer"), heads.count("matmul")


def expected(h, w, bias, labels, dy):
    h, labels, dy = h.reshape(-1, WIDTH).astype("f8"), labels.ravel(), dy.ravel()
    logits = h @ w + bias
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    gradient = dy[:, None] * (np.exp(logs) - (labels[:, None] == np.arange(CLASSES)))
    return -logs[np.arange(len(h)), labels], gradient @ w.T, h.T @ gradient, gradient.sum(0)


class Model:
    def __init__(self, dtype="float32", rank=2, tied=False, flat=False, finish=nf.sum):
        random = np.random.default_rng(0)
        self.w, self.bias = (
            random.normal(size=x).astype(dtype) for x in [(WIDTH, CLASSES), CLASSES]
        )
        with nf.Graph() as self.graph:
            self.h = nf.placeholder(dtype, [None] * (rank - 1) + [WIDTH])
            self.labels = nf.placeholder("int32", [None] * (rank - 1))
            self.dy = nf.placeholder(dtype, [None] * (rank - 1))
            w, bias = nf.Variable(self.w.T.copy() if tied else self.w), nf.Variable(self.bias)
            self.logits = self.h @ (w.T if tied else w) + bias
            rows = [self.logits, self.labels, self.dy]
            if flat:
                rows = [nf.reshape(x, (-1, *x.shape[rank - 1 :])) for x in rows]
            self.losses = nf.nn.softmax_cross_entropy(*rows[:2])
            self.loss = finish(self.losses * rows[2])
            self.gradients = nf.gradients(self.loss, [self.h, w, bias])

    def feeds(self, *shape):
        random = np.random.default_rng(1)
        h = random.normal(size=(*shape, WIDTH)).astype(self.h.dtype)
        dy = (random.random(shape) * (random.random(shape) < 0.8)).astype(h.dtype)
        return {self.h: h, self.labels: random.integers(0, CLASSES, shape), self.dy: dy}


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, [1100]),
        ({"rank": 3, "tied": True, "flat": True}, [11, 101]),
        ({"rank": 3, "dtype": "float64"}, [3, 7]),
    ],
)
def test_results_are_right_and_the_same_for_any_fetches_and_threads(options, shape):
    model = Model(**options)
    feeds, fetches = model.feeds(*shape), [model.losses, *model.gradients]
    with nf.Session(model.graph, threads=1) as session:
        assert calls(session, [model.loss, *model.gradients]) == (1, 0)
        assert calls(session, [model.logits, *fetches]) == (1, 1)
        found = session.run(fetches, feeds)
        alone = [session.run(x, feeds) for x in fetches]
        with_logits = session.run([*fetches, model.logits], feeds)[:-1]
    with nf.Session(model.graph, threads=3) as session:
        threaded = session.run(fetches, feeds)
    for other in alone, with_logits, threaded:
        assert [x.tobytes() for x in other] == [x.tobytes() for x in found]
    h, labels, dy = feeds.values()
    found[2] = found[2].T if options.get("tied") else found[2]
    tolerance = 200 * np.finfo(h.dtype).eps
    for x, wanted in zip(found, expected(h, model.w, model.bias, labels, dy), strict=True):
        np.testing.assert_allclose(x.ravel(), wanted.ravel(), atol=tolerance * abs(wanted).max())


def test_a_gradient_that_needs_the_loss_follows_it():
    model = Model(finish=lambda x: nf.square(nf.sum(x)))
    feeds = model.feeds(40)
    with nf.Session(model.graph) as session:
        assert calls(session, model.gradients) == (2, 0)
        losses, d_w = session.run([model.losses, model.gradients[1]], feeds)
    h, labels, dy = feeds.values()
    wanted = expected(h, model.w, model.bias, labels, 2 * (losses @ dy) * dy)[2]
    np.testing.assert_allclose(d_w, wanted, atol=1e-4 * abs(wanted).max())


def test_special_rows_follow_the_rules_for_fed_logits():
    model = Model()
    feeds, fetches = model.feeds(4), [model.losses, model.gradients[2]]
    feeds[model.h][1], feeds[model.dy][:] = np.nan, [1, 0, 1, 1]
    with nf.Session(model.graph) as session:
        for masked in slice(0), slice(100, None), slice(None):
            model.bias[masked] = -np.inf
            session.set({model.graph.variables[-1]: model.bias})
            fed = feeds | {model.logits: session.run(model.logits, feeds)}
            for x, wanted in zip(*(session.run(fetches, x) for x in (feeds, fed)), strict=True):
                np.testing.assert_allclose(x, wanted, rtol=1e-4, atol=1e-7)
        assert not any(x.any() for x in session.run(model.gradients, model.feeds(0)))
        feeds[model.labels][2] = CLASSES
        with pytest.raises(nf.errors.InvalidArgumentError, match=f"the label {CLASSES}, which"):
            session.run(model.gradients[0], feeds)
