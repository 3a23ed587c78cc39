"""Accuracy and edge cases of the CPU kernels, at sizes that the property tests do not reach."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_identical, compute, examples, run_python

import numflow as nf
from numflow.backends.cpu.kernels.matmul import sparse
from numflow.ops.stateful import hashing

FUNCTIONS = {
    "exp": (nf.exp, np.exp),
    "expm1": (nf.expm1, np.expm1),
    "log": (nf.log, np.log),
    "log1p": (nf.log1p, np.log1p),
    "tanh": (nf.tanh, np.tanh),
    "sin": (nf.sin, np.sin),
    "cos": (nf.cos, np.cos),
    "erf": (nf.erf, np.vectorize(math.erf)),
    "sigmoid": (nf.nn.sigmoid, lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_transcendental_has_a_small_relative_error_over_the_whole_range(name, dtype, rng):
    ours, reference = FUNCTIONS[name]
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.tiny) + 3, np.log(info.max) - 0.01, 20_000))
    edges = [0, 1, np.inf, np.nan, info.max, np.log(info.max) - 1e-3, np.log(info.max) + 1e-3]
    x = np.concatenate([sizes, rng.uniform(0, 8, 20_000), rng.uniform(0, 800, 5000), edges])
    x = np.concatenate([x, -x]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = reference(x.astype("float64")).astype(dtype)
    np.testing.assert_allclose(compute(ours, x), expected, rtol=8 * info.eps, atol=2 * info.tiny)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize(
    "sizes",
    [
        (7, 5, 0),
        (13, 600, 33),
        (600, 70, 256),
        (1100, 70, 40),
        (130, 1030, 300),
        (9, 530, 10),
        (1500, 9, 11),
        (1, 70, 150),
        (3, 70, 150),
        (50, 520, 1),
    ],
)
def test_blocked_matmul_in_every_layout(sizes, dtype, rng):
    m, k, n = sizes
    a, b, bias = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((m, k), (k, n), n))
    arrays = a, a.T.copy(), b, b.T.copy(), np.repeat(b, 2, 1), bias

    def products(a, a_t, b, b_t, b_spread, bias):
        return [x @ y + bias for x in (a, a_t.T) for y in (b, b_t.T, b_spread[:, ::2])]

    for result in compute(products, *arrays):
        np.testing.assert_array_equal(result, a @ b + bias, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@examples(2)
@given(
    st.tuples(*[st.integers(1, 20) | st.integers(20, 200) | st.integers(500, 1200)] * 3),
    st.tuples(*[st.sampled_from([0.05, 0.4, 1])] * 2),
    st.integers(1, 3),
)
def test_products_of_any_size_and_density_are_exact(dtype, sizes, densities, threads):
    (m, k, n), rng = sizes, np.random.default_rng(0)
    a, b, bias = (
        (rng.integers(-4, 5, shape) * (rng.random(shape) < density)).astype(dtype)
        for shape, density in zip(((m, k), (k, n), n), (*densities, 1), strict=True)
    )

    def products(a, a_t, b_t, bias):
        return [x @ y + bias for x in (a, a_t.T) for y in (nf.constant(b), b_t.T)]

    for result in compute(products, a, a.T.copy(), b.T.copy(), bias, threads=threads):
        np.testing.assert_array_equal(result, a @ b + bias, strict=True)


def test_large_results_are_the_same_on_any_number_of_threads(rng):
    a, b = rng.standard_normal((301, 700), "float32"), rng.standard_normal((700, 333), "float32")

    def work(a, b):
        c = nf.tanh(a @ b)
        return [c, nf.sum(c, 0), nf.sum(c, 1), a.T @ c, nf.take(c, np.arange(333) % 7, 1)]

    for threads in 2, 5:
        assert_identical(compute(work, a, b, threads=threads), compute(work, a, b, threads=1))


@pytest.mark.parametrize("shape", [(10_000_000,), (2_000_000, 2)])
def test_a_long_float32_sum_is_as_accurate_as_numpys_pairwise_sum(shape, rng):
    for x in np.full(shape, 0.1, "float32"), rng.random(shape, "float32"):
        exact = x.sum(0, dtype="float64")
        numpys = np.abs(np.ascontiguousarray(x.T).sum(-1) - exact)
        ours = np.abs(compute(lambda x: nf.sum(x, 0), x) - exact)
        assert np.all(ours <= np.maximum(numpys, 2 * np.spacing(exact.astype("float32"))))


def test_nan_and_inf_pass_through_a_fused_kernel_as_in_numpy():
    x = np.array([1, np.nan, np.inf, -np.inf, -2, np.nan, 0, 3, 4, np.nan], "float32")

    def work(lib, relu, x):
        y = x * 2 + 1
        return [lib.isnan(y), lib.maximum(y, 2), lib.minimum(2, y), relu(y), lib.argmax(y)]

    actual = compute(lambda x: work(nf, nf.nn.relu, x), x)
    for ours, theirs in zip(actual, work(np, lambda y: np.maximum(y, 0), x), strict=True):
        assert_close(ours, theirs)


def test_square_roots_are_correctly_rounded(rng):
    """Every float32 from 1 up to 4, which covers all mantissas; all sizes; special values."""
    every = np.arange(2**24, dtype="uint32") + np.float32(1).view("uint32")
    sizes = np.sort(rng.integers(2**23, 255 * 2**23, 200_000, "uint32"))
    special = np.float32([0, -0.0, np.inf, -np.inf, -1, np.finfo("float32").max])
    mixed = np.where(np.arange(6)[:, None] * 3 == np.arange(16), special[:, None], 2).astype("f4")
    for x in every.view("float32"), sizes.view("float32"), mixed.ravel():
        with np.errstate(invalid="ignore"):
            expected = np.sqrt(x)
        found = compute(nf.sqrt, x)
        is_same = found.view("uint32") == expected.view("uint32")
        assert np.all(is_same | (np.isnan(found) & np.isnan(expected)))


def test_integer_division_never_traps():
    lowest = np.iinfo("int64").min
    a, b = np.array([7, -7, lowest, 5]), np.array([0, 2, -1, -3])
    quotient, rest = compute(lambda a, b: (a // b, a % b), a, b)
    assert (quotient.tolist(), rest.tolist()) == ([0, -4, lowest, -2], [0, 1, 0, -1])


def test_casts_to_integers_saturate():
    x = np.array([np.nan, 1e20, -1e20, -1.9], "float32")
    assert compute(lambda x: x.astype("int32"), x).tolist() == [0, 2**31 - 1, -(2**31), -1]


def test_threefry_gives_the_published_answer():
    def word(low, high):
        return np.array([low, high], "uint32").view("int64")

    result = compute(hashing.mix, word(0x13198A2E, 0x03707344), word(0x243F6A88, 0x85A308D3))
    assert result == word(0xC4923A9C, 0x483DF7A0)


def test_the_callers_floating_point_mode_is_restored():
    compute(nf.exp, np.zeros(3, "float32"))
    assert np.float32(1e-38) * np.float32(0.01) > 0


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_kernels_for_other_vector_widths(vector_bytes):
    """LLVM splits vectors that are wider than the machine's, so every width runs anywhere."""
    run_python(f"""
        import numpy as np, numflow as nf, support
        from backends.cpu import test_convolution_kernels, test_kernels
        from numflow.backends.cpu.llvm import processor as host
        host.vector_bytes = lambda: {vector_bytes}
        rng = np.random.default_rng(0)
        for sizes in (130, 1030, 420), (9, 530, 10):
            test_kernels.test_blocked_matmul_in_every_layout(sizes, "float32", rng)
        test_kernels.test_skipping_zeros_changes_no_bit((300, 600, 260), "float32", rng)
        test_convolution_kernels.check_ragged_channels()
        job = support.classifier(dropout=0)
        with nf.Session(job.graph) as session:
            session.loop(job.train, 300)
            assert session.run(job.loss, {{job.x: job.features, job.y: job.labels}}) < 0.1
    """)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(70, 150, 131), (65, 33, 700), (600, 1100, 90)])
def test_skipping_zeros_changes_no_bit(sizes, dtype, rng):
    m, k, n = sizes
    a, b, bias = (rng.standard_normal(shape, dtype) for shape in ((m, k), (k, n), n))
    few_a, few_b = (x * (rng.random(x.shape) < 0.08) for x in (a, b))
    a[3, 5], a[-1, -1], b[7, 2], b[-1, -1], few_a[9, 9] = np.inf, np.nan, -np.inf, np.nan, np.nan
    a[0], few_b[:, 0] = np.finfo(dtype).tiny, -abs(few_b[:, 0]) / 1e3  # They underflow to -0.

    def products(a, a_t, b, b_t, bias):
        return [z for x in (a, a_t.T) for y in (b, b_t.T) for z in (x @ (y * 1) + bias, x @ y)]

    for x, y in (few_a, b), (a, few_b):
        arrays = x, x.T.copy(), y, y.T.copy(), bias
        with mock.patch.object(sparse, "MIN_PRODUCTS", math.inf):
            dense = compute(products, *arrays)
        for expected, found in zip(dense, compute(products, *arrays, threads=1), strict=True):
            np.testing.assert_array_equal(found, expected)
            assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(dense[1], x @ y, atol=1e-3)
