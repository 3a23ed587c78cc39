"""`cond` and `while_loop`, against Python's own control flow, on the CPU and on CUDA."""

import itertools
import os
import signal
import threading

import gpus
import numpy as np
import pytest
from support import (
    assert_close,
    assert_identical,
    calls_of,
    evaluate,
    plan_for,
    run_poisoned,
)

import numflow as nf
from numflow.backends.cuda.codegen import jobs
from numflow.errors import DeadlineExceededError, InvalidArgumentError
from numflow.graph.op import Kind


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with gpus.using("gpu" if gpus.HAS_DRIVER else "simulator"):
            yield "cuda"


def run(session, fetches, feeds):
    on_cpu = session._engine.device_name == "cpu"
    return (run_poisoned if on_cpu else gpus.run_poisoned)(session, fetches, feeds)


class Unrolled:
    """Control flow that Python decides, for which the counters must be Python's numbers."""

    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)

    def while_loop(test, body, state, max_steps):
        for _ in range(max_steps):
            state = body(state) if test(state) else state
        return state

    def scan(step, carry, length):
        for _ in range(length):
            carry, _ = step(carry, None)
        return carry, None


def branches(flow, n, h, w):
    both = flow.cond(
        n > 1,
        lambda x: {"a": nf.tanh(x @ w), "b": h, "c": h, "d": x * 2},
        lambda x: {"d": h, "c": h * h, "b": x, "a": nf.sin(x)},
        h + 1,
    )
    return both["a"] * both["b"] + both["c"] * both["d"]


def loop_of_branches(flow, n, h, w):
    def body(state):
        i, a, b = state
        return i + 1, flow.cond(i % 2 == 0, lambda: nf.tanh(b @ w), lambda: b * h), a

    _, a, b = flow.while_loop(lambda state: state[0] < n, body, (0, h, h * h), max_steps=4)
    return a * b


def nested(flow, n, h, w):
    """For tests/slow/test_compositions.py."""

    def step(carry, _):
        k, x = carry

        def repeat():
            body = lambda state: (state[0] + 1, nf.tanh(state[1] @ w))  # noqa: E731
            y = flow.while_loop(lambda state: state[0] < n, body, (k, x), max_steps=3)[1]
            return flow.scan(lambda c, _: (c * h, None), y, length=2)[0]

        return (k + 1, flow.cond(k < n, repeat, lambda: x + h)), None

    return flow.scan(step, (0, h), length=2)[0][1]


@pytest.mark.parametrize("model", [branches, loop_of_branches])
def test_values_and_two_gradients_are_those_of_pythons_control_flow(graph, rng, device, model):
    n = nf.placeholder("int64", ())
    h, w = nf.placeholder("float64", (None, 2)), nf.placeholder("float64", (2, 2))
    feeds = {h: rng.standard_normal((3, 2)), w: rng.standard_normal((2, 2))}

    def results(y):
        found = [y]
        for _ in range(2 if device == "cpu" else 1):
            total = sum(nf.sum(nf.sin(x)) for x in found[-2:]) + nf.sum(w * w)
            found += nf.gradients(total, [h, w])
        return found

    native = results(model(nf, n, h, w))
    with nf.Session(graph, device=device) as session:
        for count in (0, 1, 3, 9) if device == "cpu" else (0, 2):
            expected = evaluate(results(model(Unrolled, count, h, w)), feeds)
            for pair in zip(run(session, native, feeds | {n: count}), expected, strict=True):
                np.testing.assert_allclose(*pair, 1e-9, 1e-12)


def test_work_that_is_not_reached_has_no_effect_on_values_or_gradients(graph, device):
    x, k = nf.placeholder("float32", (None,)), nf.placeholder("int64", ())
    w = nf.Variable(np.ones((2, 2), "float32"))

    def harmful(*_):
        """None of this depends on an operand or a carry."""
        checks = nf.check(False, "always"), nf.check(k < 0, "positive")
        return nf.after(checks, nf.sum(nf.sqrt(-w) @ nf.linalg.cholesky(-w)) + x[k] + x[7])

    def outer(_):
        return nf.cond(k > 0, harmful, harmful)

    ys = [nf.cond(k < 0, harmful, lambda: nf.sum(x)), nf.cond(k > 0, lambda: 1, harmful)]
    ys += [nf.while_loop(lambda v: v < 0, f, nf.sum(w), max_steps=3) for f in (harmful, outer)]
    size = nf.shape(x)[0]
    last = nf.while_loop(
        lambda s: s[0] < size, lambda s: (s[0] + 1, s[1] * x[s[0]]), (0, 1.0), max_steps=9
    )
    total = sum(ys) + last[1]
    with nf.Session(graph, device=device) as session:
        found = run(session, [total, *nf.gradients(total, [x, w])], {x: [2, 3], k: 5})
        assert [y.tolist() for y in found] == [20, [4, 3], [[2, 2], [2, 2]]]
        with pytest.raises(InvalidArgumentError, match=r"always|index 7|positive definite"):
            session.run(ys[0], {x: [2, 3], k: -1}, targets=w.assign(w + 1))
        assert session.get(w).sum() == 4


