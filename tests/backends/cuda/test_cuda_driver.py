"""Finding, using and failing to use NVIDIA's driver and libraries."""

import ctypes
import gc
import re
import runpy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gpus
import numpy as np
import pytest
from support import ROOT, run_python

import numflow as nf
from numflow.backends.cuda import driver
from numflow.backends.cuda.codegen import jobs, loader
from numflow.cli.main import main
from numflow.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError

large = gpus.fixture("host")
compiled = gpus.fixture("host", or_gpu=False)
stand_in = gpus.fixture("simulator", or_gpu=False)

OPEN = """
    import numflow as nf
    try:
        nf.Session(nf.Graph(), device="cuda")
    except nf.errors.UnavailableError as error:
        print(error)
"""


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda+fp16", "cpu+tf32", 0, None])
def test_a_wrong_name_lists_the_right_ones(graph, name):
    with pytest.raises(InvalidArgumentError, match="'cuda:1'"):
        nf.Session(graph, device=name)


def test_a_missing_extra_is_named():
    hidden = "\n    import sys; sys.modules['numba_cuda'] = None"
    assert "'.[cuda]'" in run_python(hidden + OPEN).out


@gpus.needs_extra
def test_a_missing_driver_or_gpu_is_named():
    message = run_python(OPEN, CUDA_VISIBLE_DEVICES="").out
    assert ("finds none" if gpus.HAS_DRIVER else "libcuda.so.1 was not found") in message


