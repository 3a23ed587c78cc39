"""Scans against the same steps unrolled."""

import math

import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, plan_for, run_poisoned, state_of

import numflow as nf
from numflow import _nest
from numflow.compiler.plan import Stage
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node, contents, operands
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors


def unrolled(step, carry, xs=None, *, length=None, reverse=False):
    length = length or _nest.leaves(xs)[0].shape[0]
    ys = [None] * length
    for t in range(length)[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, _nest.map_leaves(lambda x, t=t: x[t], xs))
    columns = zip(*map(_nest.leaves, ys), strict=True)
    return carry, _nest.refill(ys[0], (nf.concatenate([y[None] for y in c]) for c in columns))


def recurrence(scan, h, xs, w, reverse=False):
    def step(carry, x):
        new = nf.tanh(carry["h"] @ w + x)
        return {"n": carry["n"] + 1, "h": new}, (new * carry["n"].astype(h.dtype), carry["h"])

    carry, ys = scan(step, {"h": h, "n": nf.constant(0)}, xs, reverse=reverse)
    return carry["h"], *ys


def swapping(scan, h, xs, w):
    """Carries that trade places, stay, are replaced by an outer tensor, or are transposed."""

    def step(carry, x):
        a, b, same, _, square = carry
        return (b, a * x, same, outer, square.T), (outer, same * a)

    outer = h * 2
    carry, ys = scan(step, (h, xs[0], h, h, w), xs)
    return *carry, *ys


def nested(scan, h, xs, w):
    def step(carry, x):
        inner, ys = scan(lambda c, _: (nf.tanh(c @ w + x), c), carry, length=2)
        return inner, ys[1]

    return scan(step, h, xs)


def gradient_inside(scan, h, xs, w):
    def step(q, x):
        q = nf.identity(q)
        return q - nf.gradients(nf.tanh(q @ w), [q])[0] * x, None

    return scan(step, h, xs)[:1]


def with_a_rule(scan, h, xs, w):
    def step(carry, x):
        halved = nf.custom_gradient(lambda a: (a * 2, lambda dy: dy * x))
        return nf.tanh(halved(carry) @ w), None

    return scan(step, h, xs)[:1]


def with_inputs_and_biases(scan, h, xs, w):
    """A weight is used on both sides and with the input; sums over rows are stacked or carried."""
    bias, gain = w[0], w[1]

    def step(carry, x):
        new = nf.nn.sigmoid(x @ w + carry @ w + bias) * gain + (w @ carry.T).T
        return new, None

    return scan(step, h, xs)[:1]


def of_vectors(scan, h, xs, w):
    return scan(lambda v, x: (nf.tanh(w @ v + x @ w), v), h[0], xs[:, 0])


def backwards(scan, h, xs, w):
    return recurrence(scan, h, xs, w, reverse=True)


def results_of(model, scan, order, device="cpu", run=run_poisoned):
    random = np.random.default_rng(0)
    with nf.Graph() as graph:
        h, xs = nf.placeholder("float64", (None, 3)), nf.placeholder("float64", (3, None, 3))
        w = nf.Variable(random.standard_normal((3, 3)) / 2)
        found = ys = model(scan, h, xs, w)
        for _ in range(order):
            ys = nf.gradients(sum(nf.sum(y * y) for y in ys if y is not None), [h, xs, w])
            found = *found, *ys
    feeds = {h: random.standard_normal((2, 3)), xs: random.standard_normal((3, 2, 3))}
    with nf.Session(graph, device=device) as session:
        return run(session, [y for y in found if y is not None], feeds)


@pytest.mark.parametrize(
    ("model", "order"),
    [
        (recurrence, 2),
        (backwards, 1),
        (with_inputs_and_biases, 2),
        (of_vectors, 1),
        (swapping, 1),
        (nested, 2),
        (gradient_inside, 1),
        (with_a_rule, 2),
    ],
)
def test_values_and_gradients_are_those_of_the_unrolled_steps(model, order):
    expected = results_of(model, unrolled, order)
    for found, wanted in zip(results_of(model, nf.scan, order), expected, strict=True):
        assert_close(found, wanted, ulps=4096)


