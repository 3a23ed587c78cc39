"""`nf.save` and `nf.load`. slow/test_saved_layers.py runs each kind of layer."""

import copy
import pickle
import sys
import types

import numpy as np
import pytest
from golden_model import GOLDENS, ops_in
from hypothesis import given
from hypothesis import strategies as st
from models import saved
from op_cases import CASES, Case
from support import ROOT, assert_identical, classifier, evaluate, examples, run_python

import numflow as nf
from numflow import discovery, nn
from numflow.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NonFiniteError,
    NotFoundError,
)
from numflow.graph.op import REGISTRY
from numflow.runtime.checkpoints import file_format
from numflow.saved import reading, writing

STORED = {name for name, op in REGISTRY.items() if op.dtypes}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("name", sorted(STORED & CASES.keys()))
@examples(0.5)
@given(data=st.data())
def test_every_op_comes_back_the_same(name, data):
    case = Case(data.draw)
    with nf.Graph() as graph:
        y = CASES[name](case)
    inputs = {str(i): x for i, x in enumerate(case.feeds)}
    with nf.Session(graph) as session:
        model = reading.decode("it", *writing.encode(session, inputs, {"y": y}, None))
    back = model.outputs["y"]
    assert (back.dtype, back.shape) == (y.dtype, y.shape)
    feeds = {model.inputs[key]: case.feeds[x] for key, x in inputs.items()}
    assert_identical(evaluate([back], feeds), evaluate([y], case.feeds))


def test_every_op_that_can_be_stored_is_in_a_stored_model():
    assert ops_in(GOLDENS) == STORED, "Store a new model, as tests/golden_model.py says."


@pytest.mark.parametrize("file", GOLDENS, ids=lambda file: file.stem)
def test_a_stored_model_gives_its_recorded_results(file):
    with nf.load(file) as model:
        recorded = model.preprocessing["results"]
        results = model(**{name: model.preprocessing[name] for name in model.inputs})
    assert list(results) == list(recorded)
    for name, result in results.items():
        expected = np.array(recorded[name], result.dtype).reshape(result.shape)
        np.testing.assert_allclose(result, expected, 1e-5, 1e-5, err_msg=name)


def test_a_stored_model_keeps_its_draws_and_its_checks():
    with nf.load(ROOT / "tests/goldens/model_v1.safetensors") as model:
        x = model.preprocessing["x"]
        assert (model(x=x)["random"] != model(x=x)["random"]).all()
        with pytest.raises(InvalidArgumentError, match=r"(?s)negative.*at golden_model.py:\d+$"):
            model(x=np.negative(x))


def test_a_trained_model_gives_the_same_bits_in_another_process(path):
    job = classifier()
    logits, notes = job.model(job.x, training=False), {"mean": np.ones(2), "é": [None, 1.5]}
    with nf.Session(job.graph) as session:
        session.loop(job.train, steps=5)
        nf.save(path, session, {"self": job.x}, {"y": logits}, preprocessing=notes)
        expected = session.run(logits, {job.x: np.ones((3, 8))})
        trained = session.get(job.model.variables)
    code = f"print(nf.load({str(path)!r})(self=[[1] * 8] * 3)['y'].tobytes().hex())"
    assert run_python(f"import numflow as nf; {code}").out.strip() == expected.tobytes().hex()
    with nf.load(path) as model:
        assert model.preprocessing == {"mean": [1, 1], "é": [None, 1.5]}
        assert model.inputs == {"self": (np.float32, (None, 8))}
        assert model.outputs["y"].shape == (None, 3)
        assert repr(model) == "<SavedModel (self: float32[None, 8]) -> (y: float32[None, 3])>"
    assert not any("adam" in name for name in file_format.read(path).arrays)
    with nf.Session(job.graph) as session:
        session.restore(path)
        assert_identical(session.get(job.model.variables), trained)


def test_any_tensor_may_be_an_input_or_an_output(graph, path):
    w = nf.Variable([1.0, 2.0])
    hidden = nf.exp(nf.placeholder("float32", [None]), name="hidden")
    inputs = {"h": "hidden", "w": w, "unused": nf.placeholder("bool", [])}
    with nf.Session(graph) as session:
        nf.save(path, session, inputs, {"h": hidden, "y": -hidden, "again": hidden, "w": w})
    model = nf.load(path)
    results = model(h=[3], w=[4, 5], unused=True)
    assert [*map(list, results.values())] == [[3], [-3], [3], [4, 5]]
    with pytest.raises(
        InvalidArgumentError, match="takes 'h', 'w', 'unused', by name, but got 'H'"
    ):
        model(H=[3])
    with pytest.raises(InvalidArgumentError, match="an array without a name"):
        model([3])
    with pytest.raises(InvalidArgumentError, match=r"'w' is float32\[2\], but .* \[1\]"):
        model(h=[3], w=[4], unused=True)