def test_a_failed_check_ends_a_loop_that_would_not_end(graph, device):
    table = nf.constant([1, 2, 9])
    end = nf.while_loop(lambda i: i >= 0, lambda i: table[i], 0)
    session = nf.Session(graph, device=device)
    with session, pytest.raises(InvalidArgumentError, match="index 9"):
        session.run(end)


def test_a_loop_stops_at_max_steps_and_needs_it_for_a_gradient(graph):
    x = nf.placeholder("float32", ())
    ends = [
        nf.while_loop(lambda v: v < 99, lambda v: 2 * v, x, max_steps=n) for n in (0, 1, 3, None)
    ]
    with pytest.raises(InvalidArgumentError, match="only if it is given max_steps"):
        nf.gradients(ends[-1], x)
    slopes = [nf.gradients(y, x)[0] for y in ends[:-1]]
    with nf.Session(graph) as session:
        assert session.run([ends, slopes], {x: 1}) == [[1, 2, 8, 128], [1, 2, 8]]


def interrupt_at_download(session, number, monkeypatch):
    real, count = session._engine.device.download, itertools.count()

    def download(*arguments):
        if next(count) == number:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(session._engine.device, "download", download)


@pytest.mark.parametrize("how", ["timeout", "ctrl-c"])
def test_an_endless_loop_gives_way_and_changes_nothing(graph, device, how, monkeypatch):
    v, goal = nf.Variable(np.int64(0)), nf.placeholder("int64", ())
    end = nf.while_loop(lambda i: i != goal, lambda i: i + 1, v)
    train = nf.group(v.assign(end), graph.global_step.assign_add(1))
    with nf.Session(graph, device=device) as session:
        session.run(train, {goal: 3})
        if how == "timeout":
            with pytest.raises(DeadlineExceededError, match=r"while_loop.* 0\.05 s"):
                session.run(train, {goal: -1}, options=nf.RunOptions(timeout_in_ms=50))
        else:
            if device == "cpu":
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            else:  # A signal within the stand-in's Python would be lost.
                interrupt_at_download(session, 20, monkeypatch)
            with pytest.raises(KeyboardInterrupt):
                session.loop(train, 5, {goal: -1})
        assert session.get([v, graph.global_step]) == [3, 1]
        assert session.loop(train, 3, {goal: 5}) == 3
        assert session.get([v, graph.global_step]) == [5, 4]


def test_random_ops_draw_afresh_and_the_gradient_sees_the_same_draws(graph):
    x = nf.placeholder("float32", (4,))

    def body(state):
        i, y = state
        noise = nf.cond(i >= 0, lambda: nf.random.uniform(()), lambda: 0)
        return i + 1, y.at[i].set(y[i] * noise)

    _, y = nf.while_loop(lambda state: state[0] < 4, body, (0, x), max_steps=6)
    with nf.Session(graph) as session:
        draws, slopes = session.run([y, *nf.gradients(y, x)], {x: np.ones(4)})
        assert len({*draws, *session.run(y, {x: np.ones(4)})}) == 8
        assert_identical(draws, slopes)


def test_a_large_state_is_updated_in_place_even_through_a_branch_and_an_inner_loop(graph, device):
    first, n = nf.placeholder("float32", (2, 6, 3)), nf.placeholder("int64", ())

    def put(state):
        i, cache = state
        new = lambda: cache.at[:, i].set(cache[:, i - 1] + 1)  # noqa: E731
        return i + 1, nf.cond(i != 3, new, lambda: cache)

    def two(state):
        return nf.while_loop(lambda _: True, put, state, max_steps=2)

    _, last = nf.while_loop(lambda state: state[0] < n, two, (1, first))
    plan = plan_for(fetches=[last], feeds=[first, n])
    whole = [c for c in calls_of(plan) if c.kind is Kind.MAP and c.outputs[0].shape == first.shape]
    assert [c.operands[0].op.name for c in whole] == ["placeholder"]
    with nf.Session(graph, device=device) as session:
        found = run(session, last, {first: np.zeros(first.shape), n: 5})
    assert found[1, :, 2].tolist() == [0, 1, 2, 0, 1, 0]


def test_states_that_start_equal_or_trade_places_stay_apart(graph, device):
    x = nf.placeholder("float32", (3,))
    y = x + 1
    step = lambda s: (s[0] + 1, s[2], s[1].at[0].add(s[2][1]), s[3])  # noqa: E731
    found = nf.while_loop(lambda s: s[0] < 3, step, (0, y, y, y))
    with nf.Session(graph, device=device) as session:
        results = run(session, [*found[1:], y], {x: [0, 1, 2]})
    assert [r.tolist() for r in results] == [[3, 2, 3], [5, 2, 3], [1, 2, 3], [1, 2, 3]]