def test_the_plan_does_not_grow_with_the_length():
    def size(length):
        with nf.Graph():
            rate = nf.Variable(0.5)
            end, _ = nf.scan(lambda y, _: (y - rate * y / length, None), 1.0, length=length)
            return len(calls_of(plan_for(nf.optimizers.SGD(0.1).minimize(end))))

    assert size(3) == size(1_000_000)


def test_only_the_products_that_need_the_carry_are_in_the_loops(graph):
    xs, w, u = (nf.Variable(np.ones(shape, "float32")) for shape in ((5, 2, 3), (3, 4), (4, 4)))
    end, _ = nf.scan(lambda h, x: (nf.tanh(x @ w + h @ u), None), nf.zeros((2, 4)), xs)
    stages = plan_for(fetches=nf.gradients(end, [xs, w, u])).stages
    loops = [part for stage in stages for part in stage.body if isinstance(part, Stage)]
    assert [sum(call.kind is Kind.MATMUL for call in loop.calls()) for loop in loops] == [1, 1]


def test_moving_products_out_of_a_loop_stacks_nothing_far_larger_than_the_carry_or_xs(graph):
    w, v, u = (nf.Variable(np.ones(shape, "float32")) for shape in ((8, 8), (8, 1), (1, 8)))
    keys = nf.placeholder("float32", (None, 100, 8))

    def attend(h, _):
        return nf.mean(nf.tanh(keys + (h @ w)[:, None]) @ v * keys, 1), None

    def widest(step, xs=None, length=None, of=()):
        """The most elements for each step and row in any tensor that has all steps."""
        end, _ = nf.scan(step, keys[:, 0], xs, length=length)
        nodes = ancestors(nf.gradients(end, of) if of else [end], operands)
        return max(math.prod(x.shape[2:]) for x in nodes if x.shape[:2] == (length, None))

    assert widest(attend, length=7, of=[w, v]) == 8
    xs = nf.placeholder("float32", (7, None, 1))
    assert widest(lambda h, x: (nf.tanh(x @ u + h @ w), None), xs, 7) == 1


@pytest.mark.parametrize(("length", "products"), [(5, 1), (10**7, 2)])
def test_a_very_long_scan_sums_a_weights_gradient_step_by_step(graph, length, products):
    w = nf.Variable(np.ones((4, 4), "float32"))
    end, _ = nf.scan(lambda h, _: (nf.tanh(h @ w), None), nf.ones((2, 4)), length=length)
    stages = plan_for(fetches=nf.gradients(end, [w])).stages
    backward = [part for stage in stages for part in stage.body if isinstance(part, Stage)][-1]
    assert sum(call.kind is Kind.MATMUL for call in backward.calls()) == products


