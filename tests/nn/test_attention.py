"""Attention's options and second gradients, rotary embeddings, and the cache for sampling."""

import functools
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, calls_of, compute, evaluate, plan_for

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.ops.nn import attention

nn = nf.nn


def attend(q, k, v, allowed=True, bias=0, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias
    powers = np.exp(scores) * allowed
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v


def rotate(x, positions, base=10000.0, interleaved=False, pairs=None):
    """With complex numbers."""
    pairs, y = pairs or x.shape[-1] // 2, x.copy()
    a, b = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = np.exp(1j * positions[..., None] * base ** (-np.arange(pairs) / pairs))
    z = (x[..., a] + 1j * x[..., b]) * turns
    y[..., a], y[..., b] = z.real, z.imag
    return y


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((3, 4), (5, 4), (5,)),
        ((2, 3, 4), (5, 4), (2, 1, 5)),
        ((3, 4), (2, 5, 4), (2, 3, 5)),
        ((2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 1, 5)),
        ((2, 1, 3, 4), (3, 5, 4), (3, 3, 1)),
        ((2, 2, 2, 3, 4), (2, 1, 2, 5, 4), ()),
    ],
)
def test_the_leading_axes_broadcast(graph, rng, query, key, mask):
    q, k, v, bias = (rng.standard_normal(shape) for shape in (query, key, key, mask))
    inputs = [
        nf.placeholder("float64", [n if n == 1 else None for n in x.shape]) for x in (q, k, v)
    ]
    y = nn.dot_product_attention(*inputs, mask=bias, causal=True)
    with nf.Session(graph) as session:
        actual = session.run(y, dict(zip(inputs, (q, k, v), strict=True)))
    assert_close(actual, attend(q, k, v, np.tri(3, 5), bias))


def test_grouped_heads_share_keys_and_a_query_with_nothing_to_see_gives_zeros(graph, rng):
    q, k, v = (rng.standard_normal((2, heads, 3, 4)) for heads in (4, 2, 2))
    real = np.array([[False, True, True], [False] * 3])
    k[:, :, 0] = np.nan
    y = nn.dot_product_attention(q, k, v, grouped=True, key_mask=real, causal=True, scale=1)
    with nf.Session(graph) as session:
        actual = session.run(y)
    allowed = np.tri(3) * real[:, None, None]
    assert_close(actual, attend(q, np.nan_to_num(k).repeat(2, 1), v.repeat(2, 1), allowed, scale=1))
    assert not actual[1].any()


def test_a_huge_bias_on_every_key_leaves_the_gradient_right(graph, rng):
    q, k, v = (nf.constant(rng.standard_normal((3, 4))) for _ in range(3))
    y = nn.dot_product_attention(q, k, v, mask=np.full((3, 3), np.finfo("float64").min))
    with nf.Session(graph) as session:
        assert_close(session.run(nf.gradients(y, [v])[0]), np.ones((3, 4)))


def test_every_second_gradient_matches_finite_differences(graph, rng):
    """With the references alone. The keys come in two sets, as with a cache."""
    shapes = (3, 4, 2), (5, 2, 2), (5, 2, 3), (4, 3, 5)
    feeds = {nf.placeholder("float64", shape): rng.standard_normal(shape) for shape in shapes}
    q, k, v, bias = inputs = list(feeds)
    dropout = {"rate": nf.constant(0.3, "float64"), "stream": nf.constant(1)}
    dropout["counter"] = nf.arange(12).reshape(4, 3, 1) * 5
    halves = (
        attention.attention(q, k[part], v[part], 0.7, 2, bias=bias[..., part], **dropout)
        for part in (slice(2), slice(2, 5))
    )
    y = nf.sum(nf.sin(attention.merged(*halves)))
    for f in y, *(nf.sum(g * rng.standard_normal(g.shape)) for g in nf.gradients(y, inputs)):
        for x, gradient in zip(inputs, evaluate(nf.gradients(f, inputs), feeds), strict=True):
            step = rng.standard_normal(x.shape) * 1e-6
            up, down = (evaluate([f], feeds | {x: feeds[x] + s})[0] for s in (step, -step))
            assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-5)


