"""Control flow, vmap, remat and linear algebra together. Each test compiles many kernels."""

import gpus
import numpy as np
import pytest
from functions.test_vmap import SEQUENCES, W, X, against_a_loop, assert_all_close
from ops import test_conditional as conditional
from support import assert_close, assert_identical, compute, run_poisoned, state_of

import numflow as nf
from numflow.errors import InvalidArgumentError

la = nf.linalg
FACTORS = np.random.default_rng(0).standard_normal((3, 2, 2))
SPD = FACTORS @ FACTORS.mT + np.eye(2)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with gpus.using("gpu" if gpus.HAS_DRIVER else "host"):
            yield "cuda"


def test_a_factorization_in_remat_in_a_branch_in_a_loop_has_its_gradient(graph, device):
    def f(a):
        def body(state):
            i, y = state
            factor = nf.remat(lambda: la.cholesky(y @ y.T + a))
            return i + 1, nf.cond(y[0, 0] > 1.5, factor, lambda: y * 1.5)

        return nf.sum(nf.sin(nf.while_loop(lambda s: s[0] < 2, body, (0, a), max_steps=3)[1]))

    def in_numpy(a):
        y = a
        for _ in range(2):
            y = np.linalg.cholesky(y @ y.T + a) if y[0, 0] > 1.5 else y * 1.5
        return np.sin(y).sum()

    x, step = nf.placeholder("float64", (None, 2, 2)), FACTORS[0] * 1e-6
    with nf.Session(graph, device=device) as session:
        slopes = session.run(nf.vmap(nf.remat(nf.grad(nf.remat(f))))(x), {x: SPD})
    expected = [(in_numpy(a + step) - in_numpy(a - step)) / 2 for a in SPD]
    np.testing.assert_allclose((slopes * step).sum((1, 2)), expected, 1e-6)


def test_loops_and_branches_in_a_scan_are_those_of_python(graph, rng, device):
    conditional.test_values_and_two_gradients_are_those_of_pythons_control_flow(
        graph, rng, device, conditional.nested
    )


def test_the_float32_kernels_give_numpys_values():
    def results(la, x):
        (w, v), (u, s, vh), (q, r) = la.eigh(x), la.svd(x), la.qr(x)
        return [la.cholesky(x), la.inv(x), la.det(x), la.pinv(x), w, v * v, s, u @ vh, q @ r]

    def both(x):
        return [*results(la, x), la.solve_triangular(x, x)]

    x = SPD.astype("float32")
    expected = [*results(np.linalg, x), np.linalg.solve(np.triu(x), x)]
    assert_all_close(compute(both, x), expected, 1e-4)


def test_a_matrix_function_at_repeated_values_fails_only_its_gradient(graph):
    def root(x):
        w, v = la.eigh(x)
        return v * nf.sqrt(w) @ v.T

    x = nf.placeholder("float64", (None, 2, 2))
    roots, slopes = nf.vmap(root)(x), nf.vmap(nf.jacobian(nf.remat(root)))(x)
    with nf.Session(graph) as session:
        assert np.isfinite(session.run(slopes, {x: SPD})).all()
        assert_close(session.run(roots, {x: [np.eye(2)]})[0], np.eye(2))
        with pytest.raises(InvalidArgumentError, match=r"(?s)repeated values.*test_compositions"):
            session.run(slopes, {x: [SPD[0], np.eye(2)]})


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_a_scan_is_batched_step_by_step(in_axes):
    def recurrence(xs, w):
        def step(carry, x):
            state, count = carry
            state = nf.tanh(state @ w + x * count)
            return (state, count + 1), state

        (last, count), states = nf.scan(step, (nf.zeros(4, "float64"), np.float64(1)), xs)
        return states * last / count

    arrays = (SEQUENCES, W) if in_axes[0] == 0 else (SEQUENCES[0], np.stack([W, W.T, -W]))
    against_a_loop(recurrence, in_axes, *arrays)


def test_batched_loops_nest_take_any_number_of_examples_and_are_saved(graph, tmp_path):
    def collatz(n):
        def body(state):
            n, steps = state
            return nf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return nf.while_loop(lambda state: state[0] != 1, body, (n, np.int64(0)))[1]

    n = nf.placeholder("int64", [None, 2])
    with nf.Session(graph) as session:
        nf.save(tmp_path / "model", session, {"n": n}, {"steps": nf.vmap(nf.vmap(collatz))(n)})
    with nf.load(tmp_path / "model") as model:
        assert model(n=[[1, 27], [6, 7]])["steps"].tolist() == [[0, 111], [8, 16]]
        assert model(n=np.zeros((0, 2), int))["steps"].shape == (0, 2)


def test_hessians_compose_and_take_run_time_sizes(graph):
    def f(x):
        return nf.sum(nf.scan(lambda c, v: (c + v, c * v * v), np.float64(0), x)[1])

    x = nf.placeholder("float64", [None, None])
    hessians = nf.vmap(nf.hessian(f))(x)
    [third] = nf.gradients(nf.sum(hessians), [x])
    with nf.Session(graph) as session:
        actual = session.run([hessians, third], {x: X})
    upper = 2 * np.triu(np.ones((4, 4)), 1) * X[:, None]
    expected = upper + upper.swapaxes(1, 2) + 2 * (X.cumsum(1) - X)[:, None] * np.eye(4)
    assert_all_close(actual, [expected, np.tile([6.0, 8, 10, 12], (3, 1))])


def test_results_do_not_depend_on_threads_or_fetches(graph, rng):
    x = nf.constant(rng.standard_normal((512, 64), "float32"))
    dense = nf.nn.Dense(64)
    body = lambda h: nf.cond(nf.mean(h) > 0, lambda: nf.tanh(dense(h)), lambda: h * 0.5 + 0.1)  # noqa: E731
    y = nf.while_loop(lambda h: nf.std(h) > 0.1, body, x, max_steps=4)
    train, states = nf.optimizers.SGD(0.1).minimize(nf.mean(y * y)), []
    for threads, fetches in (1, None), (3, y):
        with nf.Session(graph, threads=threads, seed=0) as session:
            for _ in range(2):
                session.run(fetches, targets=train)
            states.append(state_of(session))
    assert_identical(*states)


def test_results_of_a_loop_and_custom_gradients_have_the_same_two_gradients(graph, rng):
    x, w = nf.placeholder("float64", (3, 2)), nf.Variable(rng.standard_normal((2, 2)))
    doubled = nf.custom_gradient(lambda x: (nf.sin(x), lambda dy: 2 * dy * nf.sin(x)))

    def f(x):
        last, rows = nf.scan(lambda c, row: (nf.tanh(c @ w + row), c), x[0], doubled(x))
        return {"last": nf.cond(last[0] > 0, nf.sin, nf.cos, last), "rows": rows, "count": 3}

    found = []
    for wrap in (lambda f: f), nf.remat:
        y = wrap(f)(x + 1)
        first = nf.gradients(nf.sum(y["rows"] * y["last"] * y["count"]), [x, w])
        found.append(first + nf.gradients(nf.sum(first[0] ** 2), [x, w]))
    with nf.Session(graph) as session:
        for pair in zip(
            *run_poisoned(session, found, {x: rng.standard_normal((3, 2))}), strict=True
        ):
            assert_close(*pair)
