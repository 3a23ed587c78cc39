"""The tiled attention kernels, at sizes with several tiles and blocks."""

import numpy as np
import pytest
from support import assert_identical, compute, evaluate, run_poisoned, run_python

import numflow as nf
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run import partition
from numflow.ops.nn import attention
from numflow.runtime.session import engine_of


def masks_for(rng, batch, heads, queries, keys):
    """Pairs of a mask and a bias: dense, shared by rows, strided, and with empty blocks."""
    dense = rng.random((batch, heads, queries, keys)) < 0.7
    dense[..., 3, :] = dense[..., 64:128] = False
    padding = (np.arange(keys) < rng.integers(0, keys, (batch, 1, 1, 1))) & (np.arange(keys) > 4)
    yield dense, rng.standard_normal((heads, queries, keys))
    yield padding, rng.standard_normal((batch, 1, 1, keys))
    yield rng.random((queries, 1)) < 0.8, rng.standard_normal((queries, 1))


def check(dtype, batch, key_heads, group, queries, keys, widths, has_extras, threads=(1, 3, 7)):
    """Compares the results and all gradients with NumPy's, and between numbers of threads."""
    rng, heads = np.random.default_rng(0), key_heads * group
    sizes = (heads, queries, widths[0]), (key_heads, keys, widths[0]), (key_heads, keys, widths[1])
    with nf.Graph() as graph:
        inputs = [nf.placeholder(dtype, (None, n, None, None)) for n, _, _ in sizes]
        feeds = {
            x: rng.standard_normal((batch, *size), dtype)
            for x, size in zip(inputs, sizes, strict=True)
        }
        # The values are read backwards along both axes.
        views = [nf.swapaxes(x, 1, 2) for x in (*inputs[:2], inputs[2][:, :, ::-1, ::-1])]
        variants, fetches = [{}], []
        if has_extras:
            last = nf.arange(queries)[:, None] + (keys - queries) // 2
            counter = nf.arange(batch * heads * queries).reshape(batch, heads, -1, 1) * keys
            common = {"last": last, "rate": nf.constant(0.2, dtype), "stream": nf.constant(-7)}
            variants = [
                common | {"counter": counter + (2**32 - 500), "mask": nf.constant(mask)}
                | {"bias": nf.constant(bias, dtype)}
                for mask, bias in masks_for(rng, batch, heads, queries, keys)
            ]  # fmt: skip
        for extras in variants:
            results = attention.attention(*views, 0.4, group, **extras)
            wanted = inputs + ([extras["bias"]] if extras else [])
            fetches += *results, *nf.gradients(nf.sin(results[0]), wanted)
    found = []
    for count in threads:
        with nf.Session(graph, threads=count) as session:
            found.append(run_poisoned(session, fetches, feeds))
        assert_identical(found[-1], found[0])
    for actual, expected in zip(found[0], evaluate(fetches, feeds), strict=True):
        tolerance = 200 * np.finfo(dtype).eps
        size = max(np.abs(expected[expected > -1e30]).max(initial=0), 1)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * size)


@pytest.mark.parametrize(
    "problem",
    [
        ("float32", 2, 2, 3, 45, 150, (5, 19), True),
        ("float32", 1, 2, 4, 125, 201, (32, 32), False),
        ("float64", 1, 1, 1, 70, 3, (9, 99), False),
        ("float32", 3, 2, 2, 1, 139, (32, 32), False),
    ],
)
def test_the_kernels_match_numpy_with_the_same_bits_on_any_threads(problem, monkeypatch):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 100)
    check(*problem)


def test_masked_values_change_no_gradient_however_large(rng):
    mask, arrays = np.arange(40) % 10 != 5, rng.standard_normal((3, 1, 40, 8), "float32")

    def gradients(*inputs):
        return nf.gradients(nf.nn.dot_product_attention(*inputs, mask=mask), inputs)

    expected = compute(gradients, *arrays)
    arrays[2, :, ~mask] = 3e38
    np.testing.assert_array_equal(compute(gradients, *arrays), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "is_tiled"),
    [(1, None, False, False), (64, 2, False, False), (8, 8, False, True), (1, 64, True, True)],
)
def test_a_few_queries_or_keys_among_many_use_plain_products(queries, keys, causal, is_tiled):
    with nf.Graph():
        query, key = (nf.placeholder("float32", (None, 2, n, 8)) for n in (queries, keys))
        y = nf.nn.dot_product_attention(query, key, key, causal=causal)
        fetches = y, *nf.gradients(y, [query, key])
    with nf.Session(y.graph) as session:
        assert ("matmul" not in session.explain(fetches)) == is_tiled


def test_training_needs_memory_in_proportion_to_the_length():
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", [1, None, 128])
        layer = nf.nn.MultiHeadAttention(4, causal=True, key_heads=1)
        train = nf.optimizers.SGD(0.1).minimize(nf.mean(nf.square(layer(x))))
    sizes = []
    for length in 2048, 8192:
        with nf.Session(graph, threads=1) as session:
            session.run(train, {x: np.ones((1, length, 128), "float32")})
            device = engine_of(session).device
            sizes.append(sum(memory.nbytes for memory in (device.arena, *device._scratch)))
    assert sizes[1] < 4.5 * sizes[0]
    assert sizes[1] < 8192 * 8192  # A quarter of one head's scores.


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_other_vector_widths(vector_bytes):
    if vector_bytes != processor.vector_bytes():
        run_python(f"""
            from backends.cpu import test_attention_kernel as tests
            tests.processor.vector_bytes = lambda: {vector_bytes}
            tests.check("float32", 1, 1, 2, 21, 75, (5, 19), True, threads=[1])
        """)