def test_dropout_draws_what_a_dropout_layer_would_and_follows_a_training_tensor(rng):
    q, eye = rng.standard_normal((2, 2, 4, 4)), np.eye(4)

    def inside(q, training):
        return nn.dot_product_attention(q, q, eye, dropout=0.4, training=training)

    def outside(q, training):
        return nn.Dropout(0.4)(nn.dot_product_attention(q, q, eye), training=training)

    for training in True, False:
        assert_close(actual := compute(inside, q, training), compute(outside, q, training))
        assert actual.all() != training


def test_a_released_checkpoint_with_attention_dropout_resumes():
    """Version 0.1.0 wrote the file after 4 steps, and then gave these losses."""
    with nf.Graph(seed=3) as graph:
        rows = np.random.default_rng(0).standard_normal((10, 5, 8), "float32")
        x = nf.data.Dataset(rows).shuffle().repeat().batch(4).next()
        h = nn.MultiHeadAttention(2, causal=True, dropout=0.3)(x, training=True)
        h = nn.MultiHeadAttention(4, dropout=0.2)(h, x, key_mask=x[..., 0] < 1, training=True)
        loss = nf.mean(nf.square(h - x))
        train = nf.optimizers.Adam(0.01).minimize(loss)
    with nf.Session(graph) as session:
        session.restore(Path(__file__).parents[1] / "goldens/checkpoint_attention_v1.safetensors")
        losses = [session.run(loss, targets=[train]) for _ in range(4)]
    assert losses == pytest.approx([1.135801, 0.891735, 0.943352, 0.949619], abs=3e-6)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_turn_pairs(graph, rng, interleaved):
    x, late = rng.standard_normal((2, 3, 8), "float32"), rng.integers(0, 10**6, (2, 3))
    turn = functools.partial(nn.rotary_embedding, x, interleaved=interleaved)
    fetches = turn(), turn(late, base=500), turn(late, frequencies=np.array([1, 0.01]))
    with nf.Session(graph) as session:
        usual, moved, partial = session.run(fetches)
    assert_close(usual, rotate(x, np.arange(3), interleaved=interleaved))
    assert_close(moved, rotate(x, late, 500, interleaved))
    assert_close(partial, rotate(x, late, interleaved=interleaved, pairs=2))


def test_the_layer_with_grouped_heads_and_rotary_is_its_formula(graph, rng):
    x = rng.standard_normal((2, 3, 6))
    options = {"key_heads": 2, "head_width": 4, "use_bias": False, "dtype": "float64"}
    layer = nn.MultiHeadAttention(4, rotary=True, **options)
    y = layer(x)
    with nf.Session(graph) as session:
        actual, weights, output = session.run([y, *layer.variables])
    q, k, v = np.split((x @ weights).reshape(2, 3, 8, 4).swapaxes(1, 2), [4, 6], 1)
    q, k = (rotate(z, np.arange(3)) for z in (q, k))
    mixed = attend(q, k.repeat(2, 1), v.repeat(2, 1))
    assert_close(actual, mixed.swapaxes(1, 2).reshape(2, 3, 16) @ output)


@pytest.fixture
def decoder(graph):
    return nn.MultiHeadAttention(4, causal=True, key_heads=2, rotary=True, dtype="float64")


def empty(batch, capacity):
    return nn.KeyValueCache.empty(batch, capacity, 2, 4, dtype="float64")


def test_a_cache_in_variables_gives_each_padded_sequence_its_own_result(graph, rng, decoder):
    x, real = nf.placeholder("float64", [None, None, 16]), nf.placeholder("bool", [None, None])
    cache = empty(3, 6).as_variables()
    y, after = decoder(x, key_mask=real, cache=cache)
    whole, store, clear = decoder(x), cache.assign(after), cache.clear()
    given = rng.standard_normal((3, 6, 16))
    mask = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]], bool)
    with nf.Session(graph) as session:

        def feed(part):
            return session.run(y, {x: given[:, part], real: mask[:, part]}, targets=[store])

        for _ in range(2):
            actual = np.concatenate([feed(slice(4)), feed(slice(4, 5)), feed(slice(5, 6))], 1)
            for row, found, kept in zip(given, actual, mask, strict=True):
                assert_close(found[kept], session.run(whole, {x: row[None, kept]})[0])
            before = session.get(list(cache))
            with pytest.raises(InvalidArgumentError, match=r"needs 7 slots .* room for 6"):
                feed(slice(1))
            np.testing.assert_equal(session.get(list(cache)), before)
            session.run(clear)
    copies = [c for c in calls_of(plan_for(store, fetches=[y], feeds=[x, real])) if c.kernel]
    assert not [c for c in copies if c.outputs[0].shape == cache.keys.shape]


