"""Convolution and pooling against plain loops, and the rules of BatchNorm's statistics."""

import copy
import functools
import re

import numpy as np
import pytest
from support import assert_close, assert_identical, compute, evaluate, run_poisoned

import numflow as nf
from numflow import nn
from numflow.errors import InvalidArgumentError


def numbers(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def each_window(function, x, size, stride, widths, dilation=None, border=0):
    """`function` of (batch, *window, channels) at every place."""
    x = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=border)
    axes = list(zip(size, stride, dilation or [1] * len(size), strict=True))
    counts = [
        (n - (k - 1) * d - 1) // s + 1 for n, (k, s, d) in zip(x.shape[1:-1], axes, strict=True)
    ]
    results = [
        function(
            x[:, *(slice(i * s, i * s + k * d, d) for i, (k, s, d) in zip(at, axes, strict=True))]
        )
        for at in np.ndindex(*counts)
    ]
    return np.stack(results, 1).reshape(len(x), *counts, -1)


def check(layer, reference, x, known=slice(1, None)):
    """The value, and the gradients of the input and the variables along a direction."""
    shape = [None] * x.ndim
    shape[known] = x.shape[known]
    with nf.Graph(seed=0) as graph:
        given = nf.placeholder("float64", shape)
        y = layer(given)
        gradients = nf.gradients(nf.sin(y), [given, *layer.variables])
    with nf.Session(graph, threads=1) as session:
        value, gradients = run_poisoned(session, (y, gradients), {given: x})
        arrays = [x, *session.get(layer.variables)]
        assert session.run(y, {given: x[:0]}).shape == (0, *value.shape[1:])
    assert_close(value, reference(*arrays))
    for i, gradient in enumerate(gradients):
        step = 1e-6 * np.cos(np.arange(gradient.size)).reshape(gradient.shape)
        up, down = (reference(*arrays[:i], arrays[i] + s, *arrays[i + 1 :]) for s in (step, -step))
        change = np.sum(np.sin(up) - np.sin(down)) / 2
        assert np.sum(gradient * step) == pytest.approx(change, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("known", [slice(1, None), slice(-1, None)], ids=["batch", "all-sizes"])
@pytest.mark.parametrize(
    ("shape", "filters", "size", "stride", "widths", "dilation", "groups"),
    [
        ((9, 8, 3), 5, (3, 2), (1, 1), [(0, 0), (0, 0)], (1, 1), 1),
        ((7, 6, 17), 19, (3, 2), (1, 1), [(1, 2), (2, 0)], (1, 2), 1),
        ((5, 6, 16), 2, (2, 2), (1, 1), [(0, 1), (3, 2)], (1, 1), 1),
        ((9, 8, 1), 4, (5, 5), (2, 3), [(1, 2), (3, 0)], (1, 1), 1),
        ((9, 8, 4), 6, (2, 3), (2, 1), [(1, 1), (2, 2)], (3, 2), 2),
        ((6, 6, 4), 4, (3, 3), (1, 2), [(1, 1), (1, 1)], (1, 1), 4),
        ((6, 6, 2), 6, (2, 2), (2, 2), [(0, 0), (0, 0)], (1, 1), 2),
        ((4, 5, 3), 1, (1, 1), (1, 1), [(0, 0), (0, 0)], (1, 1), 1),
        ((3, 3, 2), 3, (3, 3), (1, 1), [(0, 0), (0, 0)], (1, 1), 1),
        ((20, 3), 4, (4,), (1,), [(6, 0)], (2,), 1),
        ((40, 2), 2, (19,), (5,), [(0, 0)], (1,), 2),
    ],
)
def test_convolution(shape, filters, size, stride, widths, dilation, groups, known):
    options = {"stride": stride, "padding": widths, "dilation": dilation, "groups": groups}
    kind = nn.Conv1D if len(size) == 1 else nn.Conv2D
    layer = kind(filters, size, bias_initializer=numbers(filters), dtype="float64", **options)

    def reference(x, weights, bias):
        def correlate(patch):
            pairs = zip(np.split(patch, groups, -1), np.split(weights, groups, -1), strict=True)
            return np.hstack([np.tensordot(a, b, len(size) + 1) for a, b in pairs]) + bias

        return each_window(correlate, x, size, stride, widths, dilation)

    check(layer, reference, numbers(3, *shape), known)


@pytest.mark.parametrize("known", [slice(1, None), slice(0)], ids=["batch", "all-sizes"])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize(
    ("shape", "size", "stride", "widths"),
    [
        ((6, 8), (2, 2), (2, 2), [(0, 0), (0, 0)]),
        ((7, 9), (2, 2), (2, 3), [(0, 0), (0, 0)]),
        ((7, 6), (3, 3), (2, 1), [(1, 1), (0, 2)]),
        ((9, 9), (5, 4), (2, 2), [(2, 2), (1, 1)]),
        ((11,), (3,), (2,), [(1, 0)]),
    ],
)
def test_pooling(kind, shape, size, stride, widths, known):
    layer = getattr(nn, f"{kind}Pool{len(size)}D")(
        size, stride=stride, padding=widths, dtype="float64"
    )
    reduce, axes = {"Max": np.nanmax, "Avg": np.nanmean}[kind], tuple(range(1, len(size) + 1))

    def reference(x):
        return each_window(lambda w: reduce(w, axes), x, size, stride, widths, border=np.nan)

    check(layer, reference, numbers(2, *shape, 3), known)


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        (nn.GlobalMaxPool, lambda x: x.max((1, 2))),
        (nn.GlobalAvgPool, lambda x: x.mean((1, 2))),
        (nn.Flatten, lambda x: x.reshape(2, -1)),
    ],
)
def test_layers_that_drop_the_spatial_axes(kind, reference):
    check(kind(), reference, numbers(2, 3, 4, 5))


