"""Fusion across folds, and the order of summation that the kernel IR states, on both devices."""

import functools
import pickle
from unittest import mock

import gpus
import numpy as np
import pytest
from compiler.test_random_graphs import in_small_parts
from support import assert_close, assert_identical, calls_of, evaluate, plan_for, run_poisoned

import numflow as nf
from numflow.backends.cpu.llvm import processor
from numflow.compiler.kernel import RUN, Action, Loop
from numflow.compiler.passes.fusion import fuse
from numflow.graph.op import Kind
from numflow.ops.nn.normalization import normalize


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        yield "cpu"
        return
    with gpus.using("gpu" if gpus.HAS_DRIVER else "simulator"):
        yield "cuda"


def run(device, fetches, feeds, **options):
    with nf.Session(next(iter(feeds)).graph, device=device, **options) as session:
        return (run_poisoned if device == "cpu" else gpus.run_poisoned)(session, fetches, feeds)


def spread(x):
    """A formula that is no op's expansion, and that drops and restores the folded axis."""
    low, high = nf.min(x, -1), nf.max(x, -1)
    return (x - low[..., None]) / (high - low)[..., None]


ROW_FUNCTIONS = {
    "softmax": lambda x, labels: nf.nn.softmax(x),
    "log_softmax": lambda x, labels: nf.nn.log_softmax(x),
    "cross_entropy": lambda x, labels: nf.nn.softmax_cross_entropy(x, labels)[..., None],
    "layer_norm": lambda x, labels: normalize(x, 1e-5, centers=True),
    "rms_norm": lambda x, labels: normalize(x, 1e-5, centers=False),
    "spread": lambda x, labels: spread(x),
}


def forward_and_backward(name, shape):
    x, labels = nf.placeholder("float32", shape), nf.placeholder("int32", shape[:-1])
    y = ROW_FUNCTIONS[name](x, labels)
    dy = nf.placeholder("float32", y.shape)
    return (x, labels, dy), y, *nf.gradients(nf.sum(y * dy), [x])


def passes_over(x, calls):
    """How many times the kernels read all of the placeholder that is feed number `x`."""
    count = 0
    for call in calls:
        arrays = {i for i, y in enumerate(call.operands) if y.base.attrs.get("feed") == x}
        for part in call.kernel.body:
            steps = part.steps if isinstance(part, Loop) else [part]
            count += any(step.action is Action.LOAD and step.number in arrays for step in steps)
    return count


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_function_of_rows_and_its_gradient_read_their_input_at_most_twice(graph, name):
    feeds, y, gradient = forward_and_backward(name, (None, 7, 300))
    for result in [y, gradient][: 1 if name == "spread" else 2]:
        calls = calls_of(plan_for(fetches=[result], feeds=feeds))
        [fused] = [call for call in calls if call.domain.shape[-1:] == (300,)]
        assert fused.kind is Kind.REDUCE
        assert len(fused.outputs) == 1
        assert 1 <= passes_over(0, calls) <= 2 + (result is gradient and name == "rms_norm")


def test_a_loss_and_its_gradient_share_a_kernel(graph):
    x, labels = nf.placeholder("float32", [None, 10]), nf.placeholder("int32", [None])
    loss = nf.mean(nf.nn.softmax_cross_entropy(x, labels))
    calls = calls_of(plan_for(fetches=[loss, *nf.gradients(loss, [x])], feeds=[x, labels]))
    [fused] = [call for call in calls if call.domain.shape == (None, 10)]
    assert [y.shape for y in fused.outputs] == [(None, 1), (None, 10)]


@pytest.mark.parametrize("length", [None, 50_000])
def test_rows_that_are_too_long_for_a_buffer_fuse_too(graph, length):
    feeds, y, gradient = forward_and_backward("softmax", (None, length))
    for result in y, gradient:
        [call] = calls_of(plan_for(fetches=[result], feeds=feeds))
        assert "keep" not in str(call.kernel)


