"""Building graphs: dtypes, shapes, names, and errors at the line that builds the op."""

import copy
import pickle
import re
import threading

import numpy as np
import pytest
from support import assert_close, compute

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError


def test_an_error_names_the_op_the_shapes_and_the_line(graph):
    hidden, w_out = nf.placeholder("float32", [32, 128]), nf.placeholder("float32", [64, 10])
    with pytest.raises(InvalidArgumentError) as caught:
        nf.matmul(hidden, w_out, name="logits")
    assert re.fullmatch(
        r"matmul 'logits' cannot take float32\[32, 128\] and float32\[64, 10\]: 128 != 64\.\n"
        r'  built at test_graph.py:\d+: nf.matmul\(hidden, w_out, name="logits"\)',
        str(caught.value),
    )


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x: x + np.ones(4), "3 != 4"),
        (lambda x: nf.sum(x, 2), "axis 2 is out of range"),
        (lambda x: nf.sum(x, (0, -2)), "repeated"),
        (lambda x: nf.reshape(x, (4, -1)), "6 elements"),
        (lambda x: nf.reshape(x, (None, 3)), "nf.shape"),
        (lambda x: nf.transpose(x, (0,)), "all 2 axes"),
        (lambda x: nf.concatenate([x, x.T]), "3 != 2"),
        (lambda x: nf.concatenate([]), "at least one"),
        (lambda x: nf.max(x[:0]), "empty axis"),
        (lambda x: nf.take(x, [0.5]), "must be integers"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[::0], "step"),
        (lambda x: x[x > 0], "nf.where"),
        (lambda x: x[[0, 0], [0, 0, 0]], "slice"),
        (lambda x: x & x, "not defined for float32"),
        (lambda x: x.astype("uint8") + 300, "300"),
        (lambda x: x.astype("complex64"), "not supported"),
        (lambda x: nf.constant("text"), "<U4"),
        (lambda x: nf.constant([[1], [2, 3]]), "not an array"),
        (lambda x: nf.constant(1e300), "too large"),
        (lambda x: nf.placeholder("float32", [-1, 3]), "None"),
        (lambda x: nf.Variable(np.zeros(3)).assign(x), r"float64\[3\]"),
        (lambda x: nf.Variable(0).assign(0.5), "must be int64"),
        (lambda x: nf.group(x) + x, "has no value"),
        (lambda x: nf.nn.softmax_cross_entropy(x, x), "integers"),
        (lambda x: nf.nn.softmax_cross_entropy(x, [0, 1, 2]), "2 != 3"),
        (lambda x: nf.nn.squared_error(x, x[0]), "number of axes"),
        (lambda x: nf.gradients(x > 0, [x]), "only floats"),
    ],
)
def test_a_bad_op_is_refused_where_it_is_built(graph, build, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        build(nf.placeholder("float32", [2, 3]))


def test_python_scalars_never_widen(graph):
    x, pixels, count = (nf.placeholder(dtype, []) for dtype in ("float32", "uint8", "int32"))
    results = x * 0.1, x**2.5, pixels + 1, pixels / 255, count * 0.5, count // 2, nf.constant(1.0)
    expected = "float32 float32 uint8 float32 float32 int32 float32"
    assert [str(result.dtype) for result in results] == expected.split()
    assert (x + np.float64(1)).dtype == (x + np.ones(2)).dtype == (x + count).dtype == "float64"
    assert nf.nn.Dense(2)(np.ones((1, 3))).dtype == "float32"
    assert nf.nn.Dense(2, dtype="float64")(np.ones((1, 3), "uint8")).dtype == "float64"


def test_comparisons_with_python_scalars_are_exact():
    x = np.array([2**24 + 1, 5], "int32")
    above, below = compute(lambda x: (x > float(2**24), x.astype("uint8") < 300), x)
    assert (above.tolist(), below.tolist()) == ([True, False], [True, True])


@pytest.mark.parametrize(
    "expression",
    [
        lambda lib, x: x[1:, ::-2, None, -1],
        lambda lib, x: x[..., [2, 0]],
        lambda lib, x: x[1, np.array([[0], [-1]])],
        lambda lib, x: np.ones(4) - 2**x + x**3 % 2 + 1 / x**4,
        lambda lib, x: x[0, 0] @ x[1].T + x[0] @ x[1, 1],
        lambda lib, x: x @ x[0].T,
        lambda lib, x: lib.mean(x, (0, 2), keepdims=True),
        lambda lib, x: lib.mean(x > 0),
        lambda lib, x: lib.var(x, 1, ddof=1) + lib.std(x),
        lambda lib, x: lib.any(x > 1, 0) ^ lib.all(x > -1, 0),
        lambda lib, x: lib.logical_or(lib.logical_not(x > 0), lib.logical_and(x, x > 1)),
        lambda lib, x: lib.argmax(x) + lib.argmin(x, 1),
        lambda lib, x: lib.clip(x, -0.5, 1),
        lambda lib, x: lib.squeeze(lib.expand_dims(x, (0, 2))) + lib.ones_like(x),
        lambda lib, x: lib.concatenate([x, x[0]], None),
        lambda lib, x: lib.take(x, [23, 0]),
        lambda lib, x: sum(row for row in x).reshape(2, 6),
    ],
)
def test_expression_means_what_it_does_in_numpy(expression, rng):
    x = rng.standard_normal((2, 3, 4))
    assert_close(compute(lambda x: expression(nf, x), x), expression(np, x))


def test_a_tensor_has_no_truth_value_and_is_no_array(graph):
    x = nf.constant([1.0])
    for convert in bool, np.asarray:
        with pytest.raises(TypeError, match="until it is run"):
            convert(x)


def test_a_repeated_name_gets_a_suffix_and_becomes_ambiguous(graph):
    first = nf.constant(1, name="a")
    assert graph["a"] is first
    second = nf.constant(2, name="a")
    assert (second.name, graph["a_1"] is second) == ("a_1", True)
    with pytest.raises(InvalidArgumentError, match="ambiguous"):
        graph["a"]
    nf.mean(first + 1, name="loss")
    with pytest.raises(NotFoundError, match="Did you mean 'loss'"):
        graph["los"]


def test_names_and_messages_stay_text(graph):
    text = '"); import os #\n{0} {value} %s'
    x = nf.placeholder("float32", [], name=text)
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError) as caught:
        session.run(nf.check(nf.Variable(1.0, text * 2) < x, text), {text: 0})
    assert text in str(caught.value)


