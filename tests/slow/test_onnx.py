"""Exported models under onnxruntime."""

import json
import runpy
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import MODELS, example, saved
from op_cases import CASES, Case
from support import ROOT, assert_close, evaluate, examples

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError

NOT_COVERED = {"threefry", "unit_interval", "shuffle", "put"}
# ONNX leaves open what these make of NaN.
ORDERING = {"max", "min", "argmax", "argmin", "top_k", "window_max", "softmax", "log_softmax"}


def exported(folder):
    nf.export_onnx(folder / "model", folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])


def operators(folder):
    return {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}


@pytest.mark.parametrize("name", sorted(CASES))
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
        with pytest.raises(InvalidArgumentError, match=f"{name} .*ONNX export does not cover"):
            exported(tmp_path)
        return
    feeds = case.feeds
    if name in ORDERING:
        feeds = {x: np.where(v != v, v.dtype.type(0), v) for x, v in feeds.items()}
    if name in ("softmax", "log_softmax", "prod"):  # And of infinity and overflow.
        feeds = {x: np.minimum(np.sign(v) if name == "prod" else v, 9) for x, v in feeds.items()}
    [actual] = exported(tmp_path).run(None, {key: feeds[x] for key, x in inputs.items()})
    is_narrowed = name in ("erf", "gelu") and y.dtype == "float64"
    assert_close(actual, evaluate([y], feeds)[0], ulps=2**32 if is_narrowed else 512)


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
    saved(path, lambda x: nf.nn.Dropout(0.5)(x, training=True))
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