def test_what_cannot_be_saved_is_refused_with_its_line(graph, path):
    x, w = nf.placeholder("float32", [None], "x"), nf.Variable(0.0, "w")
    batch = nf.data.Dataset(np.ones(3)).batch(2).next()
    stream = nf.data.Dataset.from_iterable(lambda: [[1.0]], ("float32", [1])).next()
    inside = []
    nf.scan(lambda c, v: (inside.append(c + v) or c, None), 0.0, x)
    line = r".*\n.*test_saved_models.py"
    with nf.Session(graph) as session:
        for inputs, y, complaint in [
            ({}, -x, "'x' is needed by the outputs; name it in inputs" + line),
            ({"x": x}, -batch, "is a dataset's batch" + line),
            ({}, -stream, "is a dataset's batch"),
            ({"x": x}, nf.after(w.assign(1), x), "writes to 'w'" + line),
            ({}, nf.ConditionalAccumulator("float32", [1]).take_grad(1), "needs its session"),
            ({"x": x}, inside[0], "each step of a loop"),
            ({"x": x}, nf.group(x), "has no value"),
            ({"a": x, "b": x}, x, "two names"),
            ([x], x, "must be a dict"),
            ({}, nf.zeros((2**21, 2**20)), r"at most 2\*\*40 elements"),
        ]:
            with pytest.raises(InvalidArgumentError, match=complaint):
                nf.save(path, session, inputs, {"y": y})
        loop = []
        loop.append(loop)
        for value in {1, 2}, float("nan"), loop:
            with pytest.raises(InvalidArgumentError, match="preprocessing must be a JSON value"):
                nf.save(path, session, {}, {"y": w}, preprocessing=value)
    assert not path.exists()


def test_only_a_model_is_replaced(graph, path, tmp_path):
    path.touch()
    for number in 1, 2:
        saved(path, nf.negative, preprocessing=number)
    assert (nf.load(path).preprocessing, [*tmp_path.iterdir()]) == (2, [path])
    (text := tmp_path / "notes.txt").write_text("mine")
    with nf.Session(graph) as session:
        session.save(checkpoint := tmp_path / "checkpoint")
    before = checkpoint.read_bytes()
    for other in text, checkpoint, tmp_path:
        with pytest.raises(FailedPreconditionError, match="Will not replace"):
            saved(other, nf.negative)
    assert (text.read_text(), checkpoint.read_bytes()) == ("mine", before)
    with pytest.raises(InvalidArgumentError, match="weights but no model"):
        nf.load(checkpoint)
    with pytest.raises(NotFoundError, match="absent"):
        nf.load(tmp_path / "absent")


def test_custom_ops_are_handed_over_or_come_from_a_plugin(path, monkeypatch):
    def halving():
        return nf.custom_op(lambda x: x / 2, name="this.halve")

    saved(path, halving())
    monkeypatch.delitem(sys.modules, "this", raising=False)
    with pytest.raises(NotFoundError, match=r"custom op 'this\.halve'.*ops="):
        nf.load(path)
    assert "this" not in sys.modules
    assert nf.load(path, ops=[halving()])(x=[3])["y"] == 1.5
    nf.load(path, ops={"this.halve": nf.custom_op(lambda x: x / 2)})
    with pytest.raises(InvalidArgumentError, match=r"results of nf\.custom_op"):
        nf.load(path, ops=[abs])
    with pytest.raises(InvalidArgumentError, match="two custom ops named"):
        saved(path, lambda x: halving()(halving()(x)))

    package, private = types.ModuleType("a_plugin"), types.ModuleType("a_plugin._ops")
    source = "import numflow; halve = numflow.custom_op(lambda x: x / 2, name='this.halve')"
    exec(source, vars(private))
    plugin = discovery.Plugin("a", "a-plugin", "1", package, None)
    monkeypatch.setattr(discovery, "installed_plugins", lambda: [plugin])
    assert nf.load(path).outputs == {"y": (np.float32, (None,))}


