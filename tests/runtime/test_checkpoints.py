"""The checkpoint format, `save` and `restore`."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_identical, classifier, examples, state_of

import numflow as nf
from numflow.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from numflow.graph.core import contents
from numflow.runtime.checkpoints import file_format


class Keeper(nf.hooks.Hook):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if state == "refused":
            raise RuntimeError("no")
        self.state = state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def saved(path, steps=10, **settings):
    job = classifier(**settings)
    with nf.Session(job.graph) as session:
        session.loop(job.train, steps)
        session.save(path)
        session.loop(job.train, 20)
        return state_of(session)


def test_a_session_with_another_seed_goes_on_bit_for_bit(path):
    expected, job = saved(path), classifier()
    with nf.Session(job.graph, seed=99) as session:
        assert session.restore(path) == ([], [])
        session.loop(job.train, 20)
        assert_identical(state_of(session), expected)
    assert safetensors.numpy.load_file(path)["sequential/dense/weights"].shape == (8, 16)
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_file_of_format_version_1_opens_whole():
    job, hook = classifier(), Keeper()
    with nf.MonitoredSession(job.graph, [hook]) as session:
        assert session.restore(ROOT / "tests/goldens/checkpoint_v1.safetensors") == ([], [])
        assert session.get(["global_step", "numflow/counters/dataset"]) == [10, 10]
        assert session.run(job.loss) == pytest.approx(0.82366, rel=1e-4)
    np.testing.assert_equal(hook.state, {"seen": [1, None, "x"], "array": np.arange(3.0)})


def test_every_dtype_odd_names_and_hooks_state_come_back(graph, path):
    dtypes = "float32", "float64", "int32", "int64", "uint8", "bool"
    variables = [nf.Variable(np.zeros((), dtype), f'"\n../{dtype}é') for dtype in dtypes]
    variables.append(nf.Variable(np.zeros((0, 3))))
    states = [{"a": [np.eye(2, dtype=">f2").T, {"b": np.float32(0.1)}], "c": -np.inf}, 2**70]
    with nf.MonitoredSession(graph, map(Keeper, states)) as session:
        session.set(dict.fromkeys(variables[:-1], True))
        session.save(path)
    hooks = [Keeper(), Keeper()]
    with nf.MonitoredSession(graph, hooks) as session:
        session.restore(path)
        assert session.get(variables[:-1]) == [1] * 6
    np.testing.assert_equal([hook.state for hook in hooks], states)


@pytest.mark.parametrize("state", [{1: 2}, [object()], np.array(["text"]), {"numflow/array": 1}])
def test_state_that_would_not_come_back_is_refused(graph, path, state):
    refusal = pytest.raises(InvalidArgumentError, match="state of hooks/Keeper holds")
    with nf.MonitoredSession(graph, [Keeper(state)]) as session, refusal:
        session.save(path)
    assert not list(path.parent.iterdir())


def test_a_hook_that_refuses_its_state_leaves_all_as_it_was(graph, path):
    w = nf.Variable(1)
    with nf.MonitoredSession(graph, hooks := [Keeper(1), Keeper("refused")]) as session:
        session.save(path)
        session.set({w: 2})
        hooks[0].state = hooks[1].state = 2
        with pytest.raises(RuntimeError, match="hooks/Keeper_1"):
            session.restore(path)
        assert [session.get(w), *(hook.state for hook in hooks)] == [2, 2, 2]


def test_a_mismatch_names_the_variable_and_changes_nothing(path):
    saved(path)
    for widths, error, message in [
        (
            (8, 16, 4),
            InvalidArgumentError,
            r"dense_1/weights' is float32\[16, 4\], but .*\[16, 3\]",
        ),
        ((8, 16, 3, 3), NotFoundError, "no value for .*sequential/dense_2/weights"),
    ]:
        with nf.Session(classifier(widths=widths).graph) as session:
            before = state_of(session)
            with pytest.raises(error, match=message):
                session.restore(path)
            assert_identical(state_of(session), before)


def test_a_graph_that_only_predicts_keeps_its_own_data_position(graph, path):
    saved(path)
    x = nf.data.Dataset(np.ones((3, 8), "float32")).batch(3).next()
    y = nf.nn.Sequential(nf.nn.Dense(16), nf.nn.relu, nf.nn.Dense(3))(x)
    with nf.Session(graph) as session:
        missing, unused = session.restore(path)
        assert session.run(y).shape == (3, 3)
    assert (missing, {name.split("/")[0] for name in unused}) == ([], {"adam"})


def test_some_variables_alone(path):
    saved(path)
    job = classifier()
    with nf.Session(job.graph) as session:
        session.restore(path, variables=job.model.variables)
        assert session.get("global_step") == 0
        bias = safetensors.numpy.load_file(path)["sequential/dense/bias"]
        assert_identical([session.get("sequential/dense/bias")], [bias])


def test_anyones_weights_are_widened_and_training_state_is_left_alone(path):
    job, weights = classifier(), np.linspace(-3, 3, 128).reshape(8, 16)
    arrays = {
        "fc.weights": weights.astype(ml_dtypes.bfloat16),
        "fc.bias": np.full(16, 0.1, np.float16),
        "global_step": np.array(77),
        "mask": np.ones(2, bool),
    }
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    with nf.Session(job.graph) as session:
        session.loop(job.train, 3)
        with pytest.raises(
            NotFoundError, match=r"sequential/dense/weights.*nearest is 'fc.weights'"
        ):
            session.restore(path)
        before = state_of(session)
        missing, unused = session.restore(
            path, rename=lambda name: name.replace("fc.", "sequential/dense/"), strict=False
        )
        assert missing == ["sequential/dense_1/weights", "sequential/dense_1/bias"]
        assert sorted(unused) == ["global_step", "mask"]
        first = job.model.variables[:2]
        assert_identical(session.get(first), [a.astype("f") for a in list(arrays.values())[:2]])
        pairs = zip(contents(job.graph).state, before, state_of(session), strict=True)
        assert [v.name for v, a, b in pairs if np.any(a != b)] == [v.name for v in first]
        with pytest.raises(InvalidArgumentError, match=r"Both 'fc.* and 'fc.* would go to"):
            session.restore(path, rename=dict.fromkeys(["fc.bias", "fc.weights"], first[0]))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    saved(path := tmp_path_factory.mktemp("sound") / "file")
    return path


@examples(20)
@given(data=st.data())
def test_no_damage_goes_unnoticed(sound, data):
    content, broken = bytearray(sound.read_bytes()), sound.with_name("broken")
    header_end = 8 + struct.unpack_from("<Q", content)[0]
    at = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= 1 << data.draw(st.integers(0, 7))
    broken.write_bytes(content)
    with pytest.raises(DataLossError, match="broken is damaged"):
        file_format.read(broken)


def test_what_cannot_be_read_or_written_gets_a_clear_error(graph, path, monkeypatch):
    with nf.Session(graph) as session:
        for source, error in (path, NotFoundError), (path.parent, NotFoundError):
            with pytest.raises(error, match=source.name):
                session.restore(source)
        path.write_text(json.dumps({"weights": [1, 2]}))
        with pytest.raises(DataLossError, match="not safetensors"):
            session.restore(path)
        for target in path.parent, path / "inside":
            with pytest.raises(FailedPreconditionError, match="Cannot save"):
                session.save(target)
        with monkeypatch.context() as patch:
            patch.setattr(file_format, "VERSION", 3)
            session.save(path)
        with pytest.raises(FailedPreconditionError, match=r"version 3.*Upgrade"):
            session.restore(path)