@pytest.mark.parametrize(("length", "kernels"), [(100, 1), (None, 2)])
def test_a_costly_map_stays_out_of_rows_that_may_be_short(graph, length, kernels):
    x = nf.placeholder("float32", [None, length])
    for y in nf.sin(x), x**x:
        assert len(calls_of(plan_for(fetches=[nf.sum(y, 1)], feeds=[x]))) == kernels


@pytest.mark.parametrize("length", [None, 50_000])
def test_rows_without_a_buffer_do_not_repeat_costly_maps(graph, length):
    x = nf.placeholder("float32", [None, length])
    for name, logits in ("tanh", nf.tanh(x)), ("power", x**1.5), ("log", nf.log(x)):
        calls = calls_of(plan_for(fetches=[nf.nn.softmax(logits)], feeds=[x]))
        assert sum(str(call.kernel).count(f"= {name}(") for call in calls) == 1


def test_a_kernel_is_plain_data_that_prints(graph):
    x = nf.placeholder("float32", [None, 20])
    powers = nf.exp(x)
    [call] = calls_of(plan_for(fetches=[powers / nf.sum(powers, 1, keepdims=True)], feeds=[x]))
    assert {pickle.loads(pickle.dumps(call.kernel))} == {call.kernel}
    assert str(call.kernel).splitlines() == [
        "for each point of [None], with a0: dense float32, a1: dense float32",
        "  for each term of [20]",
        "    v0 = a0",
        "    v1 = exp(v0)",
        "    v2 = sum of all v1",
        "    keep v1",
        "  for each term of [20]",
        "    recall v1",
        "    v3 = divide(v1, v2)",
        "    a1 = v3",
    ]


def test_other_folds_take_in_only_cheap_maps_that_nothing_else_reads(graph):
    x = nf.placeholder("float32", [None, 300])

    def kernels(*fetches):
        return len(calls_of(plan_for(fetches=fetches, feeds=[x])))

    assert kernels(nf.sum(x * x)) == kernels(nf.max(abs(x), 0)) == 1
    assert kernels(nf.sum(nf.sin(x))) == kernels(nf.sum(x * x, 0), x * x) == 2
    few = nf.placeholder("float32", [2, 10**6])  # One kernel could use only two threads.
    assert len(calls_of(plan_for(fetches=[nf.nn.softmax(few)], feeds=[few]))) > 1