@pytest.mark.parametrize(
    "kind", [nn.MaxPool1D, nn.AvgPool1D, nn.Flatten, lambda **given: nn.Dropout(0.5, **given)]
)
def test_a_layer_with_no_weights_keeps_float64_unless_it_is_given_a_dtype(kind):
    with nf.Graph():
        x = nf.placeholder("float64", [None, 4, 1])
        assert kind()(x, training=True).dtype == "float64"
        assert kind()(x.astype("uint8"), training=True).dtype == "float32"
        assert kind(dtype="float32")(x, training=True).dtype == "float32"


@pytest.mark.parametrize("size", [2, 20])
def test_max_pooling_passes_nan_and_gives_a_tie_to_the_first(size):
    x = np.ones((2, size, 1), "float32")
    x[1, -1] = np.nan

    def pooled(x):
        y = nn.MaxPool1D(size)(x)
        return y, nf.gradients(y, x)[0]

    y, gradient = compute(pooled, x)
    np.testing.assert_array_equal(y.ravel(), [1, np.nan])
    assert gradient[0].ravel().tolist() == [1] + [0] * (size - 1)


@pytest.mark.parametrize(
    ("length", "options", "widths"),
    [
        (5, {}, (1, 2)),
        (6, {"stride": 2}, (1, 1)),
        (7, {"stride": 2}, (1, 2)),
        (10, {"stride": 5}, (0, 0)),
        (5, {"dilation": 2}, (3, 3)),
    ],
)
def test_same_padding(length, options, widths):
    def both(x):
        options_ = options | {"weight_initializer": numbers(4, 1, 1)}
        return [nn.Conv1D(1, 4, padding=p, **options_)(x) for p in ("same", widths)]

    same, explicit = compute(both, numbers(1, length, 1))
    assert same.shape == (1, -(-length // options.get("stride", 1)), 1)
    assert np.array_equal(same, explicit)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(nn.Conv1D, 2, weight_initializer=numbers(4, 1, 2)),
        functools.partial(nn.Conv1D, 2, weight_initializer=numbers(4, 1, 2), padding_mode="edge"),
        nn.MaxPool1D,
        nn.AvgPool1D,
    ],
)
def test_same_padding_with_a_stride_follows_a_run_time_length(make):
    lengths = 1, 6, 7, 8
    with nf.Graph(dtype="float64") as graph:
        x, layer = nf.placeholder("float64", [None, None, 1]), make(4, stride=3, padding="same")
        y, known = layer(x), [layer(numbers(2, n, 1)) for n in lengths]
    with nf.Session(graph) as session:
        for n, expected in zip(lengths, evaluate(known, variables_in(session)), strict=True):
            assert_close(session.run(y, {x: numbers(2, n, 1)}), expected)


def variables_in(session):
    return dict(zip(session.graph.variables, session.get(session.graph.variables), strict=True))


