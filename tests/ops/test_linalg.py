"""`nf.linalg` against NumPy: values, hard gradients, failures, and LAPACK's threads."""

import concurrent.futures
from functools import partial

import gpus
import numpy as np
import pytest
import scipy.linalg
import threadpoolctl
from support import assert_identical, compute, evaluate, finish, start_python

import numflow as nf
from numflow.backends import lapack
from numflow.errors import InvalidArgumentError
from numflow.graph.walk import ancestors

la, cuda = nf.linalg, gpus.fixture("host")
RANDOM = np.random.default_rng(0)
A, B, TALL = (RANDOM.standard_normal(shape) for shape in ((2, 4, 4), (2, 4, 3), (2, 5, 3)))
SPD = A @ A.mT + np.eye(4)
ORDERS = 1, -1, 2, -2, np.inf, -np.inf


def by_references(function, *arrays, static=True):
    """Computed op by op in NumPy, which compiles nothing. The registry's tests check each op."""
    with nf.Graph():
        xs = [nf.placeholder(x.dtype, x.shape if static else [None] * x.ndim) for x in arrays]
        result = function(*xs)
    parts = list(result) if isinstance(result, tuple | list) else [result]
    found = evaluate(parts, dict(zip(xs, arrays, strict=True)))
    return found if isinstance(result, tuple | list) else found[0]


def gradient(loss):
    return lambda x: nf.gradients(loss(x), x)[0]


def close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


CALLS = [
    ("cholesky", [SPD], {}),
    ("cholesky", [SPD], {"upper": True}),
    ("cholesky", [np.where(np.tri(4), SPD, np.nan)], {}),
    ("cholesky", [np.triu(SPD)], {"upper": True}),
    ("cross", [B, TALL[0, 0]], {}),
    ("cross", [B.mT, A[:, :3]], {"axis": -2}),
    ("det", [A], {}),
    *(("diagonal", [TALL], {"offset": k}) for k in (-6, -1, 0, 1)),
    ("eigvalsh", [A], {}),
    ("inv", [A], {}),
    *(("matrix_norm", [TALL], {"ord": p, "keepdims": p == 2}) for p in ("fro", "nuc", *ORDERS)),
    ("matrix_rank", [B @ B.mT], {}),
    ("matrix_rank", [A], {"rtol": np.array([0.1, 0.6])}),
    ("matrix_transpose", [B], {}),
    ("norm", [TALL], {}),
    ("norm", [TALL[0]], {"ord": 1}),
    ("norm", [TALL], {"axis": 1, "ord": 3}),
    *(("norm", [TALL], {"axis": (2, 0), "ord": p, "keepdims": True}) for p in (None, *ORDERS)),
    ("outer", [A[0, 0], B[0, 0]], {}),
    ("pinv", [B @ B.mT], {}),
    ("pinv", [TALL], {"rtol": 0.5}),
    *(("qr", [x], {"mode": mode}) for x in (TALL, TALL.mT) for mode in ("reduced", "complete")),
    ("slogdet", [A], {}),
    *(("solve", [a, b], {}) for a, b in ((A, B), (A[0], B), (A, B[0]), (A, B[0, :, 0]))),
    *(("svd", [x], {"full_matrices": full}) for x in (TALL, TALL.mT) for full in (True, False)),
    ("svdvals", [TALL], {}),
    *(("tensordot", [A, A.T], {"axes": axes}) for axes in (0, 1, 2, ([0, -1], [2, 0]), (1, 1))),
    ("trace", [TALL], {"offset": -1}),
    ("trace", [(9 * A).astype("int32")], {"dtype": "float32"}),
    ("vecdot", [A, A[0]], {"axis": -2}),
    *(("vector_norm", [TALL], {"axis": (0, 2), "ord": p}) for p in (0, 0.5, 3, *ORDERS)),
]


