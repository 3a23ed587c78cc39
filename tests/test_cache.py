"""The disk cache of kernels."""

import ast
import os
import shutil
from pathlib import Path

import pytest
from support import finish, start_python

import numflow
from numflow.backends.cpu import cache

SCRIPT = """
    import sys, numflow as nf
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None])
    assert nf.Session(graph).run(nf.maximum(x * 2, 3), {x: [1, 2]}).tolist() == [3, 4]
    counts = nf.backends.cpu.kernels.counts
    print((counts["compiled"], counts["loaded"], "numba" in sys.modules))
"""
COLD, WARM = (2, 0, True), (0, 2, False)


def use(folder, prelude="", **environment):
    process = start_python(f"\n    {prelude}{SCRIPT}", NUMFLOW_CACHE_DIR=folder, **environment)
    return ast.literal_eval(finish(process).out)


@pytest.fixture
def filled(tmp_path):
    assert use(tmp_path / "cache") == COLD
    return tmp_path / "cache"


def test_processes_that_write_at_once_leave_a_sound_cache(tmp_path):
    for process in [start_python(SCRIPT, NUMFLOW_CACHE_DIR=tmp_path / "new") for _ in range(4)]:
        finish(process)
    assert len(list((tmp_path / "new").iterdir())) == 2
    assert use(tmp_path / "new") == WARM


def test_damaged_swapped_or_exposed_entries_are_compiled_again(filled):
    first, second = filled.iterdir()
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-100])
    assert use(filled) == COLD
    first.write_bytes(b"")
    second.chmod(0o666)
    assert use(filled) == COLD
    assert use(filled) == WARM


def test_another_cpu_numba_or_source_gets_kernels_of_its_own(filled, tmp_path):
    assert use(filled, NUMBA_CPU_NAME="generic") == COLD
    assert use(filled, "import importlib.metadata as m; m.version = lambda name: '99'") == COLD
    copy = shutil.copytree(Path(numflow.__file__).parent, tmp_path / "copy" / "numflow")
    prelude = f"import sys; sys.path.insert(0, {str(copy.parent)!r})"
    assert use(filled, prelude) == WARM
    with (copy / "backends" / "cpu" / "functions.py").open("a") as callee:
        callee.write("# edited\n")
    assert use(filled, prelude) == COLD


def test_a_home_that_cannot_be_written_falls_back_and_then_does_without(tmp_path):
    (blocked := tmp_path / "file").touch()  # Nobody, root included, can make a folder in a file.
    environment = {"HOME": blocked, "XDG_CACHE_HOME": None, "TMPDIR": tmp_path}
    assert [use(None, **environment) for _ in range(2)] == [COLD, WARM]
    (tmp_path / f"numflow-{os.geteuid()}").chmod(0o777)
    assert [use(None, **environment) for _ in range(2)] == [COLD, COLD]


@pytest.mark.parametrize("mode", [0o770, 0o1777, "another owner"])
def test_a_folder_that_others_can_write_is_never_used(tmp_path, monkeypatch, mode):
    if mode == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
        monkeypatch.setattr(cache.tempfile, "tempdir", str(tmp_path))
    else:
        tmp_path.chmod(mode)
    monkeypatch.setenv("NUMFLOW_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="nobody else can write"):
        assert cache.find_folder() != tmp_path


def test_a_failed_write_is_harmless(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    cache.write(tmp_path, "key", b"code")
    assert (cache.read(tmp_path, "key"), list(tmp_path.iterdir())) == (None, [])
