"""Embeddings, norms, attention, activations and losses against PyTorch: outputs and gradients."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import numflow as nf

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])
nn = nf.nn


def compare(ours, theirs, shapes, dtype):
    """`theirs` gets random inputs of the `shapes`, and then the variables that `ours` has made."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    with nf.Graph(seed=0) as graph:
        inputs = [nf.placeholder(dtype, (None, *shape[1:])) for shape in shapes]
        y = ours(*inputs)
        variables = [v for v in graph.variables if v.trainable]
        values = [0.5 * random.standard_normal(v.shape).astype(dtype) for v in variables]
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays + values]
        expected = theirs(*tensors)
        direction = np.asarray(random.standard_normal(expected.shape), dtype)
        gradients = nf.gradients(y * direction, inputs + variables)
    expected.backward(torch.tensor(direction))
    with nf.Session(graph) as session:
        session.set(dict(zip(variables, values, strict=True)))
        actual = session.run([y, *gradients], dict(zip(inputs, arrays, strict=True)))
    tolerance = 3e-5 if dtype == "float32" else 1e-11
    for found, wanted in zip(actual, [expected.detach(), *(x.grad for x in tensors)], strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, dtype)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def test_dense_on_a_stack(dtype):
    compare(nn.Dense(5, dtype=dtype), lambda x, w, b: x @ w + b, [(3, 4, 7)], dtype)


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding(dtype, sparse):
    ids = np.array([[3, 0, 3], [8, 3, 1]])
    layer = nn.Embedding(9, 4, sparse=sparse, dtype=dtype)
    compare(lambda: layer(ids), lambda w: F.embedding(torch.tensor(ids), w), [], dtype)


@pytest.mark.parametrize("use_bias", [True, False])
def test_layer_norm(dtype, use_bias):
    layer = nn.LayerNorm(use_bias=use_bias, dtype=dtype)
    compare(layer, lambda x, *rest: F.layer_norm(x, (19,), *rest), [(3, 4, 19)], dtype)


def test_rms_norm(dtype):
    layer = nn.RMSNorm(eps=0.01, dtype=dtype)
    compare(layer, lambda x, scale: F.rms_norm(x, (19,), scale, 0.01), [(3, 4, 19)], dtype)


def allowed(*shape):
    """A random mask that leaves every query the first key."""
    return (np.random.default_rng(1).random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


def their_attention(x, memory, weights, bias, output, output_bias, **options):
    x, memory = x.transpose(0, 1), memory.transpose(0, 1)
    inputs = x, memory, memory, 12, 3, weights, bias, None, None, False, 0.0, output.T, output_bias
    return F.multi_head_attention_forward(*inputs, **options)[0].transpose(0, 1)


ADDED = np.random.default_rng(2).standard_normal((5, 5))
MASKS = {
    "none": ({}, {}),
    "causal": ({}, {"attn_mask": ~np.tri(5, dtype=bool)}),
    "shared": ({"mask": allowed(5, 5)}, {"attn_mask": ~allowed(5, 5)}),
    "by example": ({"mask": allowed(3, 5, 5)}, {"attn_mask": ~allowed(3, 5, 5).repeat(3, 0)}),
    "by head": ({"mask": allowed(3, 3, 5, 5)}, {"attn_mask": ~allowed(9, 5, 5)}),
    "added": ({"mask": ADDED}, {"attn_mask": ADDED}),
    "padding": ({"key_mask": allowed(3, 5)}, {"key_padding_mask": ~allowed(3, 5)}),
}


@pytest.mark.parametrize("name", MASKS)
def test_self_attention(dtype, name):
    layer = nn.MultiHeadAttention(3, causal=name == "causal", dtype=dtype)
    ours, theirs = MASKS[name]
    theirs = {k: torch.tensor(m if m.dtype == bool else m.astype(dtype)) for k, m in theirs.items()}
    compare(
        lambda x: layer(x, **ours),
        lambda x, weights, *rest: their_attention(x, x, weights.T, *rest, **theirs),
        [(3, 5, 12)],
        dtype,
    )


def test_cross_attention(dtype):
    def theirs(x, memory, weights, *rest):
        return their_attention(x, memory, weights.T, *rest)

    compare(nn.MultiHeadAttention(3, dtype=dtype), theirs, [(2, 5, 12), (2, 7, 12)], dtype)


def test_attention_to_another_width(dtype):
    def theirs(x, memory, query, others, *rest):
        key, value = others.T.chunk(2)
        separate = {"q_proj_weight": query.T, "k_proj_weight": key, "v_proj_weight": value}
        return their_attention(x, memory, None, *rest, use_separate_proj_weight=True, **separate)

    compare(nn.MultiHeadAttention(3, dtype=dtype), theirs, [(2, 5, 12), (2, 7, 8)], dtype)


def test_dot_product_attention_with_a_fully_masked_row(dtype):
    mask = allowed(5, 7) & (np.arange(5) != 2)[:, None]
    compare(
        lambda *x: nn.dot_product_attention(*x, mask=mask),
        lambda *x: F.scaled_dot_product_attention(*x, torch.tensor(mask)),
        [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)],
        dtype,
    )