def test_an_ode_solver_and_its_sensitivity(graph):
    rate = nf.Variable(np.float64(0.7))
    end, _ = nf.scan(lambda y, _: (y - rate * y / 1e5, None), np.float64(1), length=100_000)
    with nf.Session(graph) as session:
        found = session.run([end, *nf.gradients(end, [rate])])
    assert found == pytest.approx([np.exp(-0.7), -np.exp(-0.7)], rel=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_length_may_be_known_only_at_run_time(graph, reverse):
    xs = nf.placeholder("float32", (None, None))
    zeros = nf.zeros(nf.shape(xs)[1:])
    total, sums = nf.scan(lambda c, x: (c + x, c + x), zeros, xs, reverse=reverse)
    [slope] = nf.gradients(sums, [xs])
    order = slice(None, None, -1 if reverse else 1)
    with nf.Session(graph) as session:
        for shape in (5, 2), (1, 1), (0, 3), (3, 0), (2, 70):
            x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
            counts = np.arange(len(x), 0, -1, "float32")[order, None] + 0 * x
            expected = x.sum(0), x[order].cumsum(0)[order], counts
            assert_identical(run_poisoned(session, [total, sums, slope], {xs: x}), expected)


def test_run_time_sizes_that_differ_fail_the_run(graph):
    a, b = nf.placeholder("float32", (None,)), nf.placeholder("float32", (None,))
    lengths, _ = nf.scan(lambda c, x: (c + x[0] * x[1], None), 0.0, (a, b))
    carries, _ = nf.scan(lambda c, _: (b, None), a, length=2)
    with nf.Session(graph) as session:
        for y in lengths, carries:
            with pytest.raises(InvalidArgumentError, match=r"1 != 3|3 != 1"):
                session.run(y, {a: np.ones(3), b: np.ones(1)})


def test_what_no_result_depends_on_has_no_gradient(graph):
    u, v = nf.Variable(1.0), nf.Variable(1.0)
    (a, _), _ = nf.scan(lambda c, _: ((c[0] * u, c[1] * v), None), (1.0, 1.0), length=2)
    assert [x is None for x in nf.gradients(a, [u, v])] == [False, True]


def test_random_ops_draw_afresh_at_each_step_and_the_gradient_sees_the_same_draws(graph):
    x, dense, dropout = nf.Variable(np.ones((8, 64), "float32")), nf.nn.Dense(2), nf.nn.Dropout(0.5)
    _, (ys, _) = nf.scan(lambda _, x: (None, (dropout(x, training=True), dense(x))), None, x)
    with nf.Session(graph) as session:
        found, slope = session.run([ys, *nf.gradients(ys, [x])])
        assert len({row.tobytes() for row in (*found, *session.run(ys))}) == 16
    assert_identical([slope], [found])


def test_a_check_or_a_bad_index_in_any_step_fails_the_run_and_changes_nothing(graph):
    indices, total = nf.placeholder("int64", (None,)), nf.Variable(0.0)

    def step(c, i):
        return nf.after(nf.check(i != 1, "One is {odd}"), c + nf.take([1.0, 2.0, 4.0], i)), None

    write = total.assign(nf.scan(step, total, indices)[0])
    with nf.Session(graph) as session:
        assert session.run(write, {indices: [0, 2]}) == 5
        for bad, message in (1, "One is {odd}"), (7, "index 7"):
            with pytest.raises(InvalidArgumentError, match=message):
                session.run(write, {indices: [0, bad, 2]})
        assert session.get(total) == 5


def test_a_tensor_of_the_step_cannot_be_used_outside(graph):
    inside = []
    end, _ = nf.scan(lambda c, _: (inside.append(c * 2) or inside[0], None), 1.0, length=2)
    with nf.Session(graph) as session:
        for attempt in (
            lambda: session.run(inside[0] + 1),
            lambda: session.run(end, {inside[0]: 1}),
            lambda: session.run(nf.group(nf.Variable(0.0).assign(inside[0]))),
            lambda: nf.gradients(end, inside),
        ):
            with pytest.raises(InvalidArgumentError, match="return it from the step"):
                attempt()


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda c, x: c, np.ones(2), r"must return \(carry, y\)"),
        (lambda c, x: (c + x, None), np.ones(2), r"turns float32\[\] into float64\[\]"),
        (lambda c, x: ((c, c), None), np.ones(2), r"into \(float32\[\], float32\[\]\)"),
        (lambda c, x: (nf.Variable(0.0).assign_add(1), x), np.ones(2), "cannot be in the step"),
        (lambda c, x: (c, x), (np.ones(2), np.ones(1)), r"lengths differ: \[1, 2\]"),
        (lambda c, x: (c, x), None, "needs xs or a length"),
        (lambda c, x: (c, x), 1.0, "no rows"),
        (None, np.ones(2), "must be a function"),
    ],
)
def test_a_bad_scan_is_refused_where_it_is_built(graph, step, xs, message):
    with pytest.raises(InvalidArgumentError, match=f"(?s){message}.*test_scan.py"):
        nf.scan(step, 0.0, xs)


def test_nodes_are_plain_data(graph):
    h, w = nf.constant(np.ones((2, 3))), nf.Variable(np.eye(3))
    nf.gradients(with_a_rule(nf.scan, h, nf.constant(np.ones((2, 2, 3))), w)[0], [w])
    values = _nest.leaves([dict(node.attrs) for node in contents(graph).nodes.values()])
    assert not any(callable(value) or isinstance(value, Node) for value in values)


