"""Back ends are found by name, and one from outside numflow works like the built-in ones."""

import ast
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import finish, start_python

import numflow as nf
from numflow.backends import interface, registry
from numflow.backends.cpu.device import CpuDevice
from numflow.errors import InvalidArgumentError, UnavailableError


class NumpySum:
    def add(self, values, weight, is_first):
        total = values * weight if is_first else self.total + values * weight
        return lambda: setattr(self, "total", total)

    def divided(self, divisor):
        return self.total / divisor


@pytest.fixture
def made():
    """Registers the back end "toy", and lists the devices and sums that it makes."""
    made = []

    class Toy(interface.Backend, kind="toy"):
        suffix = "(:[0-9])?"

        def check(self):
            if self.name == "toy:9":
                raise UnavailableError("There is no toy 9.")

        def open(self, threads):
            self.check()
            made.append(device := CpuDevice(threads))
            device.label = "TOY:0"
            return device

        def dense_sum(self, dtype):
            made.append(NumpySum())
            return made[-1]

        def sparse_sum(self, dtype):
            raise UnavailableError("A toy has no sparse sums.")

    yield made
    del interface.BACKENDS["toy"]


def test_a_registered_back_end_trains_and_is_named_in_traces(made):
    with nf.Graph() as graph:
        w = nf.Variable(np.float32(3), name="w")
        train = nf.optimizers.SGD(0.25).minimize(w * w)
    with nf.Session(graph, device="toy:1") as session:
        options, metadata = nf.RunOptions(trace_level=nf.RunOptions.FULL_TRACE), nf.RunMetadata()
        session.run(train, options=options, run_metadata=metadata)
        session.loop(train, 1)
        assert made[0].read("w") == 0.75
    assert any("TOY:0" in device.device for device in metadata.step_stats.dev_stats)
    assert nf.function(nf.square, device="toy")(3.0) == 9
    assert len(made) == 2


def test_a_registered_back_end_holds_an_accumulators_sum(made):
    accumulator = nf.Accumulator("float32", device="toy")
    for gradient in [1, 2], [3, 6]:
        accumulator.apply_grad(gradient)
    assert accumulator.take_grad(2).tolist() == [2, 4]
    assert made[0].total.tolist() == [4, 8]


def test_names_are_checked_without_opening_anything(made):
    assert [registry.find(x).uses_gpu for x in ("cpu", "toy:9", "cuda:7+tf32")] == [0, 0, 1]
    with pytest.raises(UnavailableError, match="no toy 9"):
        nf.Session(nf.Graph(), device="toy:9")
    for name in "toy:", "toys", "cpu:0", "cuda+", "cuda\n", "", "cache", None, b"cpu":
        with pytest.raises(InvalidArgumentError, match=r"no device .* Other back ends: toy\.$"):
            registry.find(name)
    assert made == []


@pytest.mark.parametrize(("kind", "complaint"), [("cpu", "already"), ("a:b", "one word")])
def test_a_kind_is_one_word_that_is_not_taken(kind, complaint):
    with pytest.raises(ValueError, match=complaint):
        type("Other", (interface.Backend,), {}, kind=kind)


def test_an_installed_back_end_is_imported_when_its_name_is_used(tmp_path, monkeypatch):
    (info := tmp_path / "toys-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toys\nVersion: 1\n")
    entries = "[numflow.backends]\nbrick = toy_brick\nbroken = toy_missing\nempty = textwrap\n"
    (info / "entry_points.txt").write_text(entries)
    source = """
        from numflow.backends.cpu.backend import CpuBackend
        class Brick(CpuBackend, kind="brick"): pass
    """
    (tmp_path / "toy_brick.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMFLOW_PLUGINS", "0")
    with pytest.raises(InvalidArgumentError, match="no device 'brick'"):
        registry.find("brick")
    monkeypatch.delenv("NUMFLOW_PLUGINS")
    assert nf.function(nf.square, device="brick")(3.0) == 9
    del interface.BACKENDS["brick"]
    for name, complaint in ("broken", "failed to load.*toy_missing"), ("empty", "no subclass"):
        with pytest.raises(UnavailableError, match=complaint):
            registry.find(name)


def test_cuda_is_imported_only_for_its_users():
    script = """
        import sys, numflow as nf
        nf.Session(nf.Graph()), nf.Accumulator("float32")
        print([name for name in sys.modules if "cuda" in name.split(".")])
    """
    assert finish(start_python(script)).out.strip() == "[]"


@pytest.mark.parametrize(("own", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_neither_back_end_imports_the_other(own, other):
    for path in (Path(interface.__file__).parent / own).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert other not in ast.unparse(node).replace(".", " ").split(), path
