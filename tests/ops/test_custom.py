"""Custom gradients and custom ops."""

import math

import numba
import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, compute, plan_for, run_python

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_gradients


@nf.custom_op(gradient=lambda dy, y, a, b: (dy * a / y, dy * b / y))
def hypot(a, b):
    return math.hypot(a, b)


@nf.custom_op
def checked_root(x):
    if x < 0:
        raise ValueError("negative")
    return math.sqrt(x)


@nf.custom_op(shape=lambda x: x, gradient=lambda dy, y, x: running_sum(dy[::-1])[::-1])
def running_sum(x, out):
    for i in range(len(x)):
        out[i] = x[i] + (out[i - 1] if i else 0)


@nf.custom_op(shape=lambda values: (4,), dtype="int32")
def count(values, out):
    for value in values:
        out[value] += 1


@nf.custom_gradient
def opaque_exp(x):
    y = nf.exp(nf.stop_gradient(x))
    return y, lambda dy: dy * y


def test_a_custom_gradient_replaces_the_ordinary_one():
    @nf.custom_gradient
    def scaled(x, shift, *, factor):
        return nf.floor(x) + shift, lambda dy: (dy * factor, dy)

    @nf.custom_gradient
    def clipped(x, limit):
        return x, lambda dy: (nf.clip(dy, -limit, limit), None)

    def model(x, shift):
        y = scaled(x, shift, factor=3)
        [dx, none] = nf.gradients(clipped(x, shift) * 9, [x, shift])
        assert none is None
        return y, dx, *nf.gradients(y, [x, shift])

    found = compute(model, [0.5, 1.5], 2.0)
    assert [x.tolist() for x in found] == [[2, 3], [2, 2], [3, 3], 2]


def test_higher_derivatives_go_through_the_rule_again():
    check_gradients(lambda x: nf.sin(opaque_exp(x)), [0.3, -1.0], order=3)


@pytest.mark.parametrize("in_scan", [False, True])
def test_a_rule_may_check_the_gradient(in_scan):
    @nf.custom_gradient
    def watched(x):
        return x, lambda dy: nf.after(nf.check(dy < 5, "Steep"), dy)

    def slope(x, factor):
        y = nf.scan(lambda c, _: (watched(c), None), x, length=2)[0] if in_scan else watched(x)
        return nf.gradients(y * factor, [x])[0]

    assert compute(slope, 1.0, 4.0) == 4
    with pytest.raises(InvalidArgumentError, match="Steep"):
        compute(slope, 1.0, 6.0)


