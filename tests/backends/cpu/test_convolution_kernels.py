"""The CPU's own ways to convolve, against the ops' references in float64."""

import numpy as np
import pytest
from support import assert_identical, compute, run_poisoned

import numflow as nf
from numflow.backends.cpu import device
from numflow.backends.cpu.offers import narrow, winograd
from numflow.backends.cpu.run import partition
from numflow.compiler.passes import recompute
from numflow.graph.build import apply
from numflow.ops.nn.convolution import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT
from numflow.ops.shape.windows import Window
from numflow.runtime.session import engine_of

SAME, THREES = ((1, 1), (1, 1)), (Window(3), Window(3))


def check(shape, weights, spans, widths, dtype="float32", is_static=True):
    """Checks all three ops, that threads change no bit, and that examples are independent."""
    rng, attrs = np.random.default_rng(0), {"spans": spans, "widths": widths}
    with nf.Graph() as graph:
        sizes = shape[1:-1] if is_static else [None] * len(spans)
        x, w = nf.placeholder(dtype, (None, *sizes, shape[-1])), nf.placeholder(dtype, weights)
        y = apply(CONVOLUTION, [x, w], x.dtype, **attrs)
        dy = nf.placeholder(dtype, y.shape)
        dx = apply(INPUT_GRADIENT, [dy, w, x], x.dtype, **attrs)
        dw = apply(WEIGHT_GRADIENT, [x, dy, w], x.dtype, **attrs)
    shapes = {x: shape, w: weights, dy: CONVOLUTION.shape(shape, weights, **attrs)}
    feeds = {z: rng.standard_normal(sizes).astype(dtype) for z, sizes in shapes.items()}
    with nf.Session(graph, threads=1) as session:
        results = run_poisoned(session, [y, dx, dw], feeds)
        empty = {**feeds, x: feeds[x][:0], dy: feeds[dy][:0]}
        assert not run_poisoned(session, [y, dx, dw], empty)[2].any()
        # The last example, after one that is not finite.
        pair = {z: np.stack([feeds[z][0] * np.inf, feeds[z][-1]]) for z in (x, dy)}
        for own, whole in zip(session.run([y, dx], {**feeds, **pair}), results, strict=False):
            assert_identical(own[1], whole[-1])
    for z, found in zip([y, dx, dw], results, strict=True):
        wanted = z.op.reference(*(feeds[a].astype("float64") for a in z.inputs), **attrs)
        tolerance = 40 * np.finfo(dtype).eps * np.abs(wanted).max()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)
    for threads in 2, 5:
        with nf.Session(graph, threads=threads) as session:
            assert_identical(run_poisoned(session, [y, dx, dw], feeds), results)


def check_ragged_channels():
    """`test_kernels.py` calls this for each vector width."""
    check((2, 8, 11, 29), (3, 3, 29, 27), THREES, SAME)
    check((2, 8, 11, 19), (3, 3, 19), (Window(3, 2),) * 2, SAME)


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 100)
    monkeypatch.setattr(device, "THREADS_PER_CORE", 5)


@pytest.mark.parametrize(
    ("shape", "filters", "widths", "side", "is_static"),
    [
        ((3, 32, 32, 16), 16, SAME, 4, True),
        ((1, 100, 90, 29), 27, ((0, 2), (2, 1)), 4, True),
        ((40, 7, 8, 32), 40, SAME, 4, True),
        ((2, 13, 6, 28), 32, ((0, 0), (4, 0)), 4, False),
        ((9, 12, 12, 150), 90, SAME, 4, True),
        ((1, 4, 4, 70), 200, SAME, 4, True),
        ((5, 2, 6, 32), 32, SAME, 2, True),
    ],
)
def test_winograd(shape, filters, widths, side, is_static):
    weights = 3, 3, shape[-1], filters
    y = CONVOLUTION.shape(shape if is_static else (None,) * 4, weights, THREES, widths)
    assert winograd.side_for(y, weights, THREES) == side
    check(shape, weights, THREES, widths, is_static=is_static)