def test_export_says_which_extra_it_needs(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(FailedPreconditionError, match=r"numflow-engine\[onnx\]"):
        nf.export_onnx(path, path.with_suffix(".onnx"))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_loaded_model_pickles_and_copies(path, clone):
    saved(path, lambda x: x + nf.random.normal(()), preprocessing=[1])
    with nf.load(path, threads=1) as model:
        path.unlink()
        model(x=[0])
        other = clone(model)
        expected = model(x=[1])["y"]
    assert (other(x=[1])["y"], other.preprocessing) == (expected, [1])


def test_a_pickle_is_checked_as_a_file_is_and_brings_its_custom_ops(path):
    saved(path, halved)
    whole = pickle.dumps(nf.load(path, ops=[halved]))
    assert pickle.loads(whole)(x=[3])["y"] == 1.5
    with pytest.raises(DataLossError, match="not a sound model"):
        pickle.loads(whole.replace(b"\x0bplaceholder", b"\x0bplaceho1der"))


@nf.custom_op
def halved(x):
    return x / 2


DATA = np.random.default_rng(0).standard_normal((3, 4), np.float32)
USES_OF_DATA = {
    "statistics": lambda x: (x - nf.mean(DATA, 0)) / nf.std(DATA, 0),
    "larger_statistic": lambda x: x @ (nf.transpose(DATA) @ DATA),
    "through_weights": lambda x: x + nf.mean(nn.Dense(4)(DATA), 0),
    "scan": lambda x: x + nf.scan(lambda c, row: (c + row, None), nf.zeros(4), DATA)[0],
    "in_a_scan": lambda x: nf.scan(lambda c, row: (c, row - nf.mean(DATA, 0)), None, x)[1],
    "one_row": lambda x: x + nf.constant(DATA)[1],
    "shape": lambda x: nf.ones_like(x @ nf.transpose(DATA)),
    "check": lambda x: nf.after(nf.check(nf.isfinite(DATA), "NaN"), x),
    "custom_gradient": lambda x: nf.custom_gradient(
        lambda x, data: (x - nf.mean(data, 0), lambda dy: (dy, None))
    )(x, DATA),
}


@pytest.mark.parametrize("use", USES_OF_DATA)
def test_data_that_only_constants_come_from_is_not_stored(path, use):
    value = np.ones((2, 4), "float32")
    expected = saved(path, USES_OF_DATA[use], shape=(None, 4), value=value)
    assert_identical(nf.load(path)(x=value).values(), expected.values())
    assert not any(number.tobytes() in path.read_bytes() for number in DATA[0])
    assert all(array.shape != DATA.shape for array in file_format.read(path).arrays.values())


def test_folding_keeps_the_weights_and_makes_nothing_large(graph, path):
    x, layer, line = nf.placeholder("float32", []), nn.Dense(4), nf.constant(np.ones(300, "f"))
    spread = nf.broadcast_to(nf.mean(DATA), (300, 300)) + line[:, None] @ line[None] + nf.ones(300)
    with nf.Session(graph) as session:
        nf.save(path, session, {"x": x}, {"y": x * spread, "z": nf.mean(layer(DATA), 0)})
        weights = session.get(layer.variables)
    assert path.stat().st_size < 10_000
    with nf.Session(graph, seed=1) as session:
        session.restore(path)
        assert_identical(session.get(layer.variables), weights)
    with pytest.raises(InvalidArgumentError, match="failed: negative"):
        saved(path, lambda x: nf.after(nf.check(nf.constant(DATA) > 0, "negative"), x))


class Noise(nn.Layer):
    def call(self, x, training):
        return x + nf.random.normal(nf.shape(x)) if training else x


@pytest.mark.parametrize(
    ("make", "effect"),
    [
        (lambda: nn.Dropout(0.5), "'sequential/dropout' .* random numbers"),
        (Noise, "random numbers"),
        (nn.BatchNorm, "rest of its batch"),
    ],
)
def test_an_output_built_for_training_is_saved_only_on_request(graph, path, make, effect):
    x, model = nf.placeholder("float32", [None, 4]), nn.Sequential(make())
    y = model(x, training=True)
    with nf.Session(graph) as session:
        for output in y, nf.gradients(y * y, x)[0]:
            with pytest.raises(InvalidArgumentError, match=f"{effect}.*training=False.*allow_tr"):
                nf.save(path, session, {"x": x}, {"y": output})
        assert not path.exists()
        nf.save(path, session, {"x": x}, {"y": model(x, training=False)})
        nf.save(path, session, {"y": y}, {"z": nn.Sequential(nn.Dense(2))(y, training=True)})
        nf.save(path, session, {"x": x}, {"y": y}, allow_training=True)
        assert_identical([nf.load(path)(x=DATA)["y"]], [session.run(y, {x: DATA})])


def test_training_as_a_tensor_is_refused_only_if_it_is_true_for_good(graph, path):
    x, flag = nf.placeholder("float32", [None]), nf.Variable(True)
    y = nn.Dropout(0.5)(x, training=flag)
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="training=True"):
            nf.save(path, session, {"x": x}, {"y": y})
        nf.save(path, session, {"x": x, "training": flag}, {"y": y})
        session.set({flag: False})
        nf.save(path, session, {"x": x}, {"y": y})
    assert nf.load(path)(x=[1, 2])["y"].tolist() == [1, 2]


def test_diverged_weights_leave_the_earlier_model_and_its_mode_is_kept(graph, path):
    x, w, mask = nf.placeholder("float32", []), nf.Variable(1.0, "w"), nf.Variable(-np.inf)
    outputs, train = {"y": x * w, "z": mask}, nf.optimizers.SGD(1.0).minimize(x * w)
    path.touch(0o600)
    with nf.Session(graph) as session:
        nf.save(path, session, {"x": x}, outputs)
        session.run(train, {x: np.nan})
        with pytest.raises(NonFiniteError, match="'w' holds NaN"):
            nf.save(path, session, {"x": x}, outputs)
    assert (nf.load(path)(x=2)["y"], path.stat().st_mode & 0o777) == (2, 0o600)
