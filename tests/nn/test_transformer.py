"""Attention, norms and activations; tests/slow compares their gradients with PyTorch's too."""

import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, compute, plan_for

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph.op import Kind

nn = nf.nn


def slope(function):
    return lambda x: nf.gradients(function(x), [x])[0]


def test_gradients_are_finite_at_the_edges():
    zeros, edge = np.zeros((2, 3), "float32"), np.float32([[0, -1, 2]])
    assert not compute(slope(lambda x: nf.sqrt(nf.sum(x * x))), zeros).any()
    assert_close(compute(slope(lambda x: nf.where(x > 0, nf.log(x), 0)), edge), edge.clip(0) / 4)
    masked = slope(lambda x: nn.softmax(nf.where(x > 0, x, -np.inf)) * edge)
    assert not compute(masked, zeros).any()
    huge = np.float32([[1e4, -1e4, 0]])
    entropy = compute(slope(lambda x: nn.softmax_cross_entropy(x, [1])), huge)
    assert entropy.tolist() == [[1, -1, 0]]
    binary = compute(slope(lambda x: 3 * nn.sigmoid_cross_entropy(x, [[0, 1, 1]])), huge)
    assert_close(binary, np.float32([[1, -1, -0.5]]))
    for norm in nn.LayerNorm(), nn.RMSNorm():
        assert np.isfinite(compute(slope(lambda x, norm=norm: norm(x) * edge), zeros)).all()


@pytest.mark.parametrize(
    ("function", "values", "slopes"),
    [
        (nn.leaky_relu, [-100, -0.01, 0, 1, 1e4], [0.01, 0.01, 0.01, 1, 1]),
        (nn.elu, [-1, -0.632121, 0, 1, 1e4], [0, 0.367879, 1, 1, 1]),
        (nn.silu, [0, -0.268941, 0, 0.731059, 1e4], [0, 0.072329, 0.5, 0.927671, 1]),
        (nn.softplus, [0, 0.313262, 0.693147, 1.313262, 1e4], [0, 0.268941, 0.5, 0.731059, 1]),
        (nn.gelu, [0, -0.158655, 0, 0.841345, 1e4], [0, -0.083315, 0.5, 1.083315, 1]),
    ],
)
def test_activations(function, values, slopes):
    found = compute(lambda x: [function(x), slope(function)(x)], np.float32([-1e4, -1, 0, 1, 1e4]))
    assert_close(found, np.float32([values, slopes]))


def test_norms_have_their_statistics_and_names(graph, rng):
    x = (rng.standard_normal((3, 50)) * 5 + 1000).astype("float32")
    layer_norm, rms_norm = nn.LayerNorm(), nn.RMSNorm()
    with nf.Session(graph) as session:
        centered, scaled = session.run([layer_norm(x), rms_norm(x)])
    np.testing.assert_allclose(centered, (x - x.mean(1)[:, None]) / x.std(1)[:, None], atol=1e-4)
    assert_close(scaled, x / np.sqrt((x * x).mean(1, keepdims=True)))
    names = [v.name for v in layer_norm.variables + rms_norm.variables]
    assert names == ["layer_norm/scale", "layer_norm/bias", "rms_norm/scale"]