def test_winograd_in_float64():
    check((3, 8, 11, 29), (3, 3, 29, 27), THREES, SAME, "float64")


@pytest.mark.parametrize(
    ("shape", "spans", "widths", "dtype", "is_static"),
    [
        ((3, 9, 10, 24), THREES, SAME, "float32", True),
        ((1, 40, 300, 16), THREES, ((0, 4), (3, 0)), "float32", False),
        ((2, 1, 1, 16), THREES, SAME, "float32", True),
        ((4, 12, 9, 40), (Window(3, 2),) * 2, SAME, "float32", True),
        ((2, 11, 17, 6), (Window(2, 3), Window(4, 2, 2)), ((2, 0), (5, 1)), "float64", False),
        ((3, 700, 1), (Window(5, 1, 3),), ((12, 0),), "float32", True),
    ],
)
def test_depthwise(shape, spans, widths, dtype, is_static):
    check(shape, (*(window.size for window in spans), shape[-1]), spans, widths, dtype, is_static)


@pytest.mark.parametrize(
    ("shape", "weights", "spans", "widths"),
    [
        ((3, 7, 28, 1), (5, 5, 1, 2), (Window(5),) * 2, ((0, 0), (0, 0))),
        ((2, 3, 47, 3), (1, 7, 3, 1), (Window(1), Window(7, 2)), ((0, 0), (4, 2))),
    ],
)
def test_few_filters(shape, weights, spans, widths):
    assert narrow.pixels_for(CONVOLUTION.shape(shape, weights, spans, widths), weights, spans) > 1
    check(shape, weights, spans, widths)


def test_a_nan_in_a_series_reaches_no_earlier_result():
    series = np.ones((1, 64, 3), "float32")
    series[:, 47:] = np.nan
    y = compute(nf.nn.Conv1D(1, 5, padding=((4, 0),)), series)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(series[..., :1]))


@pytest.mark.parametrize(("channels", "dtype"), [(6, "float32"), (16, "float32"), (23, "float64")])
def test_a_map_joins_the_short_rows_of_images(channels, dtype, rng):
    shapes = (2, 41, 43, channels), (2, 1, 1, channels), (channels,)
    x, center, scale = (rng.standard_normal(shape, dtype) for shape in shapes)
    found = compute(lambda x, center, scale: (x - center) * scale, x, center, scale)
    np.testing.assert_array_equal(found, (x - center) * scale)


def test_slices_recomputation_and_fetches_change_no_bit_of_a_network(monkeypatch, rng):
    def block(x, norm, **options):
        convolved = nf.nn.Conv2D(16, 3, padding=1, **options)(x)
        hidden.extend([convolved, y := norm(convolved), nf.nn.relu(y)])
        return hidden[-1]

    def batch_norm(x):
        return nf.nn.BatchNorm()(x, training=True)

    with nf.Graph(seed=0) as graph:
        x, hidden = nf.placeholder("float32", (None, 32, 32, 16)), []
        h = block(block(x, batch_norm), batch_norm, groups=16) + x
        h = block(block(h, nf.nn.GroupNorm(4)), batch_norm)
        gradients = nf.gradients(nf.mean(h * h), [x, *(v for v in graph.variables if v.trainable)])
    feeds = {x: rng.standard_normal((11, 32, 32, 16), "float32")}
    monkeypatch.setattr(partition, "SLICE_BYTES", 2**30)
    with monkeypatch.context() as patch, nf.Session(graph, threads=1) as session:
        patch.setattr(recompute, "_LATE", 100)
        plain = session.run([gradients, hidden], feeds)[0]
        session.run(gradients, feeds)
        stored = engine_of(session).device.arena.size
    monkeypatch.setattr(partition, "SLICE_BYTES", 2**18)
    for threads in 1, 2:
        with nf.Session(graph, threads=threads) as session:
            assert_identical(run_poisoned(session, gradients, feeds), plain)
            assert engine_of(session).device.arena.size < 0.7 * stored
