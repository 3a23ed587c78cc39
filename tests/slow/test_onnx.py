"""Exported models under onnxruntime."""

import copy
import json
import runpy
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import MODELS, example, nested_scans, saved
from op_cases import CASES, Case
from support import ROOT, assert_close, evaluate, examples

import numflow as nf
from numflow import nn
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.op import REGISTRY

NOT_COVERED = {"bounded_integer", "log_ndtr", "ndtri_exp", "nextafter"}
NOT_COVERED |= {"threefry", "unit_interval", "shuffle", "put"}
NOT_COVERED |= {"cholesky", "eigh", "lu", "pinv", "qr", "solve_triangular", "svd"}
NOT_COVERED |= (FROM_LU := {"det", "log_det", "lu_solve"})


def without_traps(graph):
    """As on a provider whose `Gather` carries on: a bad index reads some other element."""
    nodes, make = [], onnx.helper.make_node
    for node in graph.node:
        for attribute in node.attribute:
            without_traps(attribute.g) if attribute.HasField("g") else None
        if node.op_type == "Gather":
            axis, own = sum(a.i for a in node.attribute), node.output[0]
            nodes.append(make("Shape", node.input[:1], [f"{own} n"], start=axis, end=axis + 1))
            nodes.append(make("Squeeze", [f"{own} n"], [f"{own} size"]))
            nodes.append(make("Mod", [node.input[1], f"{own} size"], [f"{own} index"]))
            node.input[1] = f"{own} index"
        nodes.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(nodes)


def exported(folder, traps=True):
    nf.export_onnx(folder / "model", folder / "model.onnx")
    if not traps:
        without_traps((model := onnx.load(folder / "model.onnx")).graph)
        onnx.save(model, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])


def operators(folder):
    return {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}


@pytest.mark.parametrize("name", sorted(name for name in CASES if REGISTRY[name].dtypes))
@examples(2)
@given(data=st.data())
def test_each_op_matches_its_reference_or_is_refused(name, data, tmp_path):
    case = Case(data.draw)
    with nf.Graph() as graph:
        y = CASES[name](case)
    inputs = {f"x{i}": x for i, x in enumerate(case.feeds)}
    with nf.Session(graph) as session:
        nf.save(tmp_path / "model", session, inputs, {"y": y})
    if name in NOT_COVERED:
        first = "lu" if name in FROM_LU else name
        with pytest.raises(InvalidArgumentError, match=f"{first} .*ONNX export does not cover"):
            exported(tmp_path)
        return
    feeds = case.feeds
    if name == "prod":  # Where it overflows depends on the order.
        feeds = {x: np.sign(v) for x, v in feeds.items()}
    [actual] = exported(tmp_path).run(None, {key: feeds[x] for key, x in inputs.items()})
    assert_close(actual, evaluate([y], feeds)[0], ulps=512)


@pytest.mark.parametrize("model", MODELS)
def test_layers_scans_and_gradients(model, tmp_path):
    value = example(model)
    expected = saved(tmp_path / "model", model, value.dtype, MODELS[model][0], value)
    results = exported(tmp_path).run([*expected], {"x": value})
    for actual, wanted in zip(results, expected.values(), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("script", "output", "images", "own"),
    [
        ("digits", "logits", "test_images", {"MatMul", "Relu"}),
        ("fashion_mnist", "logits", "test_images", {"MatMul", "Relu"}),
        ("fashion_mnist_cnn", "predicted", "images", {"Conv", "MaxPool", "ArgMax"}),
    ],
)
def test_the_trained_examples(script, output, images, own, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script])
    monkeypatch.setattr(nf.MonitoredSession, "__exit__", lambda *_: None)
    job = runpy.run_path(ROOT / "examples" / f"{script}.py")
    session, x = job["session"], job["x"]
    outputs = {"own": job[output], "logits": job["model"](x / 255, training=False)}
    nf.save(tmp_path / "model", session, {"x": x}, outputs)
    runtime = exported(tmp_path)
    assert own <= operators(tmp_path)
    for rows in 1, 300:
        batch = job[images][:rows].astype(x.dtype)
        expected = session.run(outputs, {x: batch})
        for actual, wanted in zip(runtime.run(None, {"x": batch}), expected.values(), strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4)
    session.close()


def test_a_failed_check_fails_the_run(tmp_path):
    def checked(ids):
        return nf.after(nf.check(ids != 1, "no"), nf.nn.Embedding(3, 2)(ids))

    saved(tmp_path / "model", checked, "int64")
    runtime = exported(tmp_path)
    assert runtime.run(None, {"x": np.array([0, 2])})[0].shape == (2, 2)
    for bad in 3, -1, 1:
        with pytest.raises(Exception, match="out of data bounds"):
            runtime.run(None, {"x": np.array([0, bad])})