def test_a_volume_is_convolved_with_a_reflected_border():
    def reference(x, w, b):
        x = np.pad(x, [(0, 0), *[(1, 1)] * 3, (0, 0)], "reflect")
        size, stride = (2, 3, 2), (1, 2, 1)
        return each_window(lambda p: np.tensordot(p, w, 4), x, size, stride, [(0, 0)] * 3) + b

    options = {"stride": (1, 2, 1), "padding": 1, "padding_mode": "reflect", "dtype": "float64"}
    check(nn.Conv3D(3, (2, 3, 2), **options), reference, numbers(2, 3, 4, 3, 2))


@pytest.mark.parametrize(
    ("stride", "padding", "extra", "groups", "kept"),
    [(2, (1, 0), 1, 1, slice(1, 12)), (2, "same", 0, 2, slice(10)), (4, "same", 0, 1, slice(20))],
)
def test_a_transposed_convolution_adds_a_kernel_for_each_input(
    stride, padding, extra, groups, kept
):
    def reference(x, w, b):
        y, parts = np.zeros((len(x), 20, 6)), np.split(np.arange(4), groups)
        for i in range(x.shape[1]):
            stamps = [np.einsum("bc,kfc->bkf", x[:, i, part], w[..., part]) for part in parts]
            y[:, i * stride : i * stride + 3] += np.concatenate(stamps, -1)
        return y[:, kept] + b

    options = {"stride": stride, "padding": padding, "output_padding": extra, "groups": groups}
    layer = nn.ConvTranspose1D(6, 3, dtype="float64", **options)
    check(layer, reference, numbers(2, 5, 4), known=slice(-1, None))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Resize(scale=2), [1, 1, 2, 2, 8, 8]),
        (nn.Resize(scale=1.5), [1, 2, 2, 8]),
        (nn.Resize(2), [1, 8]),
        (nn.Resize(scale=2, method="linear"), [1, 1.25, 1.75, 3.5, 6.5, 8]),
        (nn.Resize(5, method="linear", align_corners=True), [1, 1.5, 2, 5, 8]),
        (nn.Resize(5, method="cubic", align_corners=True), [1, 0.9375, 2, 5.09375, 8]),
        (nn.AdaptiveAvgPool(2), [1.5, 5]),
        (nn.AdaptiveAvgPool(1), [11 / 3]),
        (nn.AdaptiveMaxPool(4), [1, 2, 8, 8]),
    ],
)
@pytest.mark.parametrize("length", [3, None])
def test_resizing(layer, expected, length):
    with nf.Graph():
        x = nf.placeholder("float64", [None, length, 1])
        y = copy.copy(layer)(x)
    [found] = evaluate([y], {x: np.reshape([1.0, 2, 8], (1, 3, 1))})
    assert found.ravel().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("groups", [2, None])
def test_group_norm(groups):
    def reference(x, scale, bias):
        parts = np.split(x, groups or 6, -1)
        axes = {"axis": (1, 2, 3), "keepdims": True}
        parts = [(p - p.mean(**axes)) / np.sqrt(p.var(**axes) + 1e-5) for p in parts]
        return np.concatenate(parts, -1) * scale + bias

    check(nn.GroupNorm(groups, dtype="float64"), reference, numbers(2, 3, 4, 6) + 5)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: nn.Conv2D(0, 3), "filters must be at least 1"),
        (lambda x: nn.Conv2D(4, (3, 3, 3)), "an integer or 2 of them"),
        (lambda x: nn.Conv2D(4, 3, stride=0), "stride must be at least 1"),
        (lambda x: nn.Conv2D(4, 3, padding="full"), "'valid', 'same' or numbers"),
        (lambda x: nn.Conv2D(4, 3, padding=-1), "padding must be at least 0"),
        (lambda x: nn.Conv2D(4, 3, groups=3), "4 filters do not divide into 3"),
        (lambda x: nn.Conv2D(4, 3, dtype="int32"), "must be a float"),
        (lambda x: nn.Conv2D(4, 3, groups=2)(x), "cannot divide the channels"),
        (lambda x: nn.Conv2D(4, 7)(x), "spans 7 does not fit an axis of 6"),
        (lambda x: nn.Conv2D(4, 3, padding_mode="mirror"), "padding_mode must be one of"),
        (lambda x: nn.conv(x, np.ones((2, 2, 2, 4))), "an input with 2 channels"),
        (lambda x: nn.conv(x, np.ones((2, 3, 4))), "the same 3 or more axes"),
        (lambda x: nn.conv_transpose(x, np.ones((2, 2, 3, 4))), "an input with 4 channels"),
        (lambda x: nn.ConvTranspose2D(4, 3, output_padding=1), "below the stride"),
        (lambda x: nn.ConvTranspose2D(4, 1, padding=3)(x), "less padding than results"),
        (lambda x: nn.resize(x), "either a size or a scale"),
        (lambda x: nn.resize(x, scale=0.1), "A resized axis must be at least 1"),
        (lambda x: nn.Resize(4, method="bilinear"), "method must be one of"),
        (lambda x: nn.AdaptiveAvgPool((1, 2, 3))(x), "an integer or 2 of them"),
        (lambda x: nn.GroupNorm(2)(x), "into 2 groups"),
        (lambda x: nn.Conv1D(4, 3)(x), "(batch, length, channels)"),
        (lambda x: (conv := nn.Conv2D(4, 1))(conv(x)), "was built for 3 channels"),
        (lambda x: nn.MaxPool2D(2, padding=2), "must be less than the size"),
        (lambda x: nn.GlobalAvgPool()(x[0, 0]), "at least 3 axes"),
        (lambda x: nn.BatchNorm()(x), "training=True or training=False"),
        (lambda x: nn.BatchNorm()(x, training=x > 0), "a scalar for training="),
        (lambda x: nn.BatchNorm(momentum=1), "below 1"),
    ],
)
def test_bad_arguments_are_refused(build, complaint):
    with nf.Graph(), pytest.raises(InvalidArgumentError, match=re.escape(complaint)):
        build(nf.placeholder("float32", [None, None, 6, 3]))


