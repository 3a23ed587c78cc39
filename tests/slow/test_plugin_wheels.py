"""Plugins as users get them: built as wheels, and installed in a new environment."""

import re
import shutil
import sys

import pytest
from support import ROOT, output_of

JOB = """
import numflow as nf

with nf.Graph() as graph:
    w = nf.Variable(1.0)
    train = nf.optimizers.SGD(1.1).minimize(w * w)
history, guard = nf.hooks.create("history", every=5), nf.hooks.create("spike_guard", every=5)
with nf.MonitoredSession(graph, ["progress", "tensorboard", history, guard]) as session:
    session.loop(train, 1000)
"""


@pytest.fixture(autouse=True)
def _with_plugins(monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(scope="module")
def from_the_docs(tmp_path_factory):
    """The package in docs/plugins.md: each block after a paragraph that starts with a file name."""
    folder, page = tmp_path_factory.mktemp("package"), (ROOT / "docs" / "plugins.md").read_text()
    for name, text in re.findall(r"^`(\w+\.\w+)` .*?```\w+\n(.*?)```", page, re.S | re.M):
        (folder / name).write_text(text)
    assert len(list(folder.iterdir())) == 3
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory, from_the_docs):
    """The bin folder of an environment with numflow and the plugins."""
    folder = tmp_path_factory.mktemp("install")
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    copy = shutil.copytree(ROOT, folder / "copy", ignore=leftovers)
    for source in (copy, *copy.glob("plugins/*"), from_the_docs):
        output_of(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    [engine] = folder.glob("numflow_engine-*.whl")
    output_of(sys.executable, "-m", "venv", folder / "env")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        # numflow comes first. In one command, an older pip may look for it on the index.
        for wheels in [f"{engine}[cli,testing]"], set(folder.glob("*.whl")) - {engine}:
            output_of(folder / "env" / "bin" / "pip", "install", *wheels, cwd=folder)
        yield folder / "env" / "bin"


def test_each_plugin_is_listed(programs, tmp_path):
    listing = output_of(programs / "numflow", "plugins", cwd=tmp_path)
    for name in ("dtw", "health", "history", "mlflow", "progress", "spike-guard", "tensorboard"):
        assert f"numflow-{name}" in listing


def test_the_plugins_fire_and_hear_each_other(programs, tmp_path):
    assert output_of(programs / "python", "-W", "error", "-c", JOB, cwd=tmp_path) == ""
    rows = (tmp_path / "logs" / "history.csv").read_text().splitlines()[1:]
    assert [row.split(",")[::2] for row in rows] == [
        ["5", '"loss"'],
        ["10", '"loss"'],
        ["15", '"loss"'],
        ["15", '"spike"'],
    ]
    assert (tmp_path / "logs" / "history.png").read_bytes().startswith(b"\x89PNG")
    [events] = (tmp_path / "logs").glob("*tfevents*")
    assert b"spike" in events.read_bytes()


def test_a_session_imports_no_library_of_a_plugin_that_it_does_not_name(programs, tmp_path):
    code = "import sys, numflow as nf; nf.MonitoredSession(nf.Graph()).close(); print(*sys.modules)"
    modules = set(output_of(programs / "python", "-c", code, cwd=tmp_path).split())
    assert "numflow_mlflow" in modules
    assert modules.isdisjoint({"matplotlib", "mlflow", "optuna", "rich", "tensorboard"})


@pytest.mark.parametrize("name", ["health", "mlflow", "optuna"])
def test_a_readmes_examples_run_from_the_wheel(programs, tmp_path, name):
    readme = (ROOT / "plugins" / f"numflow-{name}" / "README.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.S))
    output_of(programs / "python", "-c", code, cwd=tmp_path)


def test_the_documented_package_passes_its_tests(programs, from_the_docs, tmp_path):
    shutil.copy(from_the_docs / "test_spike_guard.py", tmp_path)
    assert "2 passed" in output_of(programs / "pytest", cwd=tmp_path)