def test_preprocessing_is_in_the_metadata(tmp_path):
    saved(tmp_path / "model", nf.nn.softmax, preprocessing={"classes": ["é", "b"]})
    metadata = exported(tmp_path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["preprocessing"]) == {"classes": ["é", "b"]}
    assert "Softmax" in operators(tmp_path)


def test_what_cannot_be_exported_is_named_with_its_line(tmp_path):
    path, target = tmp_path / "model", tmp_path / "model.onnx"
    saved(path, lambda x: nf.nn.Dropout(0.5)(x, training=True), allow_training=True)
    with pytest.raises(InvalidArgumentError, match=r"(?s)random numbers.*at test_onnx.py:\d+"):
        nf.export_onnx(path, target)
    halve = nf.custom_op(lambda x: x / 2, name="halve")
    saved(path, halve)
    with pytest.raises(InvalidArgumentError, match=r"halve.*does not cover"):
        nf.export_onnx(nf.load(path, ops=[halve]), target)
    saved(path, lambda x: {"x": -x})
    with pytest.raises(InvalidArgumentError, match="an input and an output"):
        nf.export_onnx(path, target)
    assert not target.exists()
    saved(path, nf.exp)
    with pytest.raises(FailedPreconditionError, match="Will not replace"):
        nf.export_onnx(path, path)
    with nf.Session(nf.Graph()) as session:
        session.save(target)
    with pytest.raises(FailedPreconditionError, match="Will not replace the checkpoint"):
        nf.export_onnx(path, target)


@pytest.mark.parametrize("is_unfolded", [False, True])
def test_an_export_holds_no_training_rows_and_keeps_its_files_mode(is_unfolded, tmp_path):
    data = np.random.default_rng(0).standard_normal((50, 2), np.float32)
    saved(tmp_path / "model", lambda x: (x - nf.mean(data, 0)) / nf.std(data, 0), shape=(None, 2))
    if is_unfolded:  # The same model, as the first release wrote it.
        whole = (ROOT / "tests/goldens/unfolded_model_v1.safetensors").read_bytes()
        assert data.tobytes() in whole
        (tmp_path / "model").write_bytes(whole)
    (file := tmp_path / "model.onnx").touch(0o600)
    [y] = exported(tmp_path).run(None, {"x": data})
    assert_close(y, (data - data.mean(0)) / data.std(0))
    assert data[0].tobytes() not in file.read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600


def floats(*values):
    return np.array(values, "float32")


