"""The vision layers and the array ops against PyTorch, from equal weights."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import numflow as nf
from numflow import nn

TOLERANCES = {"float32": 2e-5, "float64": 1e-11}


def numbers(shape, dtype="float64"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def assert_agrees(ours, theirs):
    theirs = theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    tolerance = TOLERANCES[ours.dtype.name] * max(np.abs(theirs).max(), 1)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def compare(ours, theirs, x, unknown=1):
    """The outputs, and the gradients for `x` and all variables. `theirs` takes both.

    The first `unknown` sizes are left to run time.
    """
    with nf.Graph(seed=0) as graph:
        given = nf.placeholder(x.dtype, (*[None] * unknown, *x.shape[unknown:]))
        y = ours(given)
        variables = [variable for variable in graph.variables if variable.trainable]
        gradients = nf.gradients(nf.sin(y), [given, *variables])
    with nf.Session(graph) as session:
        session.set({v: numbers(v.shape, x.dtype) / 4 for v in variables})
        results = session.run([y, *gradients], {given: x})
        leaves = [torch.tensor(a, requires_grad=True) for a in (x, *session.get(variables))]
    expected = theirs(*leaves)
    wanted = expected, *torch.autograd.grad(expected.sin().sum(), leaves)
    for pair in zip(results, wanted, strict=True):
        assert_agrees(*pair)


def channels_first(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def their_kernel(weights):
    return weights.movedim((-1, -2), (0, 1))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "filters", "size", "options"),
    [
        ((28, 28, 1), 6, 5, {}),
        ((12, 11, 32), 40, 3, {"padding": "same"}),
        ((12, 11, 3), 8, (4, 2), {"padding": "same", "dilation": (1, 3)}),
        ((15, 12, 3), 8, (5, 3), {"stride": (2, 3), "padding": (2, 1)}),
        ((15, 12, 16), 1, 3, {"stride": (1, 2), "padding": 4, "dilation": 2}),
        ((9, 9, 8), 12, 3, {"groups": 4, "stride": 2}),
        ((9, 9, 8), 8, 3, {"groups": 8, "padding": 1}),
        ((9, 9, 8), 8, 5, {"groups": 8}),
        ((7, 7, 80), 24, 1, {}),
        ((50, 4), 7, 5, {"stride": 2, "padding": 3, "dilation": 2}),
        ((50, 70), 6, 9, {"padding": "same"}),
        ((50, 6), 9, 3, {"groups": 3}),
        ((6, 7, 8, 3), 5, 3, {"padding": 1, "stride": (1, 2, 2)}),
        ((6, 7, 8, 16), 16, (2, 3, 3), {"groups": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(shape, filters, size, options, dtype):
    rank = len(shape) - 1
    ours, theirs = getattr(nn, f"Conv{rank}D"), getattr(functional, f"conv{rank}d")
    compare(
        ours(filters, size, dtype=dtype, **options),
        channels_first(lambda x, w, b: theirs(x, their_kernel(w), b, **options)),
        numbers((5, *shape), dtype),
    )


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(
    ("shape", "filters", "size", "options"),
    [
        ((5, 6, 32), 16, 2, {"stride": 2}),
        ((5, 6, 3), 20, 4, {"stride": 2, "padding": 1}),
        ((5, 6, 17), 3, 3, {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
        ((5, 6, 4), 6, (3, 1), {"dilation": 2, "groups": 2}),
        ((5, 6, 4), 4, 3, {"stride": 2, "groups": 4, "output_padding": 1}),
        ((9, 4), 5, 2, {"stride": 3}),
        ((3, 4, 5, 2), 3, 3, {"stride": 2, "padding": (0, 1, 2)}),
    ],
)
def test_transposed_convolution(shape, filters, size, options, is_known):
    rank = len(shape) - 1
    theirs = getattr(functional, f"conv_transpose{rank}d")
    compare(
        getattr(nn, f"ConvTranspose{rank}D")(filters, size, **options),
        channels_first(lambda x, w, b: theirs(x, their_kernel(w), b, **options)),
        numbers((3, *shape), "float32"),
        1 if is_known else 1 + rank,
    )


def interpolation(mode, size=None, **options):
    return lambda x: functional.interpolate(x, size, mode=mode, **options)


def padded_convolution(mode):
    return lambda x, w, b: functional.conv2d(functional.pad(x, [2] * 4, mode), their_kernel(w), b)


@pytest.mark.parametrize("unknown", [1, 3])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.Resize(scale=(2, 3)), interpolation("nearest", scale_factor=(2, 3))),
        (nn.Resize((4, 11)), interpolation("nearest-exact", (4, 11))),
        (nn.Resize(scale=2, method="linear"), interpolation("bilinear", scale_factor=2)),
        (nn.Resize((4, 11), method="linear"), interpolation("bilinear", (4, 11))),
        (nn.Resize((1, 11), method="cubic"), interpolation("bicubic", (1, 11))),
        (
            nn.Resize((1, 9), method="linear", align_corners=True),
            interpolation("bilinear", (1, 9), align_corners=True),
        ),
        (nn.AdaptiveAvgPool((3, 4)), torch.nn.AdaptiveAvgPool2d((3, 4))),
        (nn.AdaptiveMaxPool((4, 9)), torch.nn.AdaptiveMaxPool2d((4, 9))),
        (nn.GroupNorm(2), lambda x, scale, bias: functional.group_norm(x, 2, scale, bias)),
        (nn.GroupNorm(None, use_scale=False, use_bias=False), functional.instance_norm),
        (nn.Conv2D(3, 3, padding=2, padding_mode="reflect"), padded_convolution("reflect")),
        (nn.Conv2D(3, 3, padding=2, padding_mode="edge"), padded_convolution("replicate")),
        (nn.Conv2D(3, 3, padding=2, padding_mode="wrap"), padded_convolution("circular")),
    ],
)
def test_layers_of_images(ours, theirs, unknown):
    compare(copy.copy(ours), channels_first(theirs), numbers((3, 6, 7, 8), "float32"), unknown)


@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((8, 8, 6), 2, {}),
        ((9, 7, 20), 2, {}),
        ((9, 8, 3), 3, {"stride": 2, "padding": 1}),
        ((12, 12, 3), (5, 4), {"stride": (1, 3), "padding": (2, 0)}),
        ((31, 5), 4, {"stride": 3, "padding": 2}),
        ((5, 6, 7, 3), 2, {"padding": 1}),
    ],
)
def test_pooling(kind, shape, size, options):
    rank, extra = len(shape) - 1, {"count_include_pad": False} if kind == "Avg" else {}
    theirs = getattr(functional, f"{kind.lower()}_pool{rank}d")
    compare(
        getattr(nn, f"{kind}Pool{rank}D")(size, **options),
        channels_first(lambda x: theirs(x, size, **options, **extra)),
        numbers((4, *shape), "float32").round(),  # With many ties.
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.GlobalMaxPool(), lambda x: x.amax((1, 2))),
        (
            nn.GlobalAvgPool(),
            channels_first(lambda x: functional.adaptive_avg_pool2d(x, 1)[..., 0, 0]),
        ),
        (nn.Flatten(), torch.nn.Flatten()),
        (lambda x: nf.cumsum(x, 0), lambda x: x.cumsum(0)),
        (lambda x: nf.top_k(x, 3, 2)[0], lambda x: x.topk(3, 2).values),
        (lambda x: nf.stack(nf.split(x, 3, 1), -1), lambda x: torch.stack(x.chunk(3, 1), -1)),
        (
            lambda x: nf.einsum("bijc,bkjc->bki", x, x),
            lambda x: torch.einsum("bijc,bkjc->bki", x, x),
        ),
        (
            lambda x: nf.pad(x, [(0, 0), (0, 0), (1, 2), (3, 0)], "reflect"),
            lambda x: functional.pad(x, (3, 0, 1, 2), "reflect"),
        ),
        (
            lambda x: nf.scatter_add(x, [4, 0, 4], x[:, :3], 1),
            lambda x: x.index_add(1, torch.tensor([4, 0, 4]), x[:, :3]),
        ),
    ],
)
def test_functions_without_variables(ours, theirs):
    compare(ours, theirs, numbers((4, 6, 5, 7), "float32"))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(16, 5), (4, 9, 3), (4, 6, 5, 20)])
def test_batch_norm(shape, training, dtype):
    def theirs(x, scale, bias):
        averages = torch.zeros_like(bias), torch.ones_like(bias)
        return functional.batch_norm(x, *averages, scale, bias, training)

    compare(
        lambda x: nn.BatchNorm(dtype=dtype)(x, training=training),
        channels_first(theirs),
        numbers(shape, dtype) * 3 + 1,
    )


def test_second_derivatives_of_a_convolution():
    def ours(x):
        y = nn.AvgPool2D(dtype="float64")(nf.tanh(nn.Conv2D(4, 3, padding=1, dtype="float64")(x)))
        return nf.gradients(y, x)[0]

    def theirs(x, w, b):
        y = functional.avg_pool2d(functional.conv2d(x, their_kernel(w), b, padding=1).tanh(), 2)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    compare(ours, channels_first(theirs), numbers((3, 6, 6, 2)))


@pytest.mark.parametrize("every", [1, 2])
def test_twenty_steps_of_a_cnn_with_its_statistics(every):
    images, labels = numbers((20 * every, 6, 8, 8, 2)), np.arange(6) % 3
    wide = {"dtype": "float64"}
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float64", [None, 8, 8, 2])
        block = nn.Conv2D(5, 3, **wide), nn.BatchNorm(**wide), nn.relu, nn.MaxPool2D(**wide)
        model = nn.Sequential(*block, nn.Flatten(**wide), nn.Dense(3, **wide))
        loss = nf.mean(nn.softmax_cross_entropy(model(x, training=True), labels))
        rule = nf.optimizers.SGD(0.05)
        train = (rule if every == 1 else nf.optimizers.Accumulate(rule, every)).minimize(loss)
        evaluated = model(x, training=False)
    with nf.Session(graph) as session:
        state = [torch.tensor(array) for array in session.get(model.variables)]
        for batch in images:
            session.run(train, {x: batch})
        results = *session.get(model.variables), session.run(evaluated, {x: images[0]})

    kernel, offset, scale, bias, mean, variance, weights, last = state
    trained = [p.requires_grad_() for p in (kernel, offset, scale, bias, weights, last)]
    optimizer = torch.optim.SGD(trained, 0.05)

    def logits(batch, training):
        h = functional.conv2d(torch.tensor(batch).movedim(-1, 1), their_kernel(kernel), offset)
        h = functional.batch_norm(h, mean, variance, scale, bias, training)
        return functional.max_pool2d(h.relu(), 2).movedim(1, -1).flatten(1) @ weights + last

    for number, batch in enumerate(images, 1):
        (functional.cross_entropy(logits(batch, True), torch.tensor(labels)) / every).backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    for pair in zip(results, (*state, logits(images[0], False)), strict=True):
        assert_agrees(*pair)