def test_an_image_that_is_too_small_fails_its_run():
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None, None, None, 1])
        y = nn.Conv2D(2, 3)(x)
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError, match="does not fit"):
        session.run(y, {x: np.zeros((1, 2, 5, 1))})


def test_a_cnn_learns_the_same_bits_for_any_threads_and_fetches():
    images = numbers(150, 12, 12, 2).astype("float32")
    labels = (np.arange(150) % 2).astype("int32")
    images[labels == 1, :, ::2] += 1.5
    with nf.Graph(seed=0) as graph:
        x, y = nf.data.Dataset((images, labels)).shuffle().repeat().batch(64).next()
        block = nn.Conv2D(6, 3, padding="same"), nn.BatchNorm(momentum=0.5), nn.relu, nn.MaxPool2D()
        model = nn.Sequential(*block, nn.Conv2D(9, 3), nn.Flatten(), nn.Dense(2))
        logits, evaluated = model(x, training=True), model(x, training=False)
        train = nf.optimizers.Adam(1e-2).minimize(nf.mean(nn.softmax_cross_entropy(logits, y)))
    with nf.Session(graph, threads=1) as one, nf.Session(graph, threads=3) as other:
        one.loop(train, 20)
        for _ in range(20):
            other.run(logits, targets=train)
        assert_identical(one.get(graph.variables), other.get(graph.variables))
        assert (one.run(evaluated, {x: images}).argmax(1) == labels).mean() > 0.95
    assert [v.name.removeprefix("sequential/") for v in model.variables[:6]] == [
        *("conv2d/weights", "conv2d/bias"),
        *(f"batch_norm/{role}" for role in ("scale", "bias", "mean", "variance")),
    ]


BATCHES = [numbers(n, 2, 3) * 2 + n for n in (4, 5, 6)]


def averages(*batches):
    mean, variance = np.zeros(3), np.ones(3)
    for batch in batches:
        mean = 0.9 * mean + 0.1 * batch.mean((0, 1))
        variance = 0.9 * variance + 0.1 * batch.var((0, 1), ddof=1)
    return np.array([mean, variance])


class Normalized:
    def __init__(self):
        with nf.Graph() as self.graph:
            self.x = nf.placeholder("float64", [None, 2, 3])
        self.layer = nn.BatchNorm(dtype="float64")
        self.y = self.layer(self.x, training=True)
        self.loss = nf.sum(nf.sin(self.y))
        self.session = nf.Session(self.graph, threads=1)

    def after(self, target, *batches):
        for batch in batches:
            self.session.run(target, {self.x: batch})
        return np.array(self.session.get([self.layer.mean, self.layer.variance]))


@pytest.fixture
def norm():
    norm = Normalized()
    with norm.graph, norm.session:
        yield norm


