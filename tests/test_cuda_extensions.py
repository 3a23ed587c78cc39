"""Scans, custom ops and streams on CUDA, against the CPU."""

from types import SimpleNamespace

import gpus
import numpy as np
import pytest
import test_custom
import test_scan
import test_stream
from support import assert_close

import numflow as nf
from numflow.errors import InvalidArgumentError

simulated = gpus.fixture("simulator")
on_host = gpus.fixture("host")
slow = pytest.mark.skipif(not gpus.IS_THOROUGH, reason="needs a GPU, or NUMFLOW_TEST_THOROUGH")


@pytest.fixture
def compiled(on_host, monkeypatch):
    """A device that compiles, as the simulator does not. numba-cuda asks the driver what for."""
    if on_host:
        device = SimpleNamespace(compute_capability=(9, 0))
        monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)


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


@pytest.mark.parametrize(
    ("op", "message"),
    [(test_custom.checked_root, "can raise"), (nf.custom_op(lambda x: np.sort(np.ones(2))[0]), "")],
)
def test_what_a_gpu_cannot_run_is_a_named_error(compiled, graph, op, message):
    pattern = f"custom op test_cu.* cannot be compiled for CUDA.*{message}"
    session = nf.Session(graph, device="cuda")
    with session, pytest.raises(InvalidArgumentError, match=pattern):
        session.run(op(1.0))
