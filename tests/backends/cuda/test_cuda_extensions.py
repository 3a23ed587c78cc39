"""Scans, custom ops and streams on CUDA, against the CPU."""

import signal
from unittest import mock

import gpus
import numba
import numpy as np
import pytest
from data import test_stream
from ops import test_custom, test_scan
from support import assert_close

import numflow as nf
from numflow.backends.cuda import driver
from numflow.errors import InvalidArgumentError

simulated = gpus.fixture("simulator")
compiled = gpus.fixture("host")
slow = pytest.mark.skipif(not gpus.IS_THOROUGH, reason="needs a GPU, or NUMFLOW_TEST_THOROUGH")


@slow
@pytest.mark.parametrize(
    ("model", "order"), [(test_scan.backwards, 1), (test_scan.swapping, 0), (test_scan.nested, 0)]
)
def test_scans_and_their_gradients(simulated, model, order):
    found = test_scan.results_of(model, nf.scan, order, "cuda", gpus.run_poisoned)
    for actual, expected in zip(found, test_scan.results_of(model, nf.scan, order), strict=True):
        assert_close(actual, expected, ulps=4096)


def test_a_scan_of_scalars_and_of_run_time_length(simulated, graph):
    xs = nf.placeholder("float32", (None,))
    ys = nf.scan(lambda c, x: (c * 2 + x, c > 1), 1.0, xs)
    with nf.Session(graph, device="cuda") as session:
        for x, end, flags in ([], 1, []), ([1], 3, [False]), ([1, 0, 2], 14, [False, True, True]):
            assert [y.tolist() for y in session.run(ys, {xs: x})] == [end, flags]


def test_ctrl_c_does_not_wait_for_a_long_scan_and_changes_nothing(compiled, graph):
    w, limit = nf.Variable(np.zeros(600, "float32")), nf.placeholder("int64", ())
    first = nf.take(w, limit)  # Its check comes before the scan.
    end, _ = nf.scan(lambda c, _: (c[::-1] + 1, None), w + first, length=24)
    session, update, launches = nf.Session(graph, device="cuda"), w.assign(end), []

    def interrupted(name, *arguments, real=driver._call):
        if name == "cuStreamSynchronize" and launches == [1]:  # While it waits for the GPU.
            launches.append(0)
            signal.raise_signal(signal.SIGINT)
        launches.extend([1] * (name == "cuGraphLaunch"))
        return real(name, *arguments)

    with mock.patch.object(driver, "_call", interrupted), pytest.raises(KeyboardInterrupt):
        session.run(update, {limit: 700})
    assert not compiled or compiled.calls["kernel"] < 12
    with pytest.raises(InvalidArgumentError, match="index 800"):
        session.run(update, {limit: 800})
    assert session.run(update, {limit: 0}).tolist() == session.get(w).tolist() == [24] * 600


@slow
def test_a_stream_trains_with_a_short_last_window(simulated):
    it, results = test_stream.job(test_stream.stream(), every=2), []
    for device in "cuda", "cpu":
        with nf.Session(it.graph, device=device) as session:
            assert session.loop(it.train) == 2
            results.append(session.get(it.w))
    assert_close(*results)


def test_custom_ops_and_their_gradients(compiled, graph, rng):
    x = nf.placeholder("float32", (None,))
    y = test_custom.running_sum(test_custom.hypot(x * 2, 1.0))
    fetches = y, *nf.gradients(y, [x]), test_custom.has_a_run_of_two(x > 0)
    feeds = {x: rng.standard_normal(9)}
    with nf.Session(graph, device="cuda") as gpu, nf.Session(graph) as cpu:
        found = gpus.run_poisoned(gpu, fetches, feeds)
        for actual, expected in zip(found, cpu.run(fetches, feeds), strict=True):
            assert_close(actual, expected)


@numba.njit
def element(values, position):
    return values[position]


@nf.custom_op(shape=lambda values, positions: (2,))
def picked(values, positions, out):
    if len(values) > 3:
        raise ValueError("too {many}")
    out[positions[1]] = element(values, positions[0])


def test_an_array_op_is_checked_and_names_its_cause_on_its_own_gpu(compiled, graph, monkeypatch):
    if compiled:
        monkeypatch.setattr(compiled, "gpus", 2)
    x, at = nf.placeholder("float32", (None,)), nf.placeholder("int64", (2,))
    total = nf.Variable(np.zeros(2, "float32"))
    add = total.assign_add(picked(x, at, name="pick"))
    with nf.Session(graph, device="cuda:1" if compiled else "cuda") as session:
        assert session.run(add, {x: [4, 5, 6], at: [-1, 1]}).tolist() == [0, 6]
        assert not compiled or (compiled.opened, compiled.contexts) == ({1}, [])
        for values, positions, cause in [
            ([4, 5, 6], [3, 0], "IndexError: index is out of bounds"),
            ([4, 5, 6], [-4, 0], "IndexError"),
            ([4, 5, 6], [0, 2], "IndexError"),
            ([4, 5, 6, 7], [0, 0], "ValueError: too {many}"),
        ]:
            with pytest.raises(InvalidArgumentError, match=f"'pick' .*{cause}"):
                session.run(add, {x: values, at: positions})
        assert session.get(total).tolist() == [0, 6]


def test_a_scalar_op_may_raise_or_give_nan(compiled, graph):
    x = nf.placeholder("float32", (2,))
    y = test_custom.checked_root(x)
    with nf.Session(graph, device="cuda") as session:
        with pytest.raises(InvalidArgumentError, match=r"checked_root.*ValueError: negative"):
            session.run(y, {x: [4, -1]})
        np.testing.assert_array_equal(session.run(y, {x: [4, np.nan]}), [2, np.nan])


def test_what_a_gpu_cannot_run_is_a_named_error(compiled, graph):
    op = nf.custom_op(lambda x: np.sort(np.ones(2))[0])
    pattern = "custom op test_cu.* cannot be compiled for CUDA"
    with pytest.raises(InvalidArgumentError, match=pattern):
        nf.Session(graph, device="cuda").run(op(1.0))
