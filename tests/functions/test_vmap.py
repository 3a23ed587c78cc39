"""`nf.vmap`, `nf.jacobian` and `nf.hessian`. `test_batching_rules.py` has each op under a vmap."""

import pickle

import numpy as np
import pytest
from support import assert_identical, compute, evaluate

import numflow as nf
from numflow import nn
from numflow.errors import InvalidArgumentError

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((3, 4)), RANDOM.standard_normal((4, 4)) / 2
SEQUENCES = RANDOM.standard_normal((3, 5, 4))


def assert_all_close(actual, expected, tolerance=1e-9):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, tolerance, tolerance, strict=True)


def against_a_loop(f, in_axes, *arrays):
    """Compares the values of a vmap with a loop's, and the gradients outside and inside it."""
    with nf.Graph() as graph:
        shapes = [
            x.shape if axis is None else (None, *x.shape[1:])
            for x, axis in zip(arrays, in_axes, strict=True)
        ]
        xs = [nf.placeholder(x.dtype, shape) for x, shape in zip(arrays, shapes, strict=True)]
        floats = tuple(i for i, x in enumerate(xs) if x.dtype.kind == "f")

        def both(*row):
            return f(*row), *nf.grad(lambda *own: nf.sum(nf.sin(f(*own))), floats)(*row)

        y, *inside = nf.vmap(both, in_axes)(*xs)
        outside = nf.gradients(nf.sum(nf.sin(y)), [xs[i] for i in floats])
    with nf.Session(graph) as session:
        actual = session.run([y, *inside, *outside], dict(zip(xs, arrays, strict=True)))
    one, pairs = nf.function(both), list(zip(arrays, in_axes, strict=True))
    rows = [one(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(len(actual[0]))]
    y, *inside = map(np.stack, zip(*rows, strict=True))
    outside = [d.sum(0) if in_axes[i] is None else d for i, d in zip(floats, inside, strict=True)]
    assert_all_close(actual, [y, *inside, *outside])


def test_axes_nest_as_arguments_and_results_do():
    def f(parts, scale, *, shift):
        return {"sum": parts["a"] + parts["b"] + shift, "rest": (scale * 2, parts["a"], 1.0)}

    mapped = nf.vmap(f, ({"b": None, "a": -1}, None), {"rest": (None, 0, 0), "sum": 1})
    result = mapped({"a": X, "b": X[:, 0]}, 2.0, shift=X[:, 1])
    expected = [X + X[:, :1] + X[:, 1:2], np.float64(4), X.T, np.ones(4, "float32")]
    assert_all_close([result["sum"], *result["rest"]], expected)


def test_vmaps_nest_and_pickle():
    table = nf.vmap(nf.vmap(nf.sum, 1), 0, 1)
    assert_all_close([pickle.loads(pickle.dumps(table))(SEQUENCES)], [SEQUENCES.sum(1).T])
    outer = nf.vmap(lambda a: nf.vmap(lambda b: a @ b)(W))
    assert_all_close([outer(X)], [X @ W.T])


def test_a_vmap_runs_inside_a_scan():
    def f(xs):
        return nf.scan(lambda c, x: (nf.vmap(lambda a, b: a * nf.sum(b))(c, x), None), X, xs)[0]

    xs = SEQUENCES.swapaxes(0, 1)
    assert_all_close([compute(f, xs)], [X * xs.sum(2, keepdims=True).prod(0)])


def test_a_branch_that_an_example_does_not_take_leaves_no_trace():
    def f(x, i, w):
        def guarded():
            return nf.after(nf.check(x[0] > 0, "negative"), nf.log(x[0]) * x @ w * x[i])

        return nf.cond(x[0] > 0, guarded, lambda: nf.sqrt(-x[0]) * x @ w)

    xs = X * np.sign(X[:, :1]) * [[-1], [1], [-1]]
    against_a_loop(f, (0, 0, None), xs, np.array([99, 1, 99]), W)


def series(x, count, w):
    """Each step is valid only for an example that has not stopped."""

    def body(state):
        i, total = state
        total = nf.tanh(total @ w) * nf.log((count - i).astype("float64") + 0.5) + x[i]
        return i + 1, nf.cond(total[0] > 0, lambda: total * nf.sqrt(total[0]), lambda: total)

    return nf.while_loop(lambda state: state[0] < count, body, (np.int64(0), x[0]), max_steps=5)[1]


def test_examples_leave_a_while_loop_at_their_own_steps():
    against_a_loop(series, (0, 0, None), SEQUENCES, np.array([0, 5, 2]), W)


def test_a_shared_predicate_runs_only_its_branch(graph):
    taken = nf.placeholder("bool", [])
    y = nf.vmap(lambda x: nf.cond(taken, lambda: x[nf.constant(9)], lambda: nf.sum(x)))
    with nf.Session(graph) as session:
        assert_all_close([session.run(y(nf.constant(X)), {taken: False})], [X.sum(1)])


def test_a_custom_gradient_applies_to_each_example():
    @nf.custom_gradient
    def clipped(x, w):
        y = x * w
        return y, lambda dy: (dy * y, dy / nf.sqrt(nf.sum(dy * dy)))

    against_a_loop(clipped, (0, 0), X, X[:, 0])
    against_a_loop(clipped, (0, None), X, W[0])


def test_a_custom_op_runs_for_one_example_after_another():
    @nf.custom_op(shape=lambda x: x, gradient=lambda dy, y, x: dy[::-1])
    def backwards(x, out):
        for i in range(len(x)):
            out[i] = x[len(x) - 1 - i]

    against_a_loop(lambda x: backwards(x) * x, (0,), X)


def test_a_check_holds_for_every_example_and_sizes_must_agree(graph):
    a, b = nf.placeholder("float64", [None, 4]), nf.placeholder("int64", [None])
    y = nf.vmap(lambda x, i: nf.after(nf.check(i != 2, "two"), x[i]))(a, b)
    with nf.Session(graph) as session:
        assert_identical([session.run(y, {a: X, b: [0, -1, 1]})], [X[range(3), [0, -1, 1]]])
        assert session.run(y, {a: X[:0], b: np.zeros(0, int)}).shape == (0,)
        for indices, message in ([0, 2, 1], "two"), ([4, 0, 0], "index 4"), ([0], "1 != 3"):
            with pytest.raises(InvalidArgumentError, match=message):
                session.run(y, {a: X, b: indices})


def test_each_example_draws_its_own_numbers(graph):
    shared, data = nf.random.uniform([]), nf.data.Dataset(X).repeat().batch(3)

    def f(_):
        steps = nf.scan(lambda c, _: (c, nf.random.uniform([2])), None, length=2)[1]
        return steps, shared, data.next()

    steps, same, batch = nf.vmap(nf.vmap(f))(X)
    with nf.Session(graph) as session:
        first, second = session.run([steps, same, batch]), session.run(steps)
    assert len(np.unique([first[0], second])) == 2 * X.size * 4
    assert len(np.unique(first[1])) == 1
    assert (first[2] == X).all()


def test_the_gradients_of_a_network_for_each_example_equal_a_loop():
    """The NumPy references run it, so it compiles nothing."""
    with nf.Graph(dtype="float64"):
        layers = nn.Conv2D(3, 3, padding="same"), nn.relu, nn.MaxPool2D(2), nn.Conv2D(2, 2)
        model = nn.Sequential(
            nn.Embedding(5, 2), *layers, nn.Flatten(), nn.LayerNorm(), nn.Dense(3)
        )
        ids, labels = nf.constant(RANDOM.integers(0, 5, (4, 6, 6))), nf.constant([0, 2, 1, 0])
        nf.vmap(lambda x: model(x[None]))(ids)  # A layer may be built inside.

        def loss(weights, x, label):
            return nn.softmax_cross_entropy(model.with_weights(weights)(x[None])[0], label)

        batched = nf.vmap(nf.grad(loss), (None, 0, 0))(model.variables, ids, labels)
        rows = [nf.grad(loss)(model.variables, ids[i], labels[i]) for i in range(4)]
        looped = [nf.stack(slopes) for slopes in zip(*rows, strict=True)]
    values = {v: RANDOM.standard_normal(v.shape) for v in model.variables}
    assert_all_close(evaluate(batched, values), evaluate(looped, values))


def test_a_shared_embedding_keeps_its_sparse_gradient(graph):
    table = nn.Embedding(9, 2, sparse=True)
    loss = nf.sum(nf.vmap(table)(nf.constant([[1, 2], [2, 5]])))
    [(gradient, _)] = nf.optimizers.SGD(0.1).compute_gradients(loss)
    assert isinstance(gradient, nf.IndexedSlices)


def test_what_a_vmap_cannot_do_is_refused(graph):
    x, total, kept = nf.constant(SEQUENCES), nf.Variable(np.float64(0)), []
    for call, message in [
        (lambda: nf.vmap(nf.add)(x, X.T), r"same size .* not \[3, 4\]"),
        (lambda: nf.vmap(nf.add)(x, 1), "cannot map over axis 0 of int"),
        (lambda: nf.vmap(nf.sin, 3)(x), r"axis 3 of float64\[3, 5, 4\]"),
        (lambda: nf.vmap(nf.sin, None)(x), "needs a positional argument to map over"),
        (lambda: nf.vmap(nf.sin, (0, 0))(x), r"in_axes \(0, 0\), which do not match"),
        (lambda: nf.vmap(nf.sin, 0.5), "must hold integers and None"),
        (lambda: nf.vmap(nf.sin, 0, None)(x), "differs by example"),
        (lambda: nf.vmap(nf.sin, 0, 3)(x), "along axis 3"),
        (lambda: nf.vmap(lambda row: total.assign_add(nf.sum(row)))(x), "differs between"),
        (lambda: nf.vmap(nn.BatchNorm())(x, training=True), "another update for each example"),
        (lambda: nf.jacobian(nf.argmax)(x), r"needs floats as its results, not int64\[\]"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    nf.vmap(lambda row: kept.append(row * 2))(x)
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError, match="used outside"):
        session.run(kept)


def test_jacobians_nest_as_results_and_then_as_arguments():
    def f(x, parts):
        return {"y": nf.tanh(x @ parts["w"]), "total": nf.sum(x)}

    found = nf.jacobian(f, (0, 1))(X[0], {"w": W, "unused": X})
    slopes = 1 - np.tanh(X[0] @ W) ** 2
    (by_x, by_parts), (total_by_x, _) = found["y"], found["total"]
    by_w = np.einsum("i,j,ik->ijk", slopes, X[0], np.eye(4))
    assert_all_close(
        [by_x, by_parts["w"], by_parts["unused"], total_by_x],
        [slopes[:, None] * W.T, by_w, np.zeros((4, 3, 4)), np.ones(4)],
    )


def test_a_hessian_is_the_second_derivatives():
    with nf.Graph():
        found = nf.hessian(lambda x: x @ W @ x)(nf.constant(X[0]))
    assert_all_close(evaluate([found], {}), [W + W.T])


def test_all_rows_of_a_jacobian_see_one_draw():
    rows = nf.jacobian(lambda x: nf.stack([x, x]) * nf.random.uniform([], dtype="float64"))(X[0, 0])
    assert rows[0] == rows[1]
