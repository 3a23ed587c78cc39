"""The array API's creation and manipulation functions, and tensors' methods, against NumPy."""

import numpy as np
import pytest
from support import assert_close, evaluate, run_poisoned

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_gradients

X = np.arange(24.0).reshape(4, 2, 3) % 7 - 2

# Each is a formula for both NumPy and numflow, of `X` and the size of its first axis.
FORMULAS = """
xp.arange(5), xp.arange(n), xp.arange(1, n, 2), xp.arange(-2, n), xp.arange(9, n), xp.arange(3, 0)
xp.arange(7, -3, -3), xp.arange(0.5, 2, 0.25), xp.arange(n, dtype="float32"), xp.arange(2 * n - 1)
xp.arange(2**62, 2**62 + 3), xp.arange(256, dtype="uint8"), xp.arange(0, 1, 0.1)
xp.linspace(0, 1, 7), xp.linspace(2, -1, n, endpoint=False), xp.linspace(3, 4, 1)
xp.linspace(x[0, 0], 9, n), xp.linspace(0, 1, 0), xp.linspace(-5, 5, 4, dtype="int32")
xp.eye(3), xp.eye(n, 3, k=-1), xp.eye(2, n, 1, dtype="bool"), xp.eye(0)
xp.full((n, 2), 3), xp.full(2, True), xp.full(2, 0.1), xp.full_like(x, 2), xp.full(3, x[0, 0, 0])
xp.zeros((n * 2, n + 1, n - 1, n // 3, n * n // n, n + n, 1 + n * 0, 9 - n, 2 * n - n))
xp.tril(x), xp.triu(x, k=1), xp.tril(x.T > 0, -1), xp.triu(x.T, n - 3)
*xp.meshgrid(x[:, 0, 0], x[0, 0]), *xp.meshgrid(x[:, 0, 0], x[0, 0], [1, 2], indexing="ij")
*xp.meshgrid(x[0, 0]), *xp.broadcast_arrays(x[:, :1], x[0] > 0, 1)
xp.asarray([[x[0, 0, 0], 0.1], [2, 3]]), xp.asarray(x, dtype="int32"), xp.asarray([1, 2])
xp.from_dlpack(X), xp.concat([x, x], axis=1), xp.permute_dims(x, (1, 2, 0)), xp.expand_dims(x, 0)
xp.moveaxis(x, 0, -1), xp.moveaxis(x, (0, 1), (2, 0)), xp.flip(x), xp.flip(x, axis=(0, -1))
xp.roll(x, 1), xp.roll(x, -5, axis=0), xp.roll(x, (1, 2), axis=(0, 2)), xp.roll(x, 1, axis=(1, 2))
xp.roll(x, n, axis=2), xp.roll(x, 3, axis=2), xp.roll(x, (1, 1), axis=2), xp.roll(x[:0], 1, axis=0)
xp.tile(x, 2), xp.tile(x, (2, 1, 1, 3)), xp.tile(x, (3, 0, 1)), xp.tile(x[0], (n, 1))
xp.repeat(x, 2), xp.repeat(x, 3, axis=0), xp.repeat(x, [1, 0, 2, 1], axis=0), xp.repeat(x, [2], 1)
xp.repeat(x, n, axis=1), xp.repeat(x, 0, axis=2), *xp.unstack(x, axis=1)
xp.repeat(x, xp.asarray([1, 0, 2]), axis=2), xp.tensordot(x, x.T, 1), x[0, 0].argsort()
xp.diff(x), xp.diff(x, n=2, axis=0), xp.diff(x > 0), xp.diff(x, axis=0, prepend=0, append=x[:1])
x.sum(), x.mean(0), x.max(axis=(0, 1), keepdims=True), x.min(), x.prod(1), x.var(0), x.std(ddof=1)
x.any(0), x.all(), x.argmax(), x.argmin(1), x.cumsum(0), x.clip(0, 2), x.take([1, 0], 1), +x, x.mT
x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1)), x.swapaxes(0, 1), x[:, :1].squeeze(1)
xp.cumulative_sum(x, axis=0, include_initial=True), xp.cumulative_sum(x[0, 0] > 0, dtype="int32")
xp.sum(x, dtype="int32"), xp.prod(x[0], axis=0, dtype="float32"), xp.std(x, axis=0, correction=0.5)
xp.astype(x, xp.int32) << 2, 64 >> abs(x).astype(xp.int64), xp.bitwise_invert(x > 0), xp.pow(x, 3)
xp.positive(x), xp.real(x), xp.conj(x), x[xp.newaxis] * xp.pi + xp.e
(x / 2).round(), x.astype("int32", copy=False), xp.trunc(x > 0)
x.flatten(), x.ravel(), x.repeat(2, axis=1), x.reshape(n, -1), x.reshape(n * 2, 3)
"""