@pytest.mark.parametrize("static", [True, False])
def test_the_functions_give_numpys_values(static):
    for name, arrays, options in CALLS:
        expected = getattr(np.linalg, name)(*arrays, **options)
        call = lambda *xs: getattr(la, name)(*xs, **options)  # noqa: B023, E731
        actual = by_references(call, *arrays, static=static)
        pairs = zip(actual, expected, strict=True) if type(actual) is list else [(actual, expected)]
        for found, wanted in pairs:
            assert found.dtype == wanted.dtype, (name, options)
            close(found, wanted)
    for n in -3, 0, 1, 6:
        power = by_references(lambda x, n=n: la.matrix_power(x, n), A, static=static)
        close(power, np.linalg.matrix_power(A, n))
    for lower in True, False:
        x = by_references(lambda a, b, k=lower: la.solve_triangular(a, b, lower=k), A[0], B)
        close(x, [scipy.linalg.solve_triangular(A[0], b, lower=lower) for b in B])
    assert {name for name, _, _ in CALLS} | {"eigh", "matmul", "matrix_power"} == {*la.__all__} - {
        "solve_triangular"
    }


@pytest.mark.parametrize("shape", [(2, 150, 70), (2, 70, 150), (2, 0, 3), (2, 3, 0)])
def test_the_kernels_factor_large_and_empty_matrices(shape):
    def factors(x):
        return la.svd(x), la.qr(x, mode="complete"), la.eigh(nf.tril(x @ x.mT))

    x = RANDOM.standard_normal(shape)
    with nf.Graph() as graph:
        results = factors(fed := nf.placeholder("float64", [None] * 3))
    with nf.Session(graph) as session:
        (u, s, vh), (q, r), (w, v) = session.run(results, {fed: x})
    close(u[..., : s.shape[1]] * s[:, None] @ vh[:, : s.shape[1]], x)
    close(q @ r, x)
    close(v * w[:, None] @ v.mT, x @ x.mT)
    for basis in u, vh, q, v:
        close(basis @ basis.mT, np.broadcast_to(np.eye(basis.shape[1]), basis.shape))


def projector(vectors):
    return vectors @ vectors.mT


def polar(x):
    u, _, vh = la.svd(x, full_matrices=False)
    return u @ vh


def square_root(x, count=None):
    w, v = la.eigh(x)
    return v[..., count:] * nf.sqrt(w[..., None, count:]) @ v[..., count:].mT


def shrunk(x, count=None):
    u, s, vh = la.svd(x, full_matrices=count is not None)
    return u[..., :count] * nf.tanh(s[..., None, :count]) @ vh[..., :count, :]


