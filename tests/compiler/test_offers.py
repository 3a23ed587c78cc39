"""Composites that a device runs whole, and ops with several results."""

import numba
import numpy as np
import pytest
from support import calls_of

import numflow as nf
from numflow.backends.cpu.kernels import offered
from numflow.compiler.bind.binding import Binding
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.request import Request
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind, Op
from numflow.ops.stateful import state


@numba.njit
def sum_and_difference(a, b, total, difference):
    for i in range(len(a)):
        total[i], difference[i] = a[i] + b[i], a[i] - b[i]


@pytest.fixture
def butterfly():
    """The op `(a + b, a - b)`, with a kernel on the CPU for float64 alone."""
    op = Op(
        "butterfly",
        Kind.COMPOSITE,
        lambda a, b: (a, a),
        grad=lambda dy, y, i: -dy if i == y.attrs["result"] == 1 else dy,
        dtypes="T T -> T T, T: float",
        expand=lambda a, b: (a + b, a - b),
    )

    @offered.offer(op)
    def choose(node):
        return offered.Offer(sum_and_difference, node.ndim) if node.dtype == "float64" else None

    yield op
    del REGISTRY[op.name]


def plan_with(op, *targets, fetches=(), feeds=()):
    request = Request((*targets, *fetches)[0].graph, tuple(fetches), targets, tuple(feeds))
    return compile_plan(request, lambda node: node.op is op).plan


def whole_calls(plan):
    return [call for call in calls_of(plan) if call.kind is Kind.COMPOSITE]


@pytest.mark.parametrize("wanted", [[0], [1], [1, 0]])
def test_one_call_writes_every_result_from_dense_inputs(graph, butterfly, wanted):
    x = nf.placeholder("float64", [None, 3])
    results, again = (build.call_all(butterfly, x.T, nf.exp(x).T) for _ in range(2))
    plan = plan_with(butterfly, fetches=[results[i] * again[i] for i in wanted], feeds=[x])
    [call] = whole_calls(plan)
    assert [y.attrs["result"] for y in call.outputs] == [0, 1]
    assert call.node is call.outputs[0]
    assert all(y.dense for y in (*call.inputs, *call.outputs))
    [bound] = [c for c in Binding(plan, [(5, 3)]).stage.calls() if c.kind is Kind.COMPOSITE]
    assert len({view.place for view in (*bound.inputs, *bound.outputs)}) == 4


def test_without_an_offer_the_results_share_one_expansion(graph, butterfly):
    x = nf.placeholder("float64", [4])
    plan = plan_with(None, fetches=build.call_all(butterfly, x, x), feeds=[x])
    functions = [i.function for call in calls_of(plan) for i in call.formula.instructions]
    assert sorted(functions) == ["add", "subtract"]


@pytest.mark.parametrize("fetches_one", [False, True])
def test_the_call_is_skipped_only_if_the_users_of_all_its_results_are(
    graph, butterfly, fetches_one
):
    w, flag = nf.Variable(np.ones(4)), nf.placeholder("bool", [])
    total, difference = build.call_all(butterfly, w, w * w)
    update = state.write(state.ASSIGN, w, difference, when=flag)
    plan = plan_with(butterfly, update, fetches=[total] * fetches_one, feeds=[flag])
    [stage] = [s for s in plan.stages if any(c.kind is Kind.COMPOSITE for c in s.calls())]
    assert bool(stage.when) is not fetches_one


@pytest.mark.parametrize("used", [[1], [0, 1]])
def test_a_kernel_in_a_scan_gives_the_values_and_gradients_of_the_expansion(butterfly, used):
    def run(pair):
        with nf.Graph() as graph:
            w, xs = nf.Variable(np.linspace(0, 1, 3)), nf.placeholder("float64", [None, 3])

            def step(carry, x):
                results = pair(carry * x, w)
                return nf.tanh(sum(results[i] * (i + 2) for i in used)), None

            last, _ = nf.scan(step, w, xs)
            fetches = [last, *nf.gradients(nf.sum(last * last), [w, xs])]
        with nf.Session(graph) as session:
            values = session.run(fetches, {xs: np.random.default_rng(0).random((5, 3))})
        return values, whole_calls(plan_with(butterfly, fetches=fetches, feeds=[xs]))

    found, calls = run(lambda a, b: build.call_all(butterfly, a, b))
    expected, _ = run(lambda a, b: (a + b, a - b))
    assert len(calls) == 2  # The backward scan computes the step again.
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-12)
