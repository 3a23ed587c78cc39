"""A number that does not fit where it is put is refused, and never wraps around."""

import numpy as np
import pytest
from support import compute

import numflow as nf
from numflow.errors import InvalidArgumentError


@pytest.mark.parametrize("method", ["assign", "assign_add"])
@pytest.mark.parametrize(
    ("given", "dtype", "good", "bad", "message"),
    [
        (
            "int64",
            "int32",
            [-(2**31), 2**31 - 1],
            2**32 + 5,
            "4294967301, which does not fit int32",
        ),
        ("int32", "uint8", [0, 255], -1, "-1, which does not fit uint8"),
        ("float64", "float32", [np.inf, np.nan], -1e300, "a number too large for float32"),
    ],
)
def test_a_tensor_that_does_not_fit_a_variable_fails_the_run(
    graph, method, given, dtype, good, bad, message
):
    x, v = nf.placeholder(given, (2,)), nf.Variable(np.zeros(2, dtype), name="v")
    write = getattr(v, method)(x)
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match=f"'v/{method}' got {message}"):
            session.run(write, {x: [1, bad]})
        assert session.get(v).tolist() == [0, 0]
        np.testing.assert_array_equal(session.run(write, {x: good}), good)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3e9, "int32"),
        (np.float32(2**31), "int32"),
        (2.0**63, "int64"),
        ([2**63, -1], "int64"),
        ([0.0, -1.0], "uint8"),
        ([1.0, np.nan], "int64"),
        (-np.inf, "int32"),
    ],
)
def test_a_constant_that_does_not_fit_its_dtype_is_refused(graph, value, dtype):
    with pytest.raises(InvalidArgumentError, match=f"does not fit {dtype}"):
        nf.constant(value, dtype)


def test_a_float_constant_that_fits_is_truncated_as_in_numpy(graph):
    constants = nf.constant([-0.5, 255.9], "uint8"), nf.constant(-(2.0**63), "int64")
    found = nf.Session(graph).run([*constants, nf.constant([0, 2], "bool")])
    assert [x.tolist() for x in found] == [[0, 255], -(2**63), [False, True]]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nf.Variable(np.uint64(2**63)),
        lambda: nf.Variable(1e300),
        lambda: nf.Variable(np.int32(0)).assign(2**32 + 5),
        lambda: nf.data.Dataset(np.array([2**63], "uint64")),
        lambda: nf.ones(2, "int32") + 2**31,
        lambda: nf.ones(2) * 10**400,
        lambda: nf.where(True, nf.ones(2, "uint8"), -1),
        lambda: nf.pad(nf.ones(2, "uint8"), 1, constant_values=256),
        lambda: nf.scan(lambda c, x: (c + x, None), np.int32(0), np.array([2**32])),
    ],
)
def test_other_numbers_that_do_not_fit_are_refused_when_the_graph_is_built(graph, build):
    with pytest.raises(InvalidArgumentError, match=r"not fit|too large|turns int32\[\] into int64"):
        build()


def test_one_hot_refuses_an_index_beyond_its_depth_and_gives_zeros_for_a_negative_one():
    assert compute(lambda i: nf.one_hot(i, 3), [2, -1]).tolist() == [[0, 0, 1], [0, 0, 0]]
    with pytest.raises(InvalidArgumentError, match="index 3, which is out of range for a depth"):
        compute(lambda i: nf.one_hot(i, 3), [2, 3])


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (nf.nn.sigmoid_cross_entropy, -1),
        (nf.nn.kl_divergence, 2),
        (lambda *a, **k: nf.nn.metrics.binary_accuracy(*a, **k)[0], 2),
        (lambda *a, **k: nf.nn.metrics.recall(*a, **k)[1], np.nan),
        (lambda *a, **k: nf.nn.metrics.AUC(*a, **k).update, 2),
    ],
)
def test_a_target_outside_0_to_1_fails_the_run_unless_its_weight_is_0(graph, function, bad):
    targets, weights = nf.placeholder("float32", (2, 1)), nf.placeholder("float32", (2,))
    result = function(np.zeros((2, 1), "float32"), targets, weights=weights)
    with nf.Session(graph) as session:
        session.run(result, {targets: [[1.0000001], [bad]], weights: [1, 0]})
        with pytest.raises(InvalidArgumentError, match="target that is not from 0 to 1"):
            session.run(result, {targets: [[1], [bad]], weights: [1, 1]})


def test_a_kl_target_that_is_rounded_below_0_counts_as_0():
    logits, targets = np.zeros((2, 2), "float32"), np.float32([[1, -1e-8], [1, 0]])
    np.testing.assert_allclose(compute(nf.nn.kl_divergence, logits, targets), np.log(2), rtol=1e-6)


def test_a_custom_ops_integer_result_that_does_not_fit_fails_the_run(graph):
    x = nf.placeholder("int64", (2,))
    y = nf.custom_op(lambda x: x + 5, dtype="int32")(x, name="shifted")
    with nf.Session(graph) as session:
        assert session.run(y, {x: [1, -(2**31)]}).tolist() == [6, 5 - 2**31]
        with pytest.raises(InvalidArgumentError, match="'shifted' got 4294967301, which does not"):
            session.run(y, {x: [1, 2**32]})