def sequence_job(layer, optimizer):
    random = np.random.default_rng(0)
    features = random.standard_normal((200, 6, 4), np.float32)
    with nf.Graph(seed=0) as graph:
        data = nf.data.Dataset((features, features[:, 0, :1])).shuffle().repeat().batch(128)
        x, y = data.next()
        loss = nf.mean((nf.nn.Sequential(layer, nf.nn.Dense(1))(x) - y) ** 2)
        return graph, loss, optimizer.minimize(loss)


@pytest.mark.parametrize("layer", [nf.nn.GRU, nf.nn.LSTM])
def test_a_recurrent_layer_learns_to_remember_the_same_for_any_threads_and_fetches(layer):
    graph, loss, train = sequence_job(layer(64), nf.optimizers.Adam(0.02))
    with nf.Session(graph, threads=1) as one, nf.Session(graph, threads=2) as two:
        one.loop(train, 80)
        losses = [two.run([loss, train])[0] for _ in range(80)]
        assert_identical(state_of(one), state_of(two))
    assert losses[-1] < 0.1 < 0.5 < losses[0]


def test_a_scan_trains_under_accumulation():
    optimizer = nf.optimizers.Accumulate(nf.optimizers.Adam(0.02), 2)
    graph, loss, train = sequence_job(nf.nn.GRU(64), optimizer)
    with nf.Session(graph) as session:
        assert session.loop(train, 60) == 60
        assert session.run(loss) < 0.1


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_changes_nothing_and_a_state_carries_on(graph, rng, reverse):
    layer = nf.nn.LSTM(3, return_sequences=True, return_state=True, reverse=reverse)
    x, lengths = rng.standard_normal((2, 5, 4), np.float32), nf.placeholder("int64", (None,))
    padded, (h, _) = layer(x, lengths=lengths)
    parts = [x[:1, :1], x[:1, 1:3]][:: -1 if reverse else 1]
    _, (joined, _) = layer(parts[1], state=layer(parts[0])[1])
    with nf.Session(graph) as session:
        found = session.run([padded, h, joined, layer(x[:1, :3])[0]], {lengths: [3, 5]})
        with pytest.raises(InvalidArgumentError, match="A length must be"):
            session.run(h, {lengths: [3, 6]})
    assert_close(found[0][:1, :3], found[3])
    assert_close(found[1][:1], found[2])
    assert not found[0][0, 3:].any()
    roles = "weights", "recurrent_weights", "bias", "recurrent_bias"
    assert [v.name for v in layer.variables] == [f"lstm/{role}" for role in roles]


def test_a_custom_gradients_rule_draws_afresh_at_each_step(graph):
    @nf.custom_gradient
    def noisy(x):
        return x, lambda dy: dy * nf.random.uniform(())

    xs = nf.zeros(5)
    _, ys = nf.scan(lambda carry, x: (carry, noisy(x)), None, xs)
    with nf.Session(graph) as session:
        assert len(set(session.run(nf.gradients(ys, [xs])[0]))) == 5


def test_what_pads_a_recurrent_layers_rows_changes_no_gradient(graph):
    x, layer = nf.placeholder("float32", (2, 3, 1)), nf.nn.GRU(2)
    gradients = nf.gradients(layer(x, lengths=[3, 1]), layer.variables)
    with nf.Session(graph) as session:
        finite, nan = (
            session.run(gradients, {x: [[[1], [2], [3]], [[4], [pad], [pad]]]})
            for pad in (0, np.nan)
        )
    for expected, found in zip(finite, nan, strict=True):
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("cuts", "calls"), [((0, 2, 2, 5), 2), ((0, 3, 2, 5), 3), ((0, 2, 3, 5), 3)]
)
def test_the_gradients_of_gates_that_split_a_tensor_are_joined_without_adding(graph, cuts, calls):
    x = nf.placeholder("float32", (None, 5))
    [dx] = nf.gradients(nf.sum(x[:, cuts[2] : cuts[3]]) + nf.sum(x[:, cuts[0] : cuts[1]]), [x])
    assert len(calls_of(plan_for(fetches=[nf.swapaxes(dx.T, 0, 1)], feeds=[x]))) == calls
    with nf.Session(graph) as session:
        found = run_poisoned(session, dx, {x: np.ones((1, 5))})
    assert found.tolist() == [[(i < cuts[1]) + (i >= cuts[2]) for i in range(5)]]