@pytest.mark.parametrize("rows", [4, None])
@pytest.mark.parametrize("line", FORMULAS.strip().splitlines())
def test_a_function_is_numpys(line, rows):
    """The ops' kernels have tests of their own, so their references stand in for them here."""
    with nf.Graph(dtype="float64"):
        x = nf.placeholder("float64", [rows, 2, 3])
        made = eval(f"[{line}]", {"xp": nf, "x": x, "n": nf.shape(x)[0], "X": X})
    expected = eval(f"[{line}]", {"xp": np, "x": X, "n": 4, "X": X})
    for y, actual, wanted in zip(made, evaluate(made, {x: X}), expected, strict=True):
        assert_close(actual, wanted, ulps=4)
        assert rows is None or y.shape == actual.shape


def test_run_time_sizes_in_a_session_and_a_saved_model(tmp_path):
    def formulas(xp, x, n):
        made = xp.tile(x, (2, 1)), xp.repeat(x, 2, 0), xp.roll(x, 1, 0), xp.arange(1, n + 2)
        return dict(
            zip("abcdef", (*made, xp.tril(xp.ones((n, n), "int64")), x.reshape(n, 3)), strict=True)
        )

    with nf.Graph() as graph:
        x = nf.placeholder("float64", [None, 3])
        made = formulas(nf, x, nf.shape(x)[0])
    with nf.Session(graph) as session:
        nf.save(tmp_path / "model", session, {"x": x}, made)
        for value in X[:, 0], X[:1, 0], X[:0, 0]:
            expected = formulas(np, value, len(value))
            np.testing.assert_equal(run_poisoned(session, made, {x: value}), expected)
    np.testing.assert_equal(nf.load(tmp_path / "model")(x=X[:, 0]), formulas(np, X[:, 0], 4))