ODD = floats([1, np.nan, 3, 2], [np.nan, np.inf, 1, np.nan], [np.inf, 0, np.nan, 1], [-np.inf] * 4)
ODD = np.concatenate([ODD, floats([0, np.inf, 1, -np.inf])])
LARGE = floats(3e9, -3e9, 2**31, -(2**31), 1e19, -1e19, np.inf, -np.inf, np.nan, 255.9, 256, -0.9)
LONG = np.array([[2**53 + 1, 2, 1], [3**19, 3**19, 3], [2**62 + 1, -1, 1], [2**32, 2**31, 0]])
EDGES = {
    "log_sigmoid": (lambda x: nf.log(nn.sigmoid(x)), floats(-15, -17, -20, -80, 0, 3)),
    "erf": (nf.erf, np.array([1e-300, 1e-9, 0.5, -2, 4, 5.5, 6, 30, np.nan, -np.inf])),
    "sum": (lambda x: nf.concatenate([nf.sum(x, 1), nf.sum(x, 0), nf.sum(x)[None]]), LONG),
    "prod": (lambda x: nf.prod(x, 1), LONG),
    "power": (lambda x: x[:, 0] ** x[:, 1], np.array([[3, 39], [-7, 21], [-1, 2**62 + 1], [0, 0]])),
    "long_extremes": (lambda x: nf.stack([nf.max(x, 1), nf.min(-x, 1), nf.argmax(x, 1)]), LONG),
    "long_pairs": (lambda x: nf.stack([nf.maximum(x, 1), nf.minimum(x, 1), nf.sign(x)]), LONG),
    "long_products": (lambda x: nf.cumsum(x, 1) + x @ np.eye(3, dtype="int64"), LONG),
    "no_steps": (lambda x: nn.GRU(3, return_sequences=True)(x), np.ones((2, 0, 1), "float32")),
    "no_outer_steps": (lambda x: nested_scans(x[..., 0])["dx"], np.ones((0, 3, 1), "float32")),
    "pool_in_a_scan": (
        lambda x: nf.scan(lambda c, row: (c, nn.MaxPool1D(2)(row[None])), None, x)[1],
        ODD[..., None],
    ),
    "max_pool": (lambda x: nn.MaxPool1D(2)(x), ODD[..., None]),
    "pool_after_relu": (
        lambda x: nn.MaxPool1D(2)(nn.relu(x * floats(*[1, -1] * 4))),
        ODD[..., None],
    ),
    "argsort": (lambda x: nf.stack([nf.argsort(x), nf.argsort(x, descending=True)]), ODD),
    "at_max": (lambda x: x.at[..., [0, 0, 1]].max(x[..., 1:4]), ODD),
    "at_set": (lambda x: x.at[..., [0, 0, 1]].set(x[..., 1:4]), ODD),
    "top_k": (lambda x: nf.top_k(x, 3)[1], ODD),
    "layer_norm": (lambda x: nn.LayerNorm()(x), floats([1234.56] * 300, [1.7e9] * 300)),
    **{f.__name__: (lambda x, f=f: f(x, 1), ODD) for f in (nf.max, nf.min, nf.argmax, nf.argmin)},
    **{f.__name__: (f, ODD) for f in (nn.softmax, nn.log_softmax)},
    **{t: (lambda x, t=t: nf.cast(x, t), LARGE) for t in ("int32", "int64", "uint8")},
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_give_numflows_own_results(name, tmp_path):
    function, value = EDGES[name]
    shape = (None, None, 1) if value.ndim == 3 else (None, *value.shape[1:])
    expected = saved(tmp_path / "model", function, value.dtype, shape, value)["y"]
    assert_close(exported(tmp_path).run(None, {"x": value})[0], expected)


def _checked_steps(x):
    return nf.scan(lambda c, v: (nf.after(nf.check(v < 5, "no"), c + v), None), 0.0, x)[0]


# For each: a function, an input that it takes, and one that it refuses.
REFUSALS = {
    "check": (lambda x: nf.after(nf.check(x > 0, "no"), x), [1, 2], [1, -2]),
    "in_a_scan": (_checked_steps, [1, 2, 3], [1, 7, 3]),
    "embedding": (lambda x: nn.Embedding(3, 2)(x.astype("int32")), [0, 2], [0, 3]),
    "take": (lambda x: nf.take(floats(1, 2), x.astype("int64")), [-2, 1], [0, 2]),
    "scatter": (lambda x: nf.scatter_add(floats(1, 2), x.astype("int64"), x), [-2, 1], [0, 2]),
    "one_hot": (lambda x: nf.one_hot(x.astype("int64"), 3), [-1, 2], [3]),
    "index_pairs": (lambda x: nf.constant(ODD)[x.astype("int64"), [0, 2]], [0, 0], [0, 5]),
    "position": (lambda x: x[2], [1, 2, 3], [1, 2]),
    "added_sizes": (lambda x: x + x[:1], [1], [1, 2, 3]),
    "known_size": (lambda x: x + floats(1, 2), [1, 2], [1]),
    "broadcast": (lambda x: nf.broadcast_to(x[:1], nf.shape(x)), [1], [1, 2]),
    "reshape": (lambda x: nf.reshape(x, nf.shape(x[:2])), [1, 2], [1, 2, 3]),
    "empty_max": (nf.max, [1], []),
    "empty_softmax": (lambda x: nf.sum(nn.softmax(x)), [1], []),
    "window": (lambda x: nf.sum(nn.AvgPool1D(3)(x[None, :, None])), [1, 2, 3], [1, 2]),
}


@pytest.mark.parametrize("traps", [True, False])
@pytest.mark.parametrize("name", REFUSALS)
def test_what_numflow_refuses_fails_or_gives_nan(name, traps, tmp_path):
    function, good, bad = REFUSALS[name]
    expected = saved(tmp_path / "model", function, value=good)["y"]
    with pytest.raises(InvalidArgumentError):
        nf.load(tmp_path / "model")(x=floats(*bad))
    runtime = exported(tmp_path, traps)
    assert_close(runtime.run(None, {"x": floats(*good)})[0], expected)
    if traps or name == "reshape":
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            runtime.run(None, {"x": floats(*bad)})
    else:
        assert np.unique(np.isnan(runtime.run(None, {"x": floats(*bad)})[0])).tolist() == [True]


def test_a_failed_check_gives_no_integer_where_gather_does_not_trap(tmp_path):
    saved(tmp_path / "model", lambda x: nf.argmax(nf.after(nf.check(x > 0, "no"), x)))
    runtime = exported(tmp_path, traps=False)
    assert runtime.run(None, {"x": floats(1, 2)})[0] == 1
    with pytest.raises(Exception, match="cannot be reshaped"):
        runtime.run(None, {"x": floats(1, -2)})
