"""`nf.save` and `nf.load`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES, Case
from support import assert_identical, classifier, evaluate

import numflow as nf
from numflow.saved import reading, writing


def encoded(graph, inputs, outputs):
    with nf.Session(graph) as session:
        return writing.encode(session, inputs, outputs, None)


@pytest.mark.parametrize("name", sorted(CASES))
@given(data=st.data())
def test_every_op_comes_back_the_same(name, data):
    case = Case(data.draw)
    with nf.Graph() as graph:
        y = CASES[name](case)
    inputs = {str(i): x for i, x in enumerate(case.feeds)}
    model = reading.decode("it", *encoded(graph, inputs, {"y": y}))
    back = model.outputs["y"]
    assert (back.dtype, back.shape) == (y.dtype, y.shape)
    feeds = {model.inputs[key]: case.feeds[x] for key, x in inputs.items()}
    assert_identical(evaluate([back], feeds), evaluate([y], case.feeds))


def test_a_trained_model_gives_the_same_bits(tmp_path):
    job = classifier()
    logits = job.model(job.x, training=False)
    with nf.Session(job.graph) as session:
        session.loop(job.train, steps=5)
        nf.save(tmp_path / "m", session, {"x": job.x}, {"y": logits}, preprocessing={"a": [1]})
        expected = session.run(logits, {job.x: job.features})
    with nf.load(tmp_path / "m") as model:
        assert_identical([model(x=job.features)["y"]], [expected])
        assert model.preprocessing == {"a": [1]}
        assert model.inputs == {"x": (np.float32, (None, 8))}