def test_a_size_below_zero_fails_the_run():
    with nf.Graph() as graph:
        x = nf.placeholder("float64", [None])
        y = nf.zeros((nf.shape(x)[0] - 2) * 3 // 2 + 1)
    with nf.Session(graph) as session:
        assert [len(session.run(y, {x: np.zeros(n)})) for n in (2, 5)] == [1, 5]
        with pytest.raises(InvalidArgumentError, match="size 1 - 2 is negative"):
            session.run(y, {x: [0]})


def test_what_is_known_of_a_shape_stays_known():
    with nf.Graph():
        x = nf.placeholder("float32", [None, 2, 3])
    n = nf.shape(x)[0]
    assert x.reshape(n, -1).shape == (None, 6)
    assert nf.tile(x, (2, 2, 1)).shape == nf.repeat(x, 2, 1).shape == (None, 4, 3)
    assert (x.size, x[0].size, len(x[0]), len(nf.unstack(x, -1))) == (None, 6, 2, 3)
    assert [row.shape for row in x[0]] == [(3,), (3,)]
    with pytest.raises(TypeError, match="no first axis of known size"):
        len(x)
    for function in np.sum, np.mean, np.argmax, np.asarray, lambda x: np.array([x[0], x[0]]):
        with pytest.raises(TypeError, match="has no value until it is run"):
            function(x)


def test_a_device_is_a_graph():
    with nf.Graph():
        x = nf.constant(1.0)
    made = nf.arange(2, device=x.device), nf.empty(2, device=x.device), nf.empty_like(x)
    assert all(y.graph is x.graph for y in made)


def test_repeat_with_counts_in_a_tensor():
    with nf.Graph() as graph:
        x, counts = nf.constant([1.0, 2.0, 3.0]), nf.placeholder("int32", [None])
        y = nf.repeat(x, counts, size=5, fill_value=-1)
        [slope] = nf.gradients(y, [x])
    with nf.Session(graph) as session:
        assert session.run(y, {counts: [0, 3, 2]}).tolist() == [2, 2, 2, 3, 3]
        assert session.run(y, {counts: [2, 0, 1]}).tolist() == [1, 1, 3, -1, -1]
        assert session.run(slope, {counts: [2, 0, 1]}).tolist() == [2, 0, 1]
        for bad, text in ([2, 2, 2], "needs size=6"), ([1, -1, 1], "count -1"), ([1, 1], "2 != 3"):
            with pytest.raises(InvalidArgumentError, match=text):
                session.run(y, {counts: bad})


def test_cumulative_prod_and_its_gradients_at_zeros():
    with nf.Graph() as graph:
        x = nf.placeholder("float64", [2, None])
        y = nf.cumulative_prod(x, axis=1), nf.cumulative_prod(x[0] > 0, include_initial=True)
    with nf.Session(graph) as session:
        for value in X.reshape(2, -1), np.zeros((2, 0)):
            expected = value.cumprod(1), np.cumprod([True, *(value[0] > 0)])
            np.testing.assert_equal(session.run(y, {x: value}), expected)
    check_gradients(nf.cumulative_prod, [2.0, 0.0, 3.0, 0.0, -1.5], order=2)


def test_dtype_functions():
    with nf.Graph(dtype="float64"):
        x, info = nf.constant([1], "int32"), nf.__array_namespace_info__()
    assert x.__array_namespace__(api_version="2023.12") is nf
    assert nf.finfo(nf.float32)[:3] == (32, 2.0**-23, float(np.finfo("float32").max))
    assert nf.iinfo(x) == (32, 2**31 - 1, -(2**31), nf.int32)
    for other in 1, 0.5, True, np.float32(1), np.uint8([1]):
        assert nf.result_type(x, other) == (x + other).dtype
        assert nf.result_type(x > 0, other) == ((x > 0) + other).dtype
    assert (nf.can_cast(x, nf.int64), nf.can_cast(nf.int64, nf.int32)) == (True, False)
    assert list(info.dtypes(kind=("bool", "unsigned integer", nf.int32))) == [
        "int32",
        "uint8",
        "bool",
    ]
    assert info.default_dtypes()["real floating"] == nf.float32
    assert info.default_dtypes(device=x.device)["real floating"] == nf.float64
    assert x.to_device(x.device) is x


def test_logsumexp_is_stable():
    rows = np.array([[1e4, 1e4], [-1e4, -np.inf], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    with nf.Graph() as graph:
        y = nf.logsumexp(x := nf.constant(rows), axis=1)
        fetches = y, nf.gradients(y, [x])[0], nf.logsumexp(x[:, :0], 1, keepdims=True)
    with nf.Session(graph) as session:
        values, slopes, empty = session.run(fetches)
    np.testing.assert_allclose(values, [1e4 + np.log(2), -1e4, -np.inf, np.inf, np.nan])
    np.testing.assert_allclose(slopes[:3], [[0.5, 0.5], [1, 0], [0, 0]])
    assert empty.tolist() == [[-np.inf]] * 5
    check_gradients(nf.logsumexp, [0.5, -2.0, 0.5], order=2)


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        ("nf.arange(0, 3, 0)", "step cannot be 0"),
        ("nf.arange(np.inf)", "finite numbers"),
        ("nf.arange(1e30)", "1e.30 elements"),
        ("nf.arange(257, dtype='uint8')", "256, which does not fit"),
        ("nf.arange(n, 9)", "only `stop`"),
        ("nf.arange(x.argmax())", "entry of nf.shape"),
        ("nf.zeros(n % 2)", "or a formula of such entries"),
        ("nf.zeros(n * -1)", "cannot be -1"),
        ("nf.zeros(n // 0)", "divided by 0"),
        ("nf.zeros(2, device='cuda')", "session chooses"),
        ("nf.full(2, 300, 'uint8')", "does not fit"),
        ("nf.linspace(0, 1, -1)", "cannot be -1"),
        ("nf.eye(2, k=0.5)", "k must be an integer"),
        ("nf.tril(x[0])", "two axes"),
        ("nf.meshgrid(x[0], indexing='yx')", "'xy' or 'ij'"),
        ("nf.asarray([1], copy=False)", "have to copy"),
        ("nf.from_dlpack([1])", "no __dlpack__"),
        ("nf.moveaxis(x, (0, 1), 0)", "cannot go to"),
        ("nf.flip(x, 2)", "out of range"),
        ("nf.unstack(x)", "not known"),
        ("nf.roll(x, (1, 2, 3), (0, 1))", "3 shifts"),
        ("nf.roll(x, 0.5)", "must be an integer"),
        ("nf.tile(x, -1)", "cannot be -1"),
        ("nf.repeat(x, [1, 2], 1)", "one count for each entry"),
        ("nf.repeat(x, -1)", "cannot be -1"),
        ("nf.repeat(x, 1.5)", "must be an integer"),
        ("nf.repeat(x, x.argmax(1), 0)", "need size="),
        ("nf.diff(x, -1)", "n cannot be -1"),
        ("nf.repeat(x, 2, size=-1)", "cannot be -1"),
        ("nf.std(x, correction='1')", "must be a number"),
        ("nf.cumulative_sum(x)", "needs an axis"),
        ("nf.var(x, ddof=1, correction=1)", "only one"),
        ("nf.round(x, 0.5)", "must be an integer"),
        ("x << 1", "not defined for float32"),
        ("nf.finfo(nf.int32)", "takes a float"),
        ("nf.isdtype(nf.int32, 'whole')", "not one of the kinds"),
        ("x.__array_namespace__(api_version='1999.12')", "version must be"),
        ("x.to_device(nf.Graph())", "another graph"),
        ("x[0].mT", "out of range"),
    ],
)
def test_bad_arguments_are_named(formula, text):
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None, 3])
    with graph, pytest.raises(InvalidArgumentError, match=text):
        eval(formula, {"nf": nf, "np": np, "x": x, "n": nf.shape(x)[0]})
