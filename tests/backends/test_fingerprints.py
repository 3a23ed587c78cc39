"""Each back end's cache key covers all the code that shapes its kernels."""

import ast
import importlib
import runpy
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import finish, start_python

import numflow
from numflow.backends import llvm_ir
from numflow.backends.cpu.llvm import loader, object_code

PACKAGE = Path(numflow.__file__).parent
# What generators import from elsewhere in numflow, with an edit that must change the fingerprint.
INGREDIENTS = {
    "cpu": [
        ("_system", "emit_yield", lambda code: None),
        ("_system", "_WALL_CLOCK", 99),
        ("_memory", "ALIGNMENT", 8),
        ("backends.interface", "TIME_SLICE_SECONDS", 1.0),
        ("ops.control.custom", "RETURNS", " other"),
        ("backends.user_functions", "argument_types", lambda variant, types: ()),
        ("ops.stateful.hashing", "THREEFRY_PARITY", 1),
    ],
    "cuda": [("backends.user_functions", "argument_types", lambda variant, types: ())],
}
# These hold types, NumPy's dtypes, what a kernel's own key spells out, and the code
# that makes keys or keeps entries.
HARMLESS = "graph.", "compiler.plan", "backends.timings", "backends.function_keys", "backends.cache"
HARMLESS += (
    "ops.control.custom.Variant",
    "compiler.bind.loop_entry",
    "compiler.kernel",
    "_memory.Array",
)
# The code that runs between a kernel's key and its machine code. A CUDA key holds the source text.
GENERATORS = {
    "cpu": [
        "kernels/*",
        "written/*",
        "llvm/written_jit",
        "llvm/machine_code",
        "llvm/builder",
        "llvm/floats",
        "llvm/jit",
        "run/interpreter",
        "run/timed",
    ],
    "cuda": ["codegen/jit", "codegen/routines", "codegen/user_jit", "written/[!_]*"],
}


def generators(backend):
    folder = PACKAGE / "backends" / backend
    groups = [sorted(folder.glob(f"{pattern}.py")) for pattern in GENERATORS[backend]]
    assert all(groups)
    return [path for group in groups for path in group]


def test_an_edit_to_any_generator_changes_the_fingerprint(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "numflow")
    cpu = [path for path in (PACKAGE / "backends/cpu").rglob("*.py") if path.parent.name != "cpu"]
    files = [str(copy / path.relative_to(PACKAGE)) for path in cpu + generators("cuda")]
    script = f"""
        import importlib, runpy, sys
        sys.path.insert(0, {str(tmp_path)!r})
        def digest(file):
            backend = file.rpartition("/backends/")[2].split("/")[0]
            package = importlib.import_module("numflow.backends." + backend)
            again = runpy.run_path(package.__file__, dict(vars(package)), package.__name__)
            return again["FINGERPRINT"].digest
        missed = []
        for file in {files!r}:
            before = digest(file)
            with open(file, "a") as source:
                source.write("EDITED = True")
            missed += [file] * (digest(file) == before)
        print(missed)
    """
    assert len(files) > 25
    assert finish(start_python(script)).out.strip() == "[]"


@pytest.mark.parametrize("backend", INGREDIENTS)
def test_generators_import_only_known_ingredients(backend):
    known = (
        f"backends.{backend}",
        "backends.llvm_ir",
        "backends.renderer",
        *HARMLESS,
    )
    known += tuple(module for module, _, _ in INGREDIENTS[backend])
    for path in generators(backend):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("numflow"):
                for alias in node.names:
                    name = f"{node.module}.{alias.name}".removeprefix("numflow.")
                    assert name.startswith(known), f"Is {name} in the fingerprint? ({path.name})"


@pytest.mark.parametrize(
    ("backend", "module", "name", "value"),
    [(backend, *edit) for backend, edits in INGREDIENTS.items() for edit in edits],
)
def test_each_ingredient_is_in_the_fingerprint(monkeypatch, backend, module, name, value):
    package = importlib.import_module(f"numflow.backends.{backend}")

    def digest():
        again = runpy.run_path(package.__file__, {"__path__": package.__path__}, package.__name__)
        return again["FINGERPRINT"].digest

    before, module = digest(), importlib.import_module(f"numflow.{module}")
    if callable(value):
        monkeypatch.setattr(getattr(module, name), "__code__", value.__code__)
    else:
        monkeypatch.setattr(module, name, value)
    assert digest() != before


@pytest.mark.parametrize("backend", INGREDIENTS)
def test_the_shared_generators_are_in_each_fingerprint(monkeypatch, backend):
    package = importlib.import_module(f"numflow.backends.{backend}")
    files = {path.name for path in Path(llvm_ir.__file__).parent.glob("[!_]*.py")}
    assert {Path(path).name for path in llvm_ir.FINGERPRINT._stamps} == {*files, "renderer.py"}
    monkeypatch.setattr(llvm_ir.FINGERPRINT, "digest", "edited")
    again = runpy.run_path(package.__file__, {"__path__": package.__path__}, package.__name__)
    assert again["FINGERPRINT"].digest != package.FINGERPRINT.digest
    monkeypatch.setattr(llvm_ir.FINGERPRINT, "_is_valid", False)
    assert not again["FINGERPRINT"].is_current()


def test_a_kernel_from_outside_the_back_end_is_never_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(object_code, "_folder", lambda: tmp_path)
    for number in 1, 2:

        class Store(NamedTuple):
            def emit(self, code, number=number):
                code.store(code.table, number)

        loader.function(Store())((table := np.zeros(1, np.int64)).ctypes.data)
        assert (table[0], list(tmp_path.iterdir())) == (number, [])


def test_the_folders_of_a_back_end_import_nothing():
    """Taking a fingerprint imports the folders, and must come before any of their modules."""
    for path in (PACKAGE / "backends").glob("*/*/**/__init__.py"):
        assert len(ast.parse(path.read_text("utf-8")).body) == 1, path
