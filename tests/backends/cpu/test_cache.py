"""The disk cache of kernels."""

import ast
import enum
import importlib.metadata
import importlib.util
import os
import py_compile
import runpy
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import finish, start_python

import numflow
from numflow.backends import cache, cpu, fingerprint, interface

SCRIPT = """
    import sys, numflow as nf
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [None])
    assert nf.Session(graph).run(nf.maximum(x * 2, 3), {x: [1, 2]}).tolist() == [3, 4]
    counts = nf.backends.cpu.llvm.loader.counts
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
    assert importlib.metadata.version("numba") in fingerprint.numba_version()
    upgraded = "import numflow; numflow.backends.cpu.llvm.object_code.numba_version = lambda: '99'"
    assert use(filled, upgraded) == COLD
    copy = shutil.copytree(Path(numflow.__file__).parent, tmp_path / "copy" / "numflow")
    prelude = f"import sys; sys.path.insert(0, {str(copy.parent)!r})"
    assert use(filled, prelude) == WARM
    with (copy / "backends" / "cpu" / "llvm" / "builder.py").open("a") as callee:
        callee.write("# edited\n")
    assert use(filled, prelude) == COLD


def test_an_upgrade_under_a_running_process_leaves_no_old_code_in_the_cache(tmp_path):
    copy = shutil.copytree(Path(numflow.__file__).parent, tmp_path / "copy" / "numflow")
    edited = str(copy / "backends" / "llvm_ir" / "values.py")
    script = f"""
        import pathlib, sys
        sys.path.insert(0, {str(copy.parent)!r})
        import numflow as nf
        file = pathlib.Path({edited!r})
        file.write_text(file.read_text().replace('"fmul"', '"fadd"'))
        print(nf.function(nf.square)(3.0))
    """
    answers = [finish(start_python(script, NUMFLOW_CACHE_DIR=tmp_path / "c")).out for _ in "ab"]
    assert list(map(float, answers)) == [9, 6]


def test_numbas_configuration_file_does_not_change_the_code(filled, tmp_path):
    pytest.importorskip("yaml")
    (tmp_path / ".numba_config.yaml").write_text("cpu_name: generic\nopt: '0'\ndebuginfo: 1\n")
    assert use(tmp_path / "other", f"import os, numflow; os.chdir({str(tmp_path)!r})") == COLD
    for entry in filled.iterdir():
        assert (tmp_path / "other" / entry.name).read_bytes() == entry.read_bytes()


def test_a_zipped_numflow_shares_the_cache_and_needs_no_platformdirs(filled, tmp_path):
    package = Path(numflow.__file__).parent
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in package.rglob("*.py"):
            archive.write(file, file.relative_to(package.parent))
    prelude = f"import sys; sys.path.insert(0, {archive.filename!r})"
    assert use(filled, f"{prelude}; sys.modules['platformdirs'] = None") == WARM


@pytest.fixture
def generator(tmp_path, monkeypatch):
    """The file of a module that is not imported."""
    (file := tmp_path / "generator.py").write_text("def emit(x): return x + 1")
    monkeypatch.syspath_prepend(tmp_path)
    return file


def test_a_fingerprint_lapses_when_a_module_that_is_imported_later_changes(generator):
    taken = fingerprint.Fingerprint(["generator"])
    assert taken.is_current()
    generator.write_text("def emit(x): return x + 10")
    assert not taken.is_current()
    assert not fingerprint.Fingerprint(["generator", "no_such_module"]).is_current()


def test_stale_bytecode_does_not_get_the_fingerprint_of_the_newer_source(generator):
    os.utime(generator, (1000.1, 1000.1))
    bytecode = py_compile.compile(
        generator, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP
    )
    os.utime(bytecode, (1000.2, 1000.2))
    generator.write_text("def emit(x): return x + 2")
    os.utime(generator, (1000.3, 1000.3))
    stale = fingerprint.Fingerprint(["generator"])
    os.unlink(bytecode)
    assert stale.digest != fingerprint.Fingerprint(["generator"]).digest


def test_old_bytecode_does_not_matter_to_a_loader_that_never_reads_it(generator, monkeypatch):
    os.utime(py_compile.compile(generator), (1000, 1000))
    loader = SimpleNamespace(get_data=lambda path: Path(path).read_bytes())  # Like pytest's.
    spec = importlib.util.spec_from_file_location("generator", generator, loader=loader)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    assert fingerprint.Fingerprint(["generator"]).is_current()


def test_modules_without_files_are_told_apart_by_their_bytecode(monkeypatch):
    def digest(source):
        code = compile(source, "frozen", "exec")
        loader = SimpleNamespace(get_code=lambda name: code)
        spec = importlib.util.spec_from_loader("frozen", loader)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
        taken = fingerprint.Fingerprint(["frozen"])
        assert taken.is_current()
        return taken.digest

    assert digest("f = lambda: 1") == digest("f = lambda: 1") != digest("f = lambda: 2")


def test_the_numbers_of_the_runners_exits_are_in_the_key(monkeypatch):
    def digest():
        found = runpy.run_path(cpu.__file__, {"__path__": cpu.__path__}, cpu.__name__)
        return found["FINGERPRINT"].digest

    before = digest()
    monkeypatch.setattr(interface, "Exit", enum.IntEnum("Exit", list(interface.Exit.__members__)))
    assert before == cpu.FINGERPRINT.digest != digest()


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