def test_a_cache_as_a_carry_gives_the_values_and_gradients_of_one_pass(graph, rng, decoder):
    x = nf.placeholder("float64", [None, 5, 16])
    bias = nf.constant(rng.standard_normal((5, 7)))
    whole = decoder(x, mask=bias[:, :5])
    first, cache = decoder(x[:, :2], mask=bias[:2], cache=empty(nf.shape(x)[0], 7))

    def step(cache, row):
        y, cache = decoder(row[0][:, None], mask=row[1], cache=cache)
        return cache, y[:, 0]

    _, rest = nf.scan(step, cache, (nf.swapaxes(x[:, 2:], 0, 1), bias[2:]))
    stepped = nf.concatenate([first, nf.swapaxes(rest, 0, 1)], 1)
    fetches = [[y, *nf.gradients(nf.square(y), [x])] for y in (stepped, whole)]
    with nf.Session(graph) as session:
        assert_close(*session.run(fetches, {x: rng.standard_normal((2, 5, 16))}))


def test_a_cache_is_no_part_of_the_model_and_writing_it_is_not_training(graph, decoder):
    cache = empty(1, 4).as_variables()
    y, after = decoder(nf.ones((1, 1, 16)), cache=cache)
    store = cache.assign(after)
    assert len(graph.model_variables) == len(decoder.variables)
    with nf.MonitoredSession(graph, [nf.hooks.StopAtStep(0)]) as session:
        assert session.should_stop
        session.run(y, targets=[store])
        assert session.get(cache.length) == 1


X, Q = np.zeros((2, 5, 16)), np.zeros((2, 4, 5, 4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda layer: layer(X, cache=empty(2, 4)), "needs 5 slots"),
        (lambda layer: layer(X, cache=empty(3, 9)), r"needs a cache of float64\[2, 2, 9, 4\]"),
        (lambda layer: layer(X, cache=nn.KeyValueCache.empty(2, 9, 2, 4)), "not float32"),
        (lambda layer: layer(X, cache=tuple(empty(2, 9))), "needs a KeyValueCache"),
        (lambda layer: layer(X, X, cache=empty(2, 9)), "to itself"),
        (lambda layer: layer(X, mask=np.ones((5, 5), bool), cache=empty(2, 9)), "9 != 5"),
        (lambda layer: layer(X, positions=np.arange(4)), "5 != 4"),
        (lambda layer: empty(2, 9).clear(), "as_variables"),
        (lambda _: nn.MultiHeadAttention(2)(X, positions=np.arange(5)), "only if it has a rotary"),
        (lambda _: nn.MultiHeadAttention(4, key_heads=3), "3 key heads cannot serve 4"),
        (lambda _: nn.MultiHeadAttention(4, rotary=500.0), "a bool or a function"),
        (lambda _: nn.rotary_embedding(X[..., :3]), "even width"),
        (lambda _: nn.rotary_embedding(X, frequencies=np.ones(9)), "1 to 8 numbers"),
        (lambda _: nn.dot_product_attention(Q, Q[:, :2], Q[:, :2]), "4 != 2"),
        (lambda _: nn.dot_product_attention(Q, Q[:, :3], Q[:, :3], grouped=True), "4 != 3"),
        (lambda _: nn.dot_product_attention(Q, Q[..., :3], Q), "4 != 3"),
        (lambda _: nn.dot_product_attention(Q, Q[:, :, :0], Q[:, :, :0]), "keys, not 0"),
        (lambda _: nn.dot_product_attention(Q, Q, Q, dropout=0.1), "training=True"),
        (lambda _: nn.dot_product_attention(Q, Q, Q, scale=np.inf), "finite number"),
    ],
)
def test_bad_arguments_are_named(decoder, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build(decoder)