def test_batch_norm_uses_the_batch_in_training_and_the_averages_otherwise(norm):
    x = BATCHES[0]
    expected = (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-5)
    assert_close(norm.session.run(norm.y, {norm.x: x}), expected)
    mean, variance = norm.after(nf.optimizers.SGD(0.0).minimize(norm.loss), *BATCHES)
    assert_close([mean, variance], averages(*BATCHES))
    evaluated = norm.session.run(norm.layer(norm.x, training=False), {norm.x: x})
    assert_close(evaluated, (x - mean) / np.sqrt(variance + 1e-5))


def test_only_the_optimizer_of_its_loss_commits_the_statistics(norm):
    nf.optimizers.SGD(0.1).minimize(norm.loss)
    other = nf.optimizers.SGD(0.1).minimize(nf.sum(norm.layer(norm.x, training=False)))
    fetches = [norm.loss, nf.gradients(norm.loss, norm.x), other]
    assert_close(norm.after(fetches, *BATCHES), averages())


def test_the_statistics_commit_even_if_no_gradient_reads_them(norm):
    offset = nf.Variable(np.float64(1))
    optimizer = nf.optimizers.SGD(0.1)
    pairs = optimizer.compute_gradients(norm.loss + offset, [offset])
    train = optimizer.apply_gradients([(g * 2, w) for g, w in pairs])
    assert_close(norm.after(train, *BATCHES), averages(*BATCHES))


def test_each_micro_batch_counts_under_accumulation(norm):
    optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2)
    assert_close(norm.after(optimizer.minimize(norm.loss), *BATCHES), averages(*BATCHES))
    assert_close(norm.after(optimizer.flush, BATCHES[0]), averages(*BATCHES))
    assert norm.session.get(norm.graph.global_step) == 2


def test_a_synchronous_worker_commits_its_statistics(norm):
    train = nf.optimizers.SyncReplicas(nf.optimizers.SGD(0.1), 1, 1).minimize(norm.loss)
    assert_close(norm.after(train, *BATCHES), averages(*BATCHES))


def test_calls_count_in_turn_and_once_however_many_optimizers_run(norm):
    loss = norm.loss + nf.sum(norm.layer(norm.x * 3, training=True))
    both = [nf.optimizers.SGD(0.1).minimize(loss, [w]) for w in norm.layer.trainable_variables]
    assert_close(norm.after(both, BATCHES[0]), averages(BATCHES[0], BATCHES[0] * 3))


def test_a_failed_run_commits_nothing(norm):
    train = nf.optimizers.SGD(0.1).minimize(norm.loss)
    with pytest.raises(InvalidArgumentError, match="too large"):
        norm.after([train, nf.check(norm.x < 0, "too large")], BATCHES[0])
    assert_close(norm.after(None), averages())


def test_a_frozen_layer_keeps_its_statistics(norm):
    norm.layer.trainable = False
    train = nf.optimizers.SGD(0.1).minimize(norm.loss * nf.Variable(np.float64(1)))
    assert_close(norm.after(train, *BATCHES), averages())


def test_training_may_be_a_tensor(norm):
    flag, x = nf.placeholder("bool", []), BATCHES[0]
    y = norm.layer(norm.x, training=flag)
    train = nf.optimizers.SGD(0.0).minimize(nf.sum(y))
    for is_training, seen in (False, []), (True, [x]):
        fetches = y, norm.layer(norm.x, training=is_training)
        assert_close(*norm.session.run(fetches, {norm.x: x, flag: is_training}, targets=train))
        assert_close(norm.after(None), averages(*seen))


def test_batches_without_statistics_leave_the_averages_finite():
    with nf.Graph() as graph:
        x, layer = nf.placeholder("float64", [None, 1]), nn.BatchNorm(dtype="float64")
        train = nf.optimizers.SGD(0.1).minimize(nf.sum(layer(x, training=True)))
    with nf.Session(graph) as session:
        for batch in np.zeros((0, 1)), [[5.0]]:
            session.run(train, {x: batch})
        assert np.isfinite(session.get(layer.variables)).all()
        assert_close(session.get([layer.mean, layer.variance]), [[0.5], [1]])


def test_max_pooling_over_one_element_passes_the_gradient_on(rng):
    x = rng.standard_normal((2, 6, 3), np.float32)
    gradient = nf.grad(lambda x: nf.sum(nf.nn.MaxPool1D(1, stride=2)(x)))(x)
    assert gradient[0, :, 0].tolist() == [1, 0, 1, 0, 1, 0]