ROTATION = np.linalg.qr(A[0])[0]
SMOOTH = {
    "repeated eigenvalues": (
        lambda x: projector(la.eigh(x).eigenvectors[:, :3]),
        ROTATION * [1, 1, 1, 2] @ ROTATION.T,
    ),
    "the components above them": (
        lambda x: square_root(x, -1),
        ROTATION * [1, 1, 1, 2] @ ROTATION.T,
    ),
    "a low rank above them": (lambda x: shrunk(x, 1), ROTATION[:, :3] * [2, 1, 1]),
    "a factor of one triangle": (la.cholesky, np.tril(SPD)),
    "a function of one triangle": (square_root, np.tril(SPD)),
    "a sum over them": (lambda x: nf.sum(nf.exp(la.eigvalsh(x))), np.eye(3)),
    "repeated singular values": (polar, ROTATION[:, :3]),
    "their pseudo-inverse": (la.pinv, ROTATION[:3]),
    "their sum": (lambda x: la.matrix_norm(x, ord="nuc"), ROTATION),
    "a null space": (lambda x: projector(la.svd(x).Vh[3:].T), TALL[0].T),
    "a left null space": (lambda x: projector(la.svd(x).U[:, 2:]), TALL[0]),
    "a complete basis": (lambda x: projector(la.qr(x, mode="complete").Q[:, 2:]), TALL[0]),
    "a complete triangle": (lambda x: la.qr(x, mode="complete").R, TALL[0]),
    "a wide triangle": (lambda x: la.qr(x, mode="complete").R, TALL[0].T),
    "a singular determinant": (la.det, np.array([[1.0, 2], [2, 4]])),
    "a nilpotent one": (la.det, np.eye(7, k=1)),
    "that of zero": (la.det, np.zeros((1, 1))),
    "a shared matrix": (lambda x: la.solve(x[:, None], B), A),
    "a lower triangle": (lambda x: la.solve_triangular(x, B, lower=True), SPD[0]),
    "a diagonal": (lambda x: la.diagonal(x, offset=-1), TALL),
    "a norm": (lambda x: la.vector_norm(x, axis=1, ord=3) + la.norm(x, axis=1), TALL),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_are_right_wherever_the_loss_is_smooth(name):
    function, x = SMOOTH[name]
    weights = RANDOM.standard_normal(by_references(function, x).shape)
    loss, step = lambda x: nf.sum(function(x) * weights), 1e-6 * RANDOM.standard_normal(x.shape)
    up, down = (by_references(loss, x + sign * step) for sign in (1, -1))
    close(np.sum(by_references(gradient(loss), x) * step) * 1e6, (up - down) * 5e5, 1e-6)


def test_a_gradient_that_repeated_values_leave_incomplete_is_refused():
    def logarithm(x):
        w, v = la.eigh(x)
        return (v * nf.log(w) @ v.T)[1, 0]  # The gradients for both `w` and `v` are 0.

    def forward(t):
        return nf.gradients(square_root(np.eye(4) + t[..., None] * SPD), t, mode="forward")

    twice = ROTATION * [1, 1, 2, 3] @ ROTATION.T
    for function, x in [
        (gradient(square_root), twice),
        (gradient(nf.vmap(square_root)), np.stack([SPD[0], twice])),
        (gradient(logarithm), np.eye(4)),
        (gradient(gradient(lambda x: nf.log(la.eigvalsh(x)))), twice),
        (gradient(shrunk), twice),
        (gradient(shrunk), ROTATION[:, :2] * [1, 0]),
        (forward, np.zeros((2, 1))),
    ]:
        with pytest.raises(ValueError, match="repeated values"):
            by_references(function, x, static=function is forward or x.ndim > 2)


ROW_BY_ROW = [
    *(la.cholesky, la.det, la.inv, la.pinv, la.eigvalsh, la.svdvals, la.trace, polar),
    lambda x: la.eigh(x).eigenvectors ** 2,
    lambda x: la.qr(x).Q + la.qr(x).R,
    lambda x: la.slogdet(x).logabsdet,
    lambda x: la.solve(x, x[..., :2] ** 2) + la.solve_triangular(x, B[..., :2]),
    lambda x: la.matrix_power(x, 2),
    lambda x: la.matrix_norm(x, ord=1) + la.matrix_norm(x, ord=2) + la.matrix_norm(x),
    lambda x: la.vector_norm(x, axis=2, ord=3),
    lambda x: la.cross(x[:, 0, :3], x[:, 1, :3]),
    lambda x: nf.vecdot(x, x) + la.solve(SPD, x)[..., 0],
]


def test_forward_mode_agrees_with_reverse_mode_to_the_second_order():
    for function in ROW_BY_ROW:

        def derivatives(t, mode, function=function):
            y = nf.sin(function(SPD + t[..., None] * A) / 9)
            [first] = nf.gradients(y, t, mode=mode)
            return first, *nf.gradients(first, t, mode=mode)

        t = np.array([[0.01], [0.02]])
        close(*(by_references(partial(derivatives, mode=x), t) for x in ("forward", "reverse")))


def test_vmap_factors_a_shared_matrix_once():
    for solve in la.solve, la.solve_triangular:
        with nf.Graph():
            y = nf.vmap(partial(solve, nf.constant(A)))(nf.constant(np.stack([B, 2 * B, -B])))
        assert max(x.ndim for x in ancestors([y]) if x.shape[-2:] == (4, 4)) == 3
        close(evaluate([y], {})[0][2], -by_references(solve, A, B))


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 30), ("float64", 300)])
def test_norms_neither_overflow_nor_underflow(dtype, exponent):
    sizes = np.array([10.0**exponent, 10.0**-exponent, 0, 1, np.inf, np.nan])
    x = (sizes[:, None] * [3, -4]).astype(dtype)

    def norms(x):
        found = [la.vector_norm(x, axis=1, ord=p) for p in (2, 3, -2)]
        return [(y, nf.gradients(y, x)[0]) for y in found]

    for p, (found, slope) in zip((2, 3, -2), compute(norms, x), strict=True):
        unit = (3.0**p + 4.0**p) ** (1 / p)
        np.testing.assert_allclose(found, sizes * unit, rtol=1e-6)
        direction = (np.array([3, 4]) / unit) ** (p - 1) * [1, -1]
        close(slope[:4], np.outer([1, 1, 0, 1], direction), 1e-6)