ACTIVATIONS = {
    "relu": (nn.relu, F.relu),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "tanh": (nn.tanh, torch.tanh),
    "softmax": (nn.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(-1)),
    "leaky_relu": (nn.leaky_relu, F.leaky_relu),
    "elu": (nn.elu, F.elu),
    "gelu": (nn.gelu, F.gelu),
    "tanh gelu": (lambda x: nn.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
    "silu": (nn.silu, F.silu),
    "softplus": (nn.softplus, F.softplus),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(dtype, name):
    ours, theirs = ACTIVATIONS[name]
    scale = np.arange(-4, 5).astype(dtype)  # With a column of zeros.
    compare(lambda x: ours(x * scale), lambda x: theirs(x * torch.tensor(scale)), [(20, 9)], dtype)


EACH = {"reduction": "none"}
LOSSES = {
    "squared": (nn.squared_error, lambda x, y: F.mse_loss(x, y, **EACH).mean(1)),
    "absolute": (nn.absolute_error, lambda x, y: F.l1_loss(x, y, **EACH).mean(1)),
    "huber": (
        lambda x, y, **k: nn.huber(x, y, delta=0.7, **k),
        lambda x, y: F.huber_loss(x, y, delta=0.7, **EACH).mean(1),
    ),
    "sigmoid": (
        lambda x, y, **k: nn.sigmoid_cross_entropy(x, nn.sigmoid(y), positive_weight=3, **k),
        lambda x, y: (
            -(3 * y.sigmoid() * F.logsigmoid(x) + (-y).sigmoid() * F.logsigmoid(-x)).mean(1)
        ),
    ),
    "kl": (
        lambda x, y, **k: nn.kl_divergence(x, nn.softmax(y), **k),
        lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), **EACH).sum(1),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(dtype, name):
    ours, theirs = LOSSES[name]
    weights = np.arange(6).astype(dtype)
    compare(
        lambda x, y: ours(x, y, weights=weights),
        lambda x, y: theirs(x, y) * torch.tensor(weights),
        [(6, 6), (6, 6)],
        dtype,
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("by_class", [None, [1.0, 0.0, 2.0, 0.5]])
def test_softmax_cross_entropy(dtype, smoothing, by_class):
    labels = np.array([3, -100, 0, 1, 2, -100, 3])
    compare(
        lambda x: nn.softmax_cross_entropy(
            x, labels, ignore_label=-100, label_smoothing=smoothing, class_weights=by_class
        ),
        lambda x: F.cross_entropy(
            x, torch.tensor(labels), by_class and x.new(by_class), label_smoothing=smoothing, **EACH
        ),
        [(7, 4)],
        dtype,
    )
