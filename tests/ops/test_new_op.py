"""An op that is defined in one place works everywhere, with nothing registered anywhere else."""

import json
import math

import numpy as np
import pytest
from support import assert_close, evaluate

import numflow as nf
from numflow import discovery
from numflow.errors import DataLossError, InvalidArgumentError
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind, Op, expect
from numflow.ops import stored
from numflow.proto.graph_pb2 import GraphDef
from numflow.runtime.checkpoints import file_format
from numflow.saved.reading import GRAPH

ROWS = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def define_polar():
    """Two results: the rows of `x` scaled to the length `radius`, and their former lengths."""

    def rule(functions):
        def both(x, radius):
            lengths = functions.sqrt(functions.sum(x * x, -1))
            return x * radius / lengths[..., None], lengths

        return both

    def grad(dy, y, i):
        radius = y.attrs["radius"]
        unit, lengths = build.sibling(y, 0) / radius, build.sibling(y, 1)
        if y.attrs["result"] == 1:
            return dy[..., None] * unit
        return (dy - unit * nf.sum(dy * unit, -1, keepdims=True)) * radius / lengths[..., None]

    return Op(
        "polar",
        Kind.COMPOSITE,
        lambda x, radius: (x, x[:-1]),
        rule(np),
        grad,
        dtypes="T -> T T, T: float",
        attributes={"radius": stored.real},
        check=lambda x, radius: expect(x.ndim, "an axis"),
        expand=rule(nf),
    )


@pytest.fixture
def polar():
    yield define_polar()
    del REGISTRY["polar"]


@pytest.fixture
def model(polar, tmp_path):
    """The path of a saved model with both results, and their values for `ROWS`."""
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None, 3])
        scaled, lengths = build.call_all(polar, x, radius=2.0)
    with nf.Session(graph) as session:
        outputs = {"scaled": scaled, "lengths": lengths}
        nf.save(tmp_path / "model", session, {"x": x}, outputs)
        return tmp_path / "model", session.run(outputs, {x: ROWS})


def test_each_result_matches_the_reference_and_can_be_fed_alone(polar):
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None, 3])
        scaled, lengths = results = build.call_all(polar, x, radius=2.0, name="polar")
    assert [(y.name, y.shape) for y in results] == [("polar/0", (None, 3)), ("polar/1", (None,))]
    with nf.Session(graph) as session:
        expected = evaluate(results, {x: ROWS})
        for actual, wanted in zip(session.run(results, {x: ROWS}), expected, strict=True):
            assert_close(actual, wanted)
        total = session.run(scaled + lengths[:, None], {x: ROWS, lengths: np.ones(5)})
        assert_close(total, expected[0] + 1)


def test_the_gradients_of_the_results_add_up(polar):
    with nf.Graph() as graph:
        x = nf.constant(ROWS, "float64")
        both = (
            build.call_all(polar, x, radius=2.0),
            [polar.expand(x, radius=2.0, result=i) for i in (0, 1)],
        )
        slopes = [nf.gradients(nf.sum(nf.sin(a)) + nf.sum(b * b), x)[0] for a, b in both]
    with nf.Session(graph) as session:
        assert_close(*session.run(slopes))


def test_building_applies_the_dtype_rule_and_the_check(polar):
    with nf.Graph():
        with pytest.raises(InvalidArgumentError, match=r"int64\[1\].*\(float\) -> float, float"):
            build.call_all(polar, nf.constant([1]), radius=2.0)
        with pytest.raises(InvalidArgumentError, match="needs an axis"):
            build.call_all(polar, nf.constant(1.0), radius=2.0)


def test_it_saves_and_loads(model):
    path, expected = model
    with nf.load(path) as loaded:
        np.testing.assert_equal(loaded(x=ROWS), expected)


def test_it_exports_through_its_expansion(model):
    reference = pytest.importorskip("onnx.reference")
    path, expected = model
    nf.export_onnx(path, file := path.with_suffix(".onnx"))
    results = reference.ReferenceEvaluator(str(file)).run([*expected], {"x": ROWS})
    for actual, wanted in zip(results, expected.values(), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("result", 2, "an integer from 0 to 1"),
        ("result", -1, "an integer from 0 to 1"),
        ("result", 1, r"recorded as float32\[None, 3\]"),
        ("radius", "2", "'radius'.*needs a float"),
        ("turns", math.pi, r"the attributes \['radius', 'result'\]"),
    ],
)
def test_a_damaged_node_is_refused(model, key, value, complaint):
    arrays, notes = file_format.read_whole(path := model[0])
    graph = GraphDef.FromString(arrays[GRAPH].tobytes())
    next(x for x in graph.node if x.op == "polar").attr[key].s = json.dumps(value).encode()
    arrays[GRAPH] = np.frombuffer(graph.SerializeToString(), np.uint8)
    file_format.write(path, arrays, notes)
    with pytest.raises(DataLossError, match=complaint):
        nf.load(path)


def test_loading_imports_the_plugins_to_find_an_unknown_op(model, monkeypatch):
    path, expected = model
    del REGISTRY["polar"]
    with pytest.raises(DataLossError, match="an op that this numflow has"):
        nf.load(path)
    monkeypatch.setattr(discovery, "installed_plugins", define_polar)
    with nf.load(path) as loaded:
        np.testing.assert_equal(loaded(x=ROWS), expected)


def test_a_faulty_record_is_refused_and_not_registered():
    with pytest.raises(ValueError, match="not a dtype rule"):
        Op("faulty", Kind.COMPOSITE, lambda x: x, dtypes="T -> real")
    with pytest.raises(ValueError, match="must be a composite"):
        Op("faulty", Kind.MAP, lambda x: x, dtypes="T -> T T")
    assert "faulty" not in REGISTRY