@pytest.mark.parametrize(
    ("name", "static", "length"),
    [
        ("cross_entropy", True, 10),
        ("layer_norm", True, 37),
        ("spread", True, 37),
        ("softmax", False, 521),
        ("log_softmax", True, 300),
    ],
)
def test_fusion_and_threads_change_no_bit(graph, device, rng, name, static, length):
    length = length if device == "cpu" else length % 24  # The simulator's barriers are slow.
    inputs, *fetches = forward_and_backward(name, (None, length if static else None))
    shapes = (3, length), (3, 1 if name == "cross_entropy" else length)
    x, dy = (rng.standard_normal(shape, "float32") for shape in shapes)
    feeds = dict(zip(inputs, (x, np.int32([4, 0, 9]), dy), strict=True))
    fused = run(device, fetches, feeds, threads=1)
    for actual, expected in zip(fused, evaluate(fetches, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
    with in_small_parts(), mock.patch.object(fuse, "fuse_folds", lambda groups, *_: groups):
        assert len(calls_of(plan_for(fetches=fetches, feeds=inputs))) > 4
        assert_identical(run(device, fetches, feeds, threads=3), fused)


def test_what_only_looks_like_the_same_rows_is_kept_apart(graph, device, rng):
    x, a, b = (nf.placeholder("float32", shape) for shape in ([4, 4], [None] * 2, [None] * 2))
    cube, row = nf.placeholder("float32", [None, 2, 3]), nf.placeholder("float32", [3])
    fetches = [
        x - nf.sum(x, 1),  # The sums run along the rows, not down them.
        (x * 2).T / nf.max(x * 2, 1, keepdims=True),
        (x * 3)[:, ::-1] - nf.min(x * 3, 1, keepdims=True),
        (x * 4) / nf.sum(nf.sum(x * 4, 1, keepdims=True)),  # The total needs every row first.
        a * nf.sum(b * b, 1, keepdims=True),  # Their rows differ in length.
        cube * row - nf.sum(cube * row, (1, 2), keepdims=True),  # No one stride walks `row`.
    ]
    shapes = {x: (4, 4), a: (2, 3), b: (2, 5), cube: (2, 2, 3), row: 3}
    feeds = {y: rng.integers(1, 9, shape).astype("float32") for y, shape in shapes.items()}
    for actual, expected in zip(run(device, fetches, feeds), evaluate(fetches, feeds), strict=True):
        assert_close(actual, expected)


def test_short_rows_of_a_known_length_fill_vectors_across_rows(graph, rng):
    x, row = nf.placeholder("float32", [None, 11]), nf.constant(np.arange(11, dtype="float32"))
    fetches = [nf.sum(x, 1), nf.argmax(x * row, 1), nf.nn.softmax(x + row)]
    for rows in 1, 16, 37:
        values = rng.random((rows, 11), "float32")
        totals, *others = run("cpu", fetches, {x: values})
        assert totals.tolist() == [
            stated_sum(terms, processor.vector_bytes() // 4) for terms in values
        ]
        for actual, expected in zip(others, evaluate(fetches[1:], {x: values}), strict=True):
            assert_close(actual, expected)


def test_short_rows_keep_their_own_vectors_if_few_rows_are_evenly_spaced(graph):
    x = nf.placeholder("float32", [None, 4, 8, 8])

    def innermost(bias):
        y = nf.nn.softmax(x + np.ones(bias, "float32"))
        [call] = calls_of(plan_for(fetches=[y], feeds=[x]))
        return call.kernel.innermost

    assert [innermost(bias) for bias in [8, (8, 8), (4, 8, 8)]] == [2, 3, 2]


def test_a_check_inside_a_fused_loop_fails_the_run(graph, device):
    x = nf.placeholder("int64", [None, 3])
    table, wanted = nf.constant(np.arange(4)), x - nf.min(x, 1, keepdims=True)
    taken = nf.take(table, wanted)
    assert any(
        call.checks and call.kind is Kind.REDUCE
        for call in calls_of(plan_for(fetches=[taken], feeds=[x]))
    )
    assert run(device, taken, {x: [[5, 8, 6]]}).tolist() == [[0, 3, 1]]
    with pytest.raises(nf.errors.InvalidArgumentError, match="got the index 4, which is out"):
        run(device, taken, {x: [[5, 8, 6], [1, 1, 5]]})


def stated_sum(terms, lanes):
    """The order that `compiler/kernel.py` describes, in float32."""
    if len(terms) > lanes * RUN:
        chunks = -(-len(terms) // (lanes * RUN))
        cut = lanes * RUN * 2 ** ((chunks - 1).bit_length() - 1)
        return stated_sum(terms[:cut], lanes) + stated_sum(terms[cut:], lanes)
    totals = np.float32(
        [functools.reduce(np.add, terms[i::lanes], np.float32(0)) for i in range(lanes)]
    )
    while len(totals) > 1:
        totals = np.add(*np.split(totals, 2))
    return totals[0]


def test_sums_have_the_stated_order(graph, device, rng, monkeypatch):
    x = nf.placeholder("float32", [None, None])
    # On CUDA a lone long sum is cut into pieces, and one that is fused with a later map is not.
    fetches = [nf.sum(x, 1), nf.sum(x * 1, 1) + 0, nf.sum(x.T, 0)]
    along, across, lengths = processor.vector_bytes() // 4, 1, (0, 5, 512, 3001)
    if device == "cuda":
        monkeypatch.setattr("numflow.backends.cuda.codegen.jobs.TERMS_PER_THREAD", RUN)
        along, across, lengths = (32, 8, lengths) if gpus.HAS_DRIVER else (8, 1, (0, 300))
    with nf.Session(graph, device=device) as session:
        for length in lengths:
            values = rng.random((1 if device == "cuda" else 9, length), "float32")
            results = session.run(fetches, {x: values})
            for found, lanes in zip(results, (along, along, across), strict=True):
                assert found.tolist() == [stated_sum(row, lanes) for row in values]
