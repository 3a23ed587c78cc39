"""Kernels that are plain Numba functions."""

import signal

import numba
import numpy as np
import pytest
from support import run_python

from numflow.backends.cpu.kernels import written
from numflow.backends.cpu.llvm import loader, object_code, written_jit
from numflow.graph.dtypes import FLOAT64, UINT8


def test_accumulators_compile_whatever_numbas_settings_and_then_need_no_numba(tmp_path):
    script = """
        import sys, numflow as nf
        accumulator = nf.Accumulator("float32")
        accumulator.apply_grad([1, 2])
        accumulator.apply_grad([4, 8], weight=2)
        counts = dict(nf.backends.cpu.llvm.loader.counts)
        print(accumulator.take_grad(2), counts, "numba" in sys.modules)
    """
    settings = {"NUMBA_DISABLE_JIT": "1", "NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    cold = run_python(script, NUMFLOW_CACHE_DIR=tmp_path, **settings).out
    warm = run_python(script, NUMFLOW_CACHE_DIR=tmp_path).out
    assert (cold, warm) == ("[3. 6.] {'compiled': 3} True\n", "[3. 6.] {'loaded': 3} False\n")


def test_each_kind_of_argument_arrives_and_an_outside_kernel_is_not_cached(tmp_path, monkeypatch):
    @numba.njit
    def report(out, matrix, flags, totals, truth, count, single, double):
        flags[2], totals[0, 0] = 7, 2.5
        out[0], out[1], out[2] = matrix[1, 0], flags[2] * totals[0, 0], totals.shape[1]
        out[3], out[4], out[5], out[6] = truth, count, single * single, double

    monkeypatch.setattr(object_code, "_folder", lambda: tmp_path)
    out, matrix, memory = np.zeros(7), np.int32([[1, 2, 3], [4, 5, 6]]), np.zeros(64)
    matrix.flags.writeable, pointer, sizes = False, np.int64([memory.ctypes.data]), []

    def reserve(size):
        sizes.append(size)
        return pointer.ctypes.data

    scratch = written.Scratch((3,), UINT8), written.Scratch((2, 5), FLOAT64)
    numbers = True, -9, (third := np.float32(1 / 3)), -0.1
    kernel, words = written.bind(report, out, matrix, *scratch, *numbers, reserve=reserve)
    loader.function(kernel)((table := np.int64(words)).ctypes.data)
    assert out.tolist() == [4, 17.5, 5, 1, -9, float(third * third), -0.1]
    assert (set(sizes), table.tolist(), list(tmp_path.iterdir())) == ({64 + 128}, words, [])


def test_a_kernel_that_needs_numbas_runtime_is_refused():
    @numba.njit
    def check(x):
        if x[0] < 0:
            raise ValueError("negative")

    with pytest.raises(TypeError, match=r"check.* allocates or can raise"):
        loader.obtain(written.bind(check, np.ones(1))[0])


def test_ctrl_c_while_numba_compiles_comes_afterwards():
    steps = []

    def compile_():
        with written_jit._deferring_ctrl_c():
            signal.raise_signal(signal.SIGINT)
            steps.append("finished")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        compile_()
    assert (steps, signal.signal(signal.SIGINT, before)) == (
        ["finished"],
        signal.default_int_handler,
    )