def test_attention_is_its_formula_for_any_length_and_a_masked_row_is_finite(graph, rng):
    x, real = nf.placeholder("float32", [None, None, 8]), nf.placeholder("bool", [None, None])
    layer = nn.MultiHeadAttention(2, causal=True)
    y = layer(x, key_mask=real)
    assert [v.name.removeprefix("multi_head_attention/") for v in layer.variables] == [
        "weights", "bias", "output/weights", "output/bias",
    ]  # fmt: skip
    given = rng.standard_normal((3, 5, 8), "float32")
    mask = np.arange(5) < np.array([[5], [2], [0]])
    with nf.Session(graph) as session:
        session.set({v: rng.standard_normal(v.shape) / 2 for v in layer.variables})
        weights, bias, output, output_bias = session.get(layer.variables)
        fetches = [y, nf.gradients(y, [x, *layer.variables])]
        actual, gradients = session.run(fetches, {x: given, real: mask})
        assert_close(session.run(y, {x: given[:, :2], real: mask[:, :2]}), actual[:, :2])
    q, k, v = (given @ weights + bias).reshape(3, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    powers = np.exp(q @ k.swapaxes(2, 3) / 2) * (np.tri(5, dtype=bool) & mask[:, None, None])
    mixed = powers / np.maximum(powers.sum(3, keepdims=True), 1e-30) @ v
    assert_close(actual, mixed.swapaxes(1, 2).reshape(3, 5, 8) @ output + output_bias)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_attention_drops_out_only_in_training(graph, rng):
    layer, x = nn.MultiHeadAttention(2, dropout=0.5), rng.standard_normal((5, 4), "float32")
    with nf.Session(graph) as session:
        a, b, c = session.run([layer(x, training=mode) for mode in (False, False, True)])
    assert_identical([a], [b])
    assert not np.allclose(a, c)
    with pytest.raises(InvalidArgumentError, match="training=True"):
        layer(x)


X = np.zeros((2, 5, 6), "float32")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.MultiHeadAttention(4)(X), "width 6 among 4 heads"),
        (lambda: nn.MultiHeadAttention(2)(X[0, 0]), r"\(..., length, width\)"),
        (lambda: nn.MultiHeadAttention(2)(X, mask=np.ones((5, 5), int)), "mask holds booleans"),
        (lambda: nn.MultiHeadAttention(2)(X, mask=np.ones((5, 4), bool)), "5 != 4"),
        (lambda: nn.MultiHeadAttention(2)(X[:1], key_mask=X[..., 0] > 0), "larger than"),
        (lambda: nn.Embedding(5, 3)(X), "needs integers"),
        (lambda: nn.Embedding(0, 3), "rows must be at least 1"),
        (lambda: nn.LayerNorm(dtype="int32"), "must be a float"),
        (lambda: [norm := nn.LayerNorm(), norm(X), norm(X[..., :1])], "built for the width 6"),
    ],
)
def test_bad_arguments_are_named(graph, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build()


def test_a_stack_times_a_matrix_is_one_product_with_its_bias_activation_and_residual(graph):
    x = nf.placeholder("float32", [None, 7, 16])
    [call] = calls_of(plan_for(fetches=[x + nn.gelu(nn.Dense(16)(x))], feeds=[x]))
    assert (call.kind, call.node.shape) == (Kind.MATMUL, (None, 16))


@pytest.mark.parametrize("shape", [(), (5,), (4, 5), (3, 1, 5), (3, 4, 1), (3, 4, 5)])
def test_a_stacks_product_takes_any_broadcast_operand(rng, shape):
    a, b, c = (rng.standard_normal(s, "float32") for s in ((4, 3, 6), (6, 5), shape[::-1]))
    actual = compute(lambda a, b, c: nf.swapaxes(a, 0, 1) @ b + c.T, a, b, c)
    assert_close(actual, a.swapaxes(0, 1) @ b + c.T)


def test_a_stacks_product_takes_run_time_widths(graph, rng):
    values = [rng.standard_normal(s, "float32") for s in ((2, 3, 4), (2, 3, 5), (1, 5))]
    a, c, d = inputs = [nf.placeholder("float32", [*v.shape[:-1], None]) for v in values]
    b = nf.Variable(np.ones((4, 5), "float32"))
    with nf.Session(graph) as session:
        fetches = [a @ b + c + d, *nf.gradients(a @ b, [b])]
        y, gradient = session.run(fetches, dict(zip(inputs, values, strict=True)))
    assert_close(y, values[0].sum(-1, keepdims=True) + values[1] + values[2])
    assert_close(gradient[:, 0], values[0].sum((0, 1)))


def test_more_layers_need_no_more_kernels():
    def formulas(depth):
        with nf.Graph():
            h = x = nf.placeholder("float32", [None, 8, 16])
            for _ in range(depth):
                h = h + nn.MultiHeadAttention(2, causal=True)(nn.LayerNorm()(h))
                h = h + nn.Sequential(nn.LayerNorm(), nn.Dense(64), nn.gelu, nn.Dense(16))(h)
            train = nf.optimizers.AdamW(1e-3).minimize(nf.mean(h))
        return {call.formula for call in calls_of(plan_for(train, feeds=[x]))}

    assert formulas(2) == formulas(5)


def test_attention_takes_its_memory_by_name_and_only_booleans_as_a_key_mask(graph):
    layer, x, memory = nf.nn.MultiHeadAttention(1), nf.ones((1, 2, 4)), nf.ones((1, 3, 5))
    assert layer(x, memory=memory).shape == (1, 2, 4)
    with pytest.raises(nf.errors.InvalidArgumentError, match="booleans"):
        layer(x, memory, key_mask=nf.ones((1, 3)))


@pytest.mark.parametrize("approximate", [False, True])
def test_a_gelu_stores_only_its_result_and_its_derivative(graph, approximate):
    x = nf.placeholder("float32", [None, 7, 16])
    y = nn.Dense(16)(nn.gelu(nn.Dense(64)(x), approximate=approximate))
    first, *_ = calls_of(plan_for(fetches=nf.gradients(y * y, [x]), feeds=[x]))
    assert [value.shape for value in first.outputs] == [(None, 64)] * 2
