"""Fixtures for device="cuda": the machine's GPU if it has a driver, and else the stand-in."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil

import numpy as np
import pytest


def _has_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "find_function")
    except OSError:
        return False


HAS_DRIVER = _has_driver()
HAS_EXTRA = bool(importlib.util.find_spec("numba_cuda"))
# `tox -e cuda` must not pass by standing in for the GPU or by skipping.
assert (HAS_DRIVER and HAS_EXTRA) or not os.environ.get("NUMFLOW_TEST_GPU"), "There is no GPU."
CAN_RUN = HAS_EXTRA and bool(HAS_DRIVER or shutil.which("cc"))
# Nor must CI pass by skipping the CUDA tests.
assert CAN_RUN or not os.environ.get("NUMFLOW_TEST_CUDA"), "The CUDA tests need a C compiler."
IS_THOROUGH = HAS_DRIVER or bool(os.environ.get("NUMFLOW_TEST_THOROUGH"))

_NO_EXTRA = "the CUDA tests need the cuda extra; `tox -e all-gpu` installs it and runs them"
needs_extra = pytest.mark.skipif(not HAS_EXTRA, reason=_NO_EXTRA)


@functools.cache
def _stand_in():
    from stand_in import driver, host, simulator

    instance = driver.Driver()
    return instance, {"host": host.Host(instance.library), "simulator": simulator.Simulator()}


@contextlib.contextmanager
def using(engine):
    """Yields the stand-in, or `None` for the real GPU."""
    if not HAS_EXTRA:
        pytest.skip(_NO_EXTRA)
    if engine == "gpu":
        yield None
    elif HAS_DRIVER or not shutil.which("cc"):
        pytest.skip("the stand-in needs a C compiler, and a machine without NVIDIA's driver")
    else:
        instance, engines = _stand_in()
        with instance.running(engines[engine]):
            yield instance


def fixture(*engines, or_gpu=True):
    """It stands in with each of `engines`, but prefers a real GPU."""

    @pytest.fixture(params=["gpu"] if HAS_DRIVER and or_gpu else engines)
    def device(request):
        with using(request.param) as stand_in:
            yield stand_in

    return device


def run_poisoned(session, fetches, feeds=None):
    """A run that writes no variable, from an arena full of NaN."""
    session.run(fetches, feeds)
    device = session._engine.device
    device.upload(device.arena.value, np.full(device.arena.size, 0xFF, np.uint8))
    return session.run(fetches, feeds)