@pytest.mark.parametrize(
    ("status", "version", "name", "cause"),
    [
        (100, 13000, "cuda", "finds none"),
        (803, 13000, "cuda", "SYSTEM_DRIVER_MISMATCH"),
        (0, 12080, "cuda", "supports CUDA 12.*Update"),
        (0, 13000, "cuda:1", "no GPU 'cuda:1'.*finds 1"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(stand_in, graph, status, version, name, cause):
    stand_in.failures["cuInit"] = status
    with mock.patch.object(stand_in, "version", version):
        for make in lambda **k: nf.Session(graph, **k), lambda **k: nf.Accumulator("f", **k):
            with pytest.raises(UnavailableError, match=cause):
                make(device=name)


def test_the_command_says_in_one_line_that_there_is_no_gpu(capsys):
    assert main(["train", "digits", "--device", "cuda:99"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert "cuda" in output.err


@pytest.mark.skipif(not gpus.IS_THOROUGH, reason="it compiles many kernels")
def test_the_command_trains_on_cuda(large, capsys):
    assert main(["train", "digits", "--device", "cuda", "--epochs", "10"]) == 0
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 90


def test_a_run_too_large_for_the_gpu_is_refused_and_the_session_lives(large, graph):
    x = nf.placeholder("float32", (None,))
    table = nf.exp(x[:, None] + x, name="table")
    with nf.Session(graph, device="cuda") as session:
        with pytest.raises(ResourceExhaustedError, match=r"'table'.*GiB of GPU memory"):
            session.run(table, {x: np.zeros(10**6)})
        assert session.run(table, {x: [0]}) == 1


def test_data_and_variables_too_large_for_the_gpu_are_refused(stand_in, graph):
    batch = nf.data.Dataset(np.zeros((2**18, 4), "float32")).batch(2).next()
    with mock.patch.object(stand_in, "capacity", stand_in.bytes_in_use + 2**20):
        with pytest.raises(ResourceExhaustedError, match=r"float32\[262144, 4\].*feed each batch"):
            nf.Session(graph, device="cuda").run(batch)
        with pytest.raises(ResourceExhaustedError, match="accumulator needs"):
            nf.Accumulator("float32", device="cuda").apply_grad(np.zeros(2**20))
        nf.Variable(np.zeros(2**20), name="w")
        with pytest.raises(ResourceExhaustedError, match="'w' needs"):
            nf.Session(graph, device="cuda")


@pytest.mark.parametrize(
    "call", ["cuModuleLoadData", "cuLaunchKernel", "cuGraphLaunch", "cublasSgemm_v2"]
)
def test_a_failed_call_is_named_and_changes_nothing(stand_in, graph, monkeypatch, call):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)
    w = nf.Variable(np.ones((2, 2), "float32"))
    session, square = nf.Session(graph, device="cuda"), w.assign(w @ w)
    stand_in.failures[call] = 1
    with pytest.raises(UnavailableError, match=call):
        session.run(square)
    stand_in.failures.clear()
    assert session.run(square).tolist() == [[2, 2], [2, 2]]


def test_a_failed_assembly_is_explained_and_not_cached(compiled, monkeypatch, tmp_path):
    from numflow.backends.cuda.codegen import jit

    def from_a_newer_compiler(*arguments, real=jit.compile_ptx):
        name, ptx = real(*arguments)
        return name, re.sub(r"\.version \S+", ".version 99.9", ptx)

    def mean():
        accumulator = nf.Accumulator("float32", device="cuda")
        accumulator.apply_grad([1.0, 2.0])
        return accumulator.take_grad(1).tolist()

    monkeypatch.setattr(loader, "_folder", lambda: tmp_path)
    with mock.patch.object(jit, "compile_ptx", from_a_newer_compiler):
        cause = r"(?s)UNSUPPORTED_PTX_VERSION.*nvJitLink \d+\.\d+ .*99\.9.*PyTorch"
        with pytest.raises(UnavailableError, match=cause):
            mean()
        with mock.patch.object(compiled, "takes_ptx", True):
            assert mean() == [1, 2]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", ["cuLaunchKernel", "cublasSgemm_v2"])
def test_a_capture_is_made_again_if_another_thread_waits_for_the_gpu(
    stand_in, graph, monkeypatch, call
):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)
    w = nf.Variable(np.ones((2, 2), "float32"))
    session, spoilt = nf.Session(graph, device="cuda"), []

    def synchronize():
        with driver.gpu(0):
            spoilt.extend(filter(None, driver._bindings().cuCtxSynchronize()))

    def disturbed(real):
        def function(name, *arguments):
            if name == call and len(spoilt) < 2:
                (thread := threading.Thread(target=synchronize)).start()
                thread.join()
            return real(name, *arguments)

        return function

    for name in "_call", "_call_blas":
        monkeypatch.setattr(driver, name, disturbed(getattr(driver, name)))
    assert session.run(w.assign(w @ w)).tolist() == session.get(w).tolist() == [[2, 2], [2, 2]]
    assert len(spoilt) == 2


def test_closing_gives_all_memory_back_and_any_thread_may_run(stand_in, graph, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)
    w = nf.Variable(np.ones((2, 2), "float32"))
    step = w.assign(w @ nf.data.Dataset(np.eye(2, dtype="f")).repeat().batch(2).next())
    before = stand_in.bytes_in_use
    gc.disable()
    try:
        with nf.Session(graph, device="cuda") as session, ThreadPoolExecutor(1) as pool:
            assert pool.submit(session.loop, step, 3).result() == 3
    finally:
        gc.enable()
    assert stand_in.bytes_in_use == before
    for thing in "Stream", "Event":
        assert stand_in.calls[f"cu{thing}Destroy"] == stand_in.calls[f"cu{thing}Create"]
    assert stand_in.calls["cublasDestroy_v2"] == stand_in.calls["cublasCreate_v2"] > 0


@gpus.needs_extra
def test_cublas_has_the_functions_with_the_parameters_that_its_header_declares():
    library = driver._blas()
    header = Path(library._name).parent.with_name("include") / "cublas_api.h"
    if not header.exists():
        pytest.skip("cuBLAS has no header here")
    scalars = {"size_t": ctypes.c_size_t, "long long int": ctypes.c_int64}
    scalars |= dict.fromkeys(["int", "cublasOperation_t", "cublasMath_t"], ctypes.c_int)
    for name in driver._blas_prototypes():
        declared = re.search(rf"\b{name}\(([^)]*)\)", header.read_text())[1].split(",")
        for text, ours in zip(declared, getattr(library, name).argtypes, strict=True):
            kind = text.strip().rpartition(" ")[0]
            if kind.endswith("*") or kind in ("cublasHandle_t", "cudaStream_t"):
                assert ours is ctypes.c_void_p or ours.__name__.startswith("LP_"), text
            else:
                assert ours is scalars[kind], text


@gpus.needs_extra
def test_a_warm_cache_needs_no_numba_and_numpy_needs_no_row_stack(tmp_path):
    code = """
        import sys
        import numpy as np
        from numflow.backends.cuda.codegen import loader as kernels
        from numflow.backends.cuda import running_sums as sums
        vars(np).pop("row_stack", None)
        launch = sums.dense_launch("average", np.dtype("float32"), 9, 256, 512, 1.0)
        images = [kernels.machine_code(launch.kernel, gpu)[1] for gpu in [(7, 5), (9, 0), (12, 0)]]
        assert all(image.startswith(b"\\x7fELF") for image in images) and len(set(images)) == 3
        print(dict(kernels.counts), "numba" in sys.modules, hasattr(np, "row_stack"))
    """
    outputs = [run_python(code, NUMFLOW_CACHE_DIR=tmp_path).out for _ in range(2)]
    assert outputs == ["{'compiled': 3} True False\n", "{'loaded': 3} False False\n"]


@gpus.needs_extra
def test_old_code_is_not_cached_after_an_upgrade_on_disk(tmp_path):
    shutil.copytree(ROOT / "numflow", tmp_path / "numflow")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import numpy as np
        from numflow.backends.cuda.codegen import jit, loader as kernels, routines
        from numflow.backends.cuda import running_sums as sums
        assert routines.__file__.startswith(sys.path[0])
        with open(routines.__file__, "a") as file:
            file.write("EDITED = True")
        launch = sums.dense_launch("average", np.dtype("float32"), 9, 256, 512, 1.0)
        print(kernels.machine_code(launch.kernel, (9, 0))[1][1:4])
    """
    assert run_python(code, NUMFLOW_CACHE_DIR=tmp_path / "cache").out == "b'ELF'\n"
    assert not list(tmp_path.glob("cache/*"))


def test_the_bandwidth_benchmark_runs(large, capsys):
    benchmark = runpy.run_path(ROOT / "benchmarks" / "gpu_sums.py")
    benchmark["main"](["--elements=5000", "--rounds=1", "--repeats=1"])
    assert len(re.findall("met|MISSED", capsys.readouterr().out)) == 2