def test_a_singular_matrix_has_a_determinant():
    x = np.stack([np.ones((4, 4)), np.diag([1e200, -1e-200, 1e200, 1e-200])])
    det, (sign, logarithm) = compute(lambda x: (la.det(x), la.slogdet(x)), x)
    close([det, sign, logarithm], [np.linalg.det(x), *np.linalg.slogdet(x)])


FAILURES = {
    "cholesky": (la.cholesky, -SPD[0], "that is not positive definite"),
    "solve": (lambda x: la.solve(x, B), np.ones((4, 4)), "that is singular"),
    "inv": (la.inv, np.zeros((4, 4)), "that is singular"),
    "solve_triangular": (lambda x: la.solve_triangular(x, B), np.eye(4, k=1), "that is singular"),
    "det": (la.det, np.full((4, 4), np.nan), "that holds NaN"),
    "eigvalsh": (la.eigvalsh, np.full((4, 4), np.inf), "that holds NaN"),
    "qr": (lambda x: la.qr(x).R, np.full((4, 4), np.nan), "that holds NaN"),
    "svdvals": (la.svdvals, np.diag([np.inf, 1, 1, 1]), "that holds NaN"),
    "pinv": (la.pinv, np.full((4, 4), np.nan), "that holds NaN"),
}


def check_failure(name, device):
    function, bad, complaint = FAILURES[name]
    with nf.Graph() as graph:
        x, total = nf.placeholder("float64", [None] * 3), nf.Variable(np.float64(0))
        add = total.assign_add(nf.sum(function(x)))
    with nf.Session(graph, device=device) as session:
        before = session.run(add, {x: SPD})
        message = rf"(?s){name} got a matrix {complaint}.*at index 1 of.*test_linalg.py"
        with pytest.raises(InvalidArgumentError, match=message):
            session.run(add, {x: [SPD[0], bad]})
        assert session.run(add, {x: SPD}) == 2 * before


@pytest.mark.parametrize("name", FAILURES)
def test_a_matrix_that_cannot_be_factored_fails_the_run(name):
    check_failure(name, "cpu")


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: la.cholesky(B), "cholesky.*must be square"),
        (lambda: la.svd(np.ones(3)), "svd.*a matrix"),
        (lambda: la.solve(A, TALL), "solve.*4 != 5"),
        (lambda: la.solve(A, np.ones((3, 4, 1))), "solve.*2 != 3"),
        (lambda: la.solve(A, 1.0), "solve.*right side"),
        (lambda: la.qr(A, mode="r"), "qr.*mode"),
        (lambda: la.pinv(A, rtol=np.ones(3)), "pinv.*2"),
        (lambda: la.matrix_power(A, 0.5), "matrix_power.*integer"),
        (lambda: la.matrix_norm(A, ord=3), "matrix_norm.*ord"),
        (lambda: la.vector_norm(A, ord="fro"), "vector_norm.*ord"),
        (lambda: la.norm(A, 2), "norm.*one axis or two"),
        (lambda: la.cross(A, A), "cross.*3 numbers"),
        (lambda: la.outer(A, A), "outer.*vectors"),
        (lambda: nf.vecdot(A, A[..., :1]), "vecdot.*4 != 1"),
        (lambda: nf.tensordot(A, A, axes=4), "tensordot.*count"),
        (lambda: nf.tensordot(A, A, axes=([0], [1])), "tensordot.*2 != 4"),
        (lambda: la.svd(nf.zeros((30_000, 30_000))), "svd.*23,000"),
    ],
)
def test_bad_arguments_are_refused(graph, build, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        build()


def test_a_matrix_is_factored_once_for_all_results_and_gradients():
    with nf.Graph() as graph:
        x = nf.Variable(A[0])
        u, s, vh = la.svd(x)
        terms = la.solve(x, B), la.inv(x), la.slogdet(x)[1], la.det(x), u @ vh, s, la.pinv(x)
        slope = nf.gradients(sum(map(nf.sum, terms)), x)
        lines = nf.Session(graph).explain(slope).splitlines()
    assert [sum(line.split()[:1] == [op] for line in lines) for op in ("lu", "svd")] == [1, 1]
    assert sum(node.op.name == "lu" for node in ancestors(slope)) > 1


def training(device):
    """Each update needs a Cholesky factor in each step of a scan."""
    with nf.Graph() as graph:
        scale = nf.Variable(np.float64(1))

        def step(total, x):
            return total + nf.sum(la.cholesky(x * scale)), total

        total, _ = nf.scan(step, nf.constant(0.0, "float64"), SPD)
        train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.01), 2).minimize(total)
    with nf.Session(graph, device=device) as session:
        session.loop(train, 3)
        session.run(train, options=nf.RunOptions(trace_level=3), run_metadata=nf.RunMetadata())
        found = session.get(scale)
    expected = 1
    for _ in range(3):
        expected -= 0.01 * np.linalg.cholesky(SPD).sum() / (2 * expected**0.5)
    close(found, expected)


