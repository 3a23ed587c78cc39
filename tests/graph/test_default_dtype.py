"""`Graph(dtype=)`, the one setting for float64."""

import pickle

import numpy as np
import pytest
from support import evaluate

import numflow as nf


def test_a_float64_graph_makes_no_float32():
    layers = nf.nn.Dense(4), nf.nn.BatchNorm(), nf.nn.Dropout(0.0), nf.nn.LayerNorm()
    model = nf.nn.Sequential(*layers, nf.nn.MultiHeadAttention(2), nf.nn.Conv1D(2, 1))
    with nf.Graph(dtype="float64") as graph:
        ids = nf.placeholder("uint8", [None, 3])
        loss = nf.mean(model(nf.nn.Embedding(5, 4)(ids), training=True))
        nf.optimizers.Adam(0.1).minimize(loss)
        tenth, weight = nf.constant([0.1]), nf.Variable(0.1)
        made = [nf.zeros(2), nf.ones(2), nf.random.uniform(2), nf.random.normal(2), tenth, weight]
        made.append(nf.data.Dataset([0.1, 0.2]).batch(1).next())
    made += [loss, ids * 0.1, ids / 3, nf.exp(ids), nf.one_hot(ids, 5), nf.nn.softmax(ids)]
    assert {x.dtype.name for x in made} == {"float64"}
    assert "float32" not in {x.dtype.name for x in graph.variables}
    assert layers[0].dtype == graph.dtype == "float64"
    with nf.Session(graph) as session:
        assert session.run([tenth, weight]) == [np.float64(0.1)] * 2


def test_a_given_dtype_wins():
    with nf.Graph(dtype="float64"):
        x = nf.constant(np.ones((2, 2), "float32"))
        made = x * 0.1, nf.exp(x), nf.nn.Dense(2, dtype="float32")(x), nf.zeros(2, "float32")
    assert {x.dtype.name for x in made} == {"float32"}


def test_the_dtype_of_a_graph_is_a_float():
    with pytest.raises(nf.errors.InvalidArgumentError, match="must be a float, not int32"):
        nf.Graph(dtype="int32")
    with pytest.raises(nf.errors.InvalidArgumentError, match="must be a float, not int32"):
        nf.function(nf.exp, dtype="int32")


def test_a_float64_function_and_its_gradient_make_no_float32():
    dense = nf.nn.Dense(1)
    f = nf.function(lambda a: dense(a * nf.constant([[0.1]]))[0, 0] * 0 + a * a, dtype="float64")
    assert (f(0.1), nf.grad(f)(0.1), dense.dtype) == (0.1 * 0.1, 0.2, "float64")
    assert nf.function(lambda a: (dense(nf.ones((1, 1))), a))(0.1)[1].item() == 0.1
    assert pickle.loads(pickle.dumps(nf.function(abs, dtype="float64")))(0.1).item() == 0.1
    with pytest.raises(nf.errors.InvalidArgumentError, match="Give both the same dtype"):
        nf.function(lambda a: nf.function(abs, dtype="float64")(a))(0.1)


def test_a_function_in_a_float64_graph_does_not_round_python_floats():
    with nf.Graph(dtype="float64"):
        x = nf.constant([1])
        [y] = evaluate([nf.function(nf.multiply)(0.1, x)], {})
    assert y.tolist() == [0.1]
