"""`restore(convert=...)`, for weights that another library lays out differently."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import numflow as nf
from numflow.errors import InvalidArgumentError, NotFoundError

Q, K = np.arange(12, dtype=np.float16).reshape(2, 2, 3)


@pytest.fixture
def restore(graph, tmp_path):
    """Restores a file into "joined" and "bias", and returns the result and both their values."""
    variables = nf.Variable(np.zeros((3, 4), "float32"), "joined"), nf.Variable([0.0], "bias")
    save_file({"q": Q, "k": K, "bias": np.ones(1), "b": np.full(1, 2.0)}, path := tmp_path / "file")

    def restore(convert, **options):
        with nf.Session(graph) as session:
            try:
                return session.restore(path, convert=convert, **options), *session.get(variables)
            except Exception:
                assert not any(x.any() for x in session.get(variables))
                raise

    return restore


def join(file):
    assert ("q" in file, "v" in file, file.get("v"), len(file)) == (True, False, None, 4)
    return {"joined": np.concatenate([file["q"], file["k"]]).T}


def test_converted_values_go_beside_those_that_are_matched_by_name(restore):
    result, joined, bias = restore(join)
    assert (result, bias, joined.dtype) == (([], ["b"]), 1, "float32")
    np.testing.assert_array_equal(joined, np.hstack([Q.T, K.T]))
    assert restore(join, rename={"b": "bias", "bias": None})[::2] == (([], ["bias"]), 2)
    assert restore(lambda file: join(file) | {"bias": -file["bias"]})[2] == -1
    assert not restore(join, variables=["bias"])[1].any()


@pytest.mark.parametrize(
    ("convert", "error", "complaint"),
    [
        (lambda file: {}, NotFoundError, "no value for 'joined'"),
        (lambda file: file["qq"], NotFoundError, "no array 'qq'. The nearest name is 'q'"),
        (lambda file: {"jointed": 0}, NotFoundError, "jointed"),
        (lambda file: {"joined": join(file)["joined"].T}, InvalidArgumentError, "its transpose"),
        (lambda file: {"joined": "q"}, InvalidArgumentError, "from convert for 'joined'"),
        (lambda file: None, InvalidArgumentError, "must return a dict"),
        ({"joined": Q}, InvalidArgumentError, "must be a function"),
    ],
)
def test_a_faulty_conversion_changes_nothing(restore, convert, error, complaint):
    with pytest.raises(error, match=complaint):
        restore(convert)


def test_converting_a_snapshot_leaves_it_as_it_was(graph):
    w = nf.Variable([1.0], "w")
    train = nf.optimizers.Adam(1).minimize(nf.sum(w))

    def double(arrays):
        return {w: np.multiply(value := arrays["w"], 2, out=value)}

    with nf.Session(graph) as session:
        snapshot = session.snapshot()
        for _ in range(2):
            session.run(train)
            assert session.restore(snapshot, convert=double) == ([], [])
            assert session.get([w, graph.global_step]) == [2, 0]