def test_there_is_no_default_graph_and_each_thread_enters_its_own():
    errors = []

    def build():
        with pytest.raises(FailedPreconditionError, match=r"nf\.Graph") as caught:
            nf.constant(1)
        errors.append(caught)

    with nf.Graph() as graph, graph:
        x = nf.constant(1)
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
    build()
    assert len(errors) == 2
    assert (x + 1).graph is graph


def test_tensors_of_two_graphs_do_not_mix(graph):
    x = nf.constant(1, name="here")
    with nf.Graph(), pytest.raises(InvalidArgumentError, match="'there' belongs to another graph"):
        x + nf.constant(1, name="there")


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_graph_refuses_to_be_copied(graph, duplicate):
    with pytest.raises(TypeError, match="Graph cannot be pickled or copied"):
        duplicate(graph)


def test_a_constant_is_a_copy(graph):
    array = np.ones(2)
    tensors = nf.constant(array), nf.Variable(array)
    array[:] = 5
    with nf.Session(graph) as session:
        assert np.all(np.array(session.run(tensors)) == 1)


def test_gradients_are_none_where_unconnected(graph):
    a, b, c = (nf.Variable(2.0) for _ in range(3))
    count = nf.Variable(3)
    da, *others = nf.gradients(
        a * a * nf.stop_gradient(b) * count.astype("float32"), [a, b, c, count]
    )
    assert others == [None] * 3
    with nf.Session(graph) as session:
        assert session.run(da) == 24


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda x: nf.where(x > 0, 0, nf.exp(x)), [1e10, 1e10]),
        (lambda x: nf.where(x > 0, nf.log(x), 0), [0, -1]),
        (lambda x: nf.sqrt(nf.sum(x * x)), [0, 0]),
        (lambda x: nf.nn.softmax(x) * [1.0, 2.0], [-np.inf, -np.inf]),
        (lambda x: nf.nn.softmax_cross_entropy(x, 0), [1e4, -1e4]),
    ],
)
def test_gradient_is_zero_where_the_plain_chain_rule_gives_nan(function, point):
    gradient = compute(lambda x: nf.gradients(function(x), [x])[0], np.float32(point))
    assert gradient.tolist() == [0, 0]


def test_gradients_at_ties_and_zeros():
    x = np.array([[3.0, 0], [3, 2]])
    of_max, of_prod = compute(lambda x: [nf.gradients(f(x), x)[0] for f in (nf.max, nf.prod)], x)
    assert (of_max.tolist(), of_prod.tolist()) == ([[0.5, 0], [0.5, 0]], [[0, 18], [0, 0]])


def test_python_lists_and_run_time_sizes_take_the_dtype_they_meet(graph):
    wide, x = nf.constant(np.array([0.1])), nf.placeholder("float32", [None])
    assert (nf.sum(x) / nf.shape(x)[0]).dtype == "float32"
    layer = nf.nn.Dense(1, dtype="float64", weight_initializer=1)
    differences = [wide - [0.1], layer([0.1]) - wide, nf.nn.squared_error(wide, [0.1])]
    with nf.Session(graph) as session:
        assert not np.any(session.run(differences))


def test_many_tensors_of_run_time_size_concatenate_and_differentiate(graph):
    x = nf.placeholder("float64", [None])
    joined = nf.concatenate([x * i for i in range(70)])
    with nf.Session(graph) as session:
        value, [gradient] = session.run([joined, nf.gradients(joined**2, [x])], {x: [1, 2]})
    assert value.tolist() == [k * i for i in range(70) for k in (1, 2)]
    assert gradient.tolist() == [2 * k * sum(i * i for i in range(70)) for k in (1, 2)]


def test_an_empty_tensor_can_be_reshaped_to_other_run_time_sizes(graph):
    a, b = nf.placeholder("float32", [None, 0]), nf.placeholder("float32", [None])
    sums = nf.sum(nf.reshape(a, (*nf.shape(b), 0)), 1)
    with nf.Session(graph) as session:
        assert session.run(sums, {a: np.ones((2, 0)), b: np.ones(5)}).shape == (5,)