def test_a_large_product_is_added_to_a_state(graph, device, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)
    x = nf.placeholder("float32", (2, 2))
    total = nf.while_loop(lambda _: True, lambda total: total + x @ x, x, max_steps=2)
    with nf.Session(graph, device=device) as session:
        assert (run(session, total, {x: np.ones((2, 2))}) == 5).all()


def test_layers_train_in_a_branch_and_statistics_follow_only_the_runs_that_take_it(graph, rng):
    data = rng.standard_normal((16, 4)).astype("float32") + 3
    x = nf.data.Dataset(data).repeat().batch(16).next()
    norm, dense, is_even = nf.nn.BatchNorm(momentum=0.5), nf.nn.Dense(4), graph.global_step % 2 == 0
    block = lambda x: dense(norm(x, training=True))  # noqa: E731
    y = nf.cond(is_even, lambda x: nf.cond(True, block, nf.sin, x), lambda x: x, x)
    train = nf.optimizers.SGD(0.1).minimize(nf.mean(y * y))
    with nf.Session(graph) as session:
        session.run(train)
        first = session.get(dense.variables)
        session.run(train)
        assert_identical(session.get(dense.variables), first)
        session.loop(train, 2)
        assert not np.array_equal(session.get(dense.variables)[0], first[0])
        assert_close(session.get(norm.mean), 0.75 * data.mean(0))


def test_a_branch_chooses_the_rate_of_accumulated_updates(graph, device):
    w = nf.Variable(0.0)
    rate = lambda step: nf.cond(step < 1, lambda: 1.0, lambda: 10.0)  # noqa: E731
    train = nf.optimizers.Accumulate(nf.optimizers.SGD(rate), 2).minimize(-w)
    with nf.Session(graph, device=device) as session:
        assert session.loop(train, 3) == 3
        assert session.get(w) == 21


def test_explain_and_a_trace_show_the_stages_and_only_the_branch_that_ran(graph, device):
    x = nf.placeholder("float32", ())
    y = nf.while_loop(lambda v: v < 9, lambda v: nf.cond(v > 0, nf.exp, nf.cos, v), x, name="end")
    with nf.Session(graph, device=device) as session:
        text = session.explain(y, feeds=[x])
        assert "again and again, while t" in text
        assert text.count("a branch, if t") == 2
        options, metadata = nf.RunOptions(trace_level="FULL_TRACE"), nf.RunMetadata()
        assert session.run("end", {x: 1}, options=options, run_metadata=metadata) > 9
    labels = " ".join(s.timeline_label for d in metadata.step_stats.dev_stats for s in d.node_stats)
    assert "exp" in labels
    assert "cos" not in labels
    assert "gradients" not in labels


def test_a_tensor_of_a_branch_cannot_be_fed_and_one_of_a_loop_cannot_be_fetched(graph):
    x, kept = nf.placeholder("float32", ()), []
    keep = lambda v: kept.append(v + 1) or kept[-1] * 2  # noqa: E731
    y = nf.cond(x > 0, keep, nf.sin, x) + nf.while_loop(lambda v: v < 0, keep, x)
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="cannot be fed"):
            session.run(y, {x: 1, kept[0]: 5})
        with pytest.raises(InvalidArgumentError, match="at each step of a loop"):
            session.run(kept[1], {x: 1})


def norm(x):
    return nf.nn.BatchNorm()(x[None], training=True)[0]


def norm_in_a_loop(x, v):
    return nf.while_loop(lambda h: True, lambda h: nf.cond(h[0] > 0, norm, nf.sin, x), x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, v: nf.cond(x > 0, nf.sin, nf.cos, x), r"one boolean, not bool\[3\]; see nf.any"),
        (lambda x, v: nf.cond(v, nf.sin, nf.cos, x), r"one boolean, not float32\[\]"),
        (lambda x, v: nf.cond(True, x, x), "needs a function"),
        (lambda x, v: nf.cond(True, lambda: x, lambda: v), r"give float32\[3\] and float32\[\]"),
        (lambda x, v: nf.cond(True, lambda: (x, x), lambda: x), "must agree"),
        (lambda x, v: nf.cond(True, lambda: v.assign(1), lambda: v), "in a branch of a cond"),
        (lambda x, v: nf.cond(True, lambda: nf.check(False, ""), lambda: None), "is an operation"),
        (lambda x, v: nf.while_loop(lambda s: None, nf.sin, x), "its test must be one boolean"),
        (lambda x, v: nf.while_loop(lambda s: s < 1, lambda s: s + 0.5, 0), "turns int64.. into f"),
        (lambda x, v: nf.while_loop(lambda s: s < 1, v.assign_add, v), "in a while_loop"),
        (lambda x, v: nf.while_loop(lambda s: s < 1, nf.sin, v, max_steps=-1), "max_steps"),
        (norm_in_a_loop, "cannot update statistics in a loop"),
        (lambda x, v: nf.while_loop(lambda h: True, lambda h: norm(x), x), "cannot update stat"),
    ],
)
def test_a_bad_use_is_refused_where_it_is_built(graph, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build(nf.placeholder("float32", (3,)), nf.Variable(0.0))