def test_a_variable_that_is_no_argument_is_an_error_and_not_a_zero(graph):
    x, dense = nf.Variable([[1.0]]), nf.nn.Dense(1)
    y = nf.custom_gradient(lambda x: (dense(x), lambda dy: dy))(x)
    assert nf.gradients(y, [x])[0] is not None
    with pytest.raises(InvalidArgumentError, match=r"uses variable 'dense/.*positional argument"):
        nf.gradients(y, [dense.weights])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "must return .a tensor, its gradient function"),
        (lambda x: (x, lambda dy: (dy, dy)), "has 1 inputs, but its gradient function returns 2"),
        (lambda x: (x, lambda dy: dy[1:]), r"float32\[3\] as input 0, but .* is float32\[2\]"),
        (lambda x: (x, lambda dy: 1.0), "the gradient for it is 1.0"),
    ],
)
def test_a_bad_custom_gradient_is_refused(graph, function, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nf.custom_gradient(function)(nf.ones(3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_scalar_op_broadcasts_and_keeps_its_dtype(rng, dtype):
    a, b = rng.standard_normal((5, 19)).astype(dtype), rng.standard_normal((5, 1)).astype(dtype)
    found = compute(lambda a, b: (hypot(a, b), hypot(a[0, 0], 0.5)), a, b)
    assert_close(found[0], np.hypot(a, b), ulps=2)
    assert_close(found[1], np.hypot(a[0, 0], a.dtype.type(0.5)), ulps=2)


def test_a_scalar_op_fuses_into_a_matmul_with_its_neighbours(graph):
    w = nf.Variable(np.eye(2, dtype="float32"))
    y = nf.square(hypot(w @ w * 3, 4))
    assert len(calls_of(plan_for(fetches=[y]))) == 1
    with nf.Session(graph) as session:
        assert session.run(y).tolist() == [[25, 16], [16, 25]]


def test_custom_ops_have_first_and_second_gradients(rng):
    check_gradients(hypot, rng.standard_normal((2, 3)), rng.standard_normal(3), order=2)
    check_gradients(lambda x: nf.sin(running_sum(x)), rng.standard_normal(4), order=2)


@nf.custom_op(shape=lambda flags: ())
def has_a_run_of_two(flags, out):
    for i in range(1, len(flags)):
        out[()] |= flags[i - 1] and flags[i]


def test_an_array_op_may_give_a_scalar_and_take_booleans():
    found = compute(lambda x: (has_a_run_of_two(x), has_a_run_of_two(~x)), [True, False, False])
    assert found == (False, True)


def test_a_missing_gradient_is_an_error_and_not_a_zero(graph):
    x = nf.Variable(1.0)
    with pytest.raises(InvalidArgumentError, match=r"checked_root.* has no gradient"):
        nf.gradients(checked_root(x), [x])
    assert nf.gradients(nf.stop_gradient(checked_root(x)) * x, [x])[0] is not None


def test_an_exception_ends_the_native_loop_and_changes_nothing(graph, capfd):
    x = nf.Variable(np.arange(20, 3, -1, "float32"))
    train = nf.group(x.assign(x - 1), nf.Variable(x).assign(checked_root(x)))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match=r"(?s)root.*ValueError: negative.*test_c"):
            session.loop(train, 100)
        assert session.get(x)[-1] == -1
        assert np.isnan(session.run(checked_root(x * np.nan))).all()
    assert capfd.readouterr() == ("", "")


def test_a_run_fails_with_the_exception_that_the_function_raised():
    @nf.custom_op(shape=lambda x: x)
    def refusing(x, out):
        if x[0] < 0:
            raise np.linalg.LinAlgError("Not positive definite.", x[0])

    with pytest.raises(InvalidArgumentError, match=r"refusing.*LinAlgError.*positive") as caught:
        compute(lambda x: refusing(-refusing(x) - x), np.float32([3, 1]))
    assert type(caught.value.__cause__) is np.linalg.LinAlgError
    assert caught.value.__cause__.args == ("Not positive definite.", -3)


def test_the_exception_reaches_the_caller_from_a_helper_thread():
    x = np.ones(400_000, "float32")
    x[-1] = -1
    with pytest.raises(InvalidArgumentError, match="ValueError: negative"):
        compute(checked_root, x, threads=2)


def test_an_op_has_the_outside_values_of_the_time_when_it_was_applied(graph):
    table = np.float32([2])
    scaled = numba.njit(lambda x: x * table[0])
    op, x = nf.custom_op(lambda x: scaled(x)), nf.constant(1.0)
    with nf.Session(graph) as session:
        assert session.run(double := op(x)) == 2
        table[0] = 3
        assert session.run([double, op(x)]) == [2, 3]
        table[0] = 4
        late = op(x)
        table[0] = 5
        with pytest.raises(InvalidArgumentError, match=r"scaled\.table, which has changed"):
            session.run(late)


def test_only_the_lanes_that_hold_data_can_fail():
    @nf.custom_op
    def largest_over(n):
        if n == 0:
            raise ZeroDivisionError
        return (2**31 - 1) // n

    assert compute(largest_over, np.int32([1, 2, 3])).tolist() == [2**31 - 1, 2**30 - 1, 715827882]
    with pytest.raises(InvalidArgumentError, match="raised ZeroDivisionError"):
        compute(largest_over, np.int32([1, 0, 3]))


def test_a_function_is_never_called_on_a_vectors_spare_lanes():
    @nf.custom_op
    def collatz(n):
        steps = 0
        while n != 1:  # For ever, from 0.
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    assert compute(collatz, [1, 6, 27]).tolist() == [0, 8, 111]


def test_an_array_op_starts_from_zeros_and_cannot_write_out_of_bounds():
    assert_identical([compute(lambda x: count(x[::2]), [3, 9, 3, 9, 0])], [np.int32([1, 0, 0, 2])])
    with pytest.raises(InvalidArgumentError, match=r"count.*IndexError: index is out of bounds"):
        compute(count, [1, 4])


def test_a_shape_rule_may_compute_with_run_time_sizes(graph):
    @nf.custom_op(shape=lambda x, scale: (x[0] - 1, x[1]))
    def differences(x, scale, out):
        for i, j in np.ndindex(out.shape):
            out[i, j] = (x[i + 1, j] - x[i, j]) * scale[()]

    x = nf.placeholder("float32", (None, 2))
    y = differences(x, 2)
    assert y.shape == (None, 2)
    with nf.Session(graph) as session:
        for rows in 1, 5:
            value = np.arange(2 * rows).reshape(rows, 2) ** 2
            np.testing.assert_array_equal(session.run(y, {x: value}), 2 * np.diff(value, axis=0))
        with pytest.raises(InvalidArgumentError, match=r"shape rule that gives \[-1, 2\]"):
            session.run(y, {x: np.zeros((0, 2))})


def test_custom_ops_train_inside_a_scan(graph):
    w = nf.Variable(np.ones(3))
    end, _ = nf.scan(lambda c, _: (hypot(c, running_sum(w)), None), np.ones(3), length=3)
    train = nf.optimizers.Adam(0.05).minimize(nf.sum((end - 7) ** 2))
    with nf.Session(graph) as session:
        session.loop(train, 1000)
        assert session.get(w) == pytest.approx([4, 0, 0], abs=1e-2)


def _writes_its_input(x, out):
    x[0] = 1


@pytest.mark.parametrize(
    ("op", "x", "message"),
    [
        (nf.custom_op(lambda x: open(x)), 1.0, "open"),  # noqa: SIM115
        (nf.custom_op(lambda x: x * 0.5), 1, "returns float64, not int64"),
        (nf.custom_op(lambda x: (x, x)), 1.0, "one real number"),
        (nf.custom_op(lambda x, out: x + 1, shape=lambda x: x), [1.0], "return nothing"),
        (nf.custom_op(_writes_its_input, shape=lambda x: x), [1.0], "readonly"),
    ],
)
def test_what_cannot_be_compiled_is_a_named_error(op, x, message):
    with pytest.raises(InvalidArgumentError, match=f"(?s)cannot be compiled.*{message}.*used at"):
        compute(op, x)


def test_bad_arguments_are_refused_at_once(graph):
    for attempt, message in (
        (lambda: nf.custom_op(math.sin), "takes a Python function"),
        (lambda: nf.custom_op(lambda *xs: 0), "positional arguments"),
        (lambda: nf.custom_op(lambda x, out: None, shape=(3,)), "shape is a function"),
        (lambda: hypot(1.0), "takes 2 inputs, not 1"),
        (lambda: hypot(nf.ones(2), nf.ones(3)), "2 != 3"),
        (lambda: nf.custom_op(lambda x, out: None, shape=lambda x: x[1])([1.0]), "IndexError"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            attempt()


def test_a_function_defined_again_is_a_new_op_and_gets_no_fast_math():
    for offset in 1, 2:
        is_nan = numba.njit(lambda x: x != x, fastmath=True)
        op = nf.custom_op(numba.njit(lambda x: is_nan(x) + offset))  # noqa: B023
        assert compute(op, [np.nan, 0.0]).tolist() == [offset + 1, offset]


def test_no_cache_hides_an_edit_to_a_callee_of_a_callee(tmp_path):
    head = "import numba\n{}\n@numba.njit(cache=True)\n"
    (tmp_path / "middle.py").write_text(head.format("from leaf import f") + "def g(x): return f(x)")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import numflow as nf
        from middle import g
        from numflow.backends.cpu.llvm import loader as kernels
        from support import compute
        g(1.0)
        print(compute(nf.custom_op(lambda x: g(x)), 1.0), kernels.counts["compiled"])
    """
    (tmp_path / "leaf.py").write_text(head.format("") + "def f(x): return x + 1")
    assert run_python(code).out.split()[0] == "2.0"
    (tmp_path / "leaf.py").write_text(head.format("") + "def f(x): return x + 100")
    assert run_python(code).out.split() == ["101.0", "0"]
