"""Every op under `nf.vmap`, against a loop over its NumPy reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES, Case, allowed_ulps
from support import assert_close, evaluate, examples

import numflow as nf
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind
from numflow.graph.walk import ancestors


class SmallCase(Case):
    def size(self, least=0):
        return max(self.draw(st.sampled_from([3, 2, 1] + [0, 5] * (not self.smooth))), least)


def run(graph, ys, feeds):
    """Uses the NumPy references, which compile nothing, unless a loop is among the nodes."""
    if not any(node.op.kind is Kind.LOOP for node in ancestors(ys)):
        return evaluate(ys, feeds)
    with nf.Session(graph) as session:
        return session.run(ys, feeds)


def variation(case, array):
    """Another value that the case's op accepts: integers in another order, and floats rescaled."""
    if array.dtype.kind == "f":
        return np.asarray(array * case.random.uniform(0.8, 1), array.dtype)
    return case.random.permutation(array.ravel()).reshape(array.shape)


def is_accepted(ys, feeds):
    """Whether the references give a result. Some ops need integers in a certain order."""
    try:
        evaluate(ys, feeds)
    except (ValueError, IndexError):
        return False
    return True


def check_batch(name, case, graph, ys):
    """Maps `ys`, as a function of the case's placeholders, over some of them."""
    xs = [x for x in case.feeds if x in set(ancestors(ys))]
    if not xs:
        return
    chosen = case.draw(st.sets(st.sampled_from(range(len(xs))), min_size=1))
    chosen, size = [xs[i] for i in sorted(chosen)], case.draw(st.sampled_from([2, 3, 1, 0]))
    rows = [case.feeds | {x: variation(case, case.feeds[x]) for x in chosen} for _ in range(size)]
    rows = [row if is_accepted(ys, row) else case.feeds for row in rows]
    static, feeds = case.draw(st.sampled_from([size, None])), dict(case.feeds)
    with graph:
        stacks = [nf.placeholder(x.dtype, (static, *x.shape)) for x in chosen]
        batched = nf.vmap(
            lambda *own: build.substitute(ys, dict(zip(chosen, own, strict=True)), lambda _: True)
        )(*stacks)
    for x, stack in zip(chosen, stacks, strict=True):
        feeds[stack] = np.array([row[x] for row in rows], x.dtype).reshape(size, *feeds[x].shape)
    for node in ancestors(batched):
        if node.op.dtypes and node.op.reference:
            build.check(node.op, node.inputs, getattr(node, "dtype", None), node.attrs)
    looped = [evaluate(ys, row) for row in [case.feeds, *rows]]
    for i, actual in enumerate(run(graph, batched, feeds)):
        assert batched[i].shape == (static, *ys[i].shape)
        expected = np.stack([results[i] for results in looped])[1:]
        assert_close(actual, expected, allowed_ulps(name, expected))


@pytest.mark.parametrize("name", sorted(CASES))
@examples(0.67)
@given(data=st.data())
def test_a_batch_equals_a_loop(name, data):
    case = SmallCase(data.draw)
    with nf.Graph() as graph:
        y = CASES[name](case)
    check_batch(name, case, graph, [y])


def without_rule(monkeypatch, name):
    monkeypatch.setitem(vars(REGISTRY[name]), "batch", None)


@pytest.mark.parametrize("name", ["softmax", "softmax_cross_entropy", "take", "convolution"])
@examples(0.5)
@given(data=st.data())
def test_a_composite_without_a_rule_keeps_its_gradient_in_nested_vmaps(name, data):
    case = SmallCase(data.draw, smooth=True)
    with nf.Graph() as graph, pytest.MonkeyPatch.context() as monkeypatch:
        without_rule(monkeypatch, name)
        y, xs = CASES[name](case), list(case.feeds)
        inner, outer = (data.draw(st.sampled_from(range(len(xs)))) for _ in range(2))
        floats = [i for i, x in enumerate(xs) if x.dtype.kind == "f"]

        def f(*own):
            return build.substitute([y], dict(zip(xs, own, strict=True)), lambda _: True)[0]

        def looped(f, i):
            return lambda *own: nf.stack([f(*own[:i], row, *own[i + 1 :]) for row in own[i]])

        def mapped(f, i):
            return nf.vmap(f, [0 if j == i else None for j in range(len(xs))])

        def derivatives(over):
            own = list(xs)
            for i in inner, outer:
                own[i] = nf.stack([own[i], own[i] * 0.5 if i in floats else own[i] * 0])
            total = nf.sum(nf.sin(over(over(f, inner), outer)(*own)))
            first = nf.gradients(total, [xs[i] for i in floats])
            return first + nf.gradients(nf.sum(first[0] * first[0]), [xs[i] for i in floats])

        expected, actual = derivatives(looped), derivatives(mapped)
    assert REGISTRY["custom_gradient"] in {node.op for node in ancestors(actual)}
    for pair in zip(run(graph, actual, case.feeds), evaluate(expected, case.feeds), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-9)