def branches_and_loops(device):
    """Only the branch that is taken factors, and a failure ends a loop that would never end."""
    with nf.Graph() as graph:
        x = nf.placeholder("float64", [None] * 3)
        safe = nf.cond(x[0, 0, 0] > 0, la.cholesky, nf.negative, x)
        root = nf.while_loop(
            lambda y: nf.max(abs(y @ y - x)) > 1e-12, lambda y: (y + la.solve(y, x)) / 2, x
        )
        endless = nf.while_loop(lambda y: y[0, 0, 0] < np.inf, la.cholesky, x)
    with nf.Session(graph, device=device) as session:
        close(session.run(safe, {x: -SPD}), SPD)
        close(session.run(safe, {x: SPD}), np.linalg.cholesky(SPD))
        close(session.run(root, {x: [np.diag([4.0, 9])]}), [np.diag([2, 3])])
        with pytest.raises(InvalidArgumentError, match="not positive definite"):
            session.run(endless, {x: -SPD})


def test_factorizations_run_in_scans_and_loops():
    training("cpu")
    branches_and_loops("cpu")


def test_on_cuda_the_host_factors(cuda):
    training("cuda")
    if gpus.IS_THOROUGH:
        branches_and_loops("cuda")
    check_failure("cholesky", "cuda")


def blas_threads():
    return [x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"]


def test_no_thread_count_changes_a_bit_and_the_users_own_is_kept():
    x = RANDOM.standard_normal((2, 200, 200))

    def factor(threads):
        with nf.Graph() as graph:
            fed = nf.placeholder("float64", [None] * 3)
            results = [la.inv(fed), la.eigh(fed).eigenvectors]
        with nf.Session(graph, threads=threads) as session:
            return session.run(results, {fed: x})

    with threadpoolctl.threadpool_limits(1, "blas"):
        expected = factor(1)
    with threadpoolctl.threadpool_limits(3, "blas"):
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            for found in pool.map(factor, [1, 2, 2]):
                assert_identical(found, expected)
        assert 1 in lapack.on_one_thread(blas_threads)
        with pytest.raises(ZeroDivisionError):
            lapack.on_one_thread(divmod, 1, 0)
        assert set(blas_threads()) == {3}


def test_scipy_is_imported_only_to_factor_and_numba_only_to_compile():
    nf.function(la.inv)(np.eye(3)[None])
    script = """
        import sys, numpy as np, numflow as nf
        with nf.Graph():
            nf.linalg.inv(np.eye(3))
        print("scipy" in sys.modules)
        print(nf.function(nf.linalg.inv)(np.eye(3)[None]).sum(), "numba" in sys.modules)
    """
    assert finish(start_python(script)).out.split() == ["False", "3.0", "False"]
