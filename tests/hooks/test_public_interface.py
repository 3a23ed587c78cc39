"""The built-in hooks see and steer a session only through what the API reference lists."""

import ast
import importlib
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from test_private_names import attribute_uses, definitions, is_own, is_private

import numflow as nf
from numflow.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Node
from numflow.hooks import EarlyStopping, GraphStatus, SessionStatus, StepHookTrigger

FOLDER = Path(nf.hooks.__file__).parent
NOT_HOOKS = {"__init__", "named", "run", "spec"}
CHECKED = {
    *(f"numflow.hooks.{file.stem}" for file in FOLDER.glob("*.py") if file.stem not in NOT_HOOKS),
    "numflow.hooks.support.lookup",
    "numflow.hooks.support.watcher",
}
# What a hook may import besides public names and other checked modules. None reaches a session.
HELPERS = {
    # Checks of arguments, and the wording of their errors.
    "numflow._arguments": "integer real",
    "numflow._nest": "map_leaves",
    "numflow.graph.core": "Node type_of",
    "numflow.graph.walk": "explain",
    "numflow.runtime.checkpoints.file_format": "as_path",
    "numflow.runtime.requests": "find find_parts find_tensor prepare values_for",
    # Types, and functions of plain values.
    "numflow._memory": "Array",
    "numflow.hooks.support.metric_names": "is_held_out is_misspelling mode_for",
    "numflow.tracing.metadata": "join",
    # The bookkeeping of the saver's folder.
    "numflow.runtime.checkpoint_folder": "Folder",
    "numflow.runtime.checkpoints.best": "BestFiles",
}
NODE_INTERNALS = set(Node.__slots__) - {"graph", "name"}


def public_objects(module):
    for value in (getattr(module, name) for name in module.__all__):
        yield from public_objects(value) if inspect.ismodule(value) else [value]


def imported_names(tree):
    """Each of numflow's names that `tree` uses, as its module and its name there."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((x.name, "__name__") for x in node.names if x.name.startswith("numflow"))
        if not (isinstance(node, ast.ImportFrom) and node.module.startswith("numflow")):
            continue
        for alias in node.names:
            if inspect.ismodule(value := getattr(importlib.import_module(node.module), alias.name)):
                uses, local = attribute_uses(tree), alias.asname or alias.name
                yield from ((value.__name__, x) for _, of, x in uses if ast.unparse(of) == local)
            else:
                yield node.module, alias.name


def reaches(source, inherited=()):
    """The internal names that a hook's `source` uses. `inherited` are its base classes' own."""
    tree, public = ast.parse(source), {id(x) for x in public_objects(nf)}
    found = {
        name
        for module, name in imported_names(tree)
        if id(getattr(importlib.import_module(module), name)) not in public
        and module not in CHECKED
        and name not in HELPERS.get(module, "").split()
    }
    own = set(definitions(tree))
    for _, holder, name in attribute_uses(tree):
        is_foreign = is_private(name) and name not in own and name not in inherited
        if is_foreign or (name in NODE_INTERNALS and not is_own(holder)):
            found.add(name)
    return found


@pytest.mark.parametrize("module", sorted(CHECKED))
def test_a_built_in_hook_uses_only_what_a_plugin_may_use(module):
    # These two bases are not public, so an author would copy them too.
    bases = (ast.parse((FOLDER / x).read_text()) for x in ("stopping.py", "support/watcher.py"))
    inherited = {name for tree in bases for name in definitions(tree)}
    assert reaches(inspect.getsource(importlib.import_module(module)), inherited) == set()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from numflow.runtime.session import Session, engine_of", "engine_of"),
        ("from numflow.ops.stateful import state\nstate.group(state.write_rows())", "write_rows"),
        ("def f():\n    from numflow.hooks.support.bare import state_of", "state_of"),
        ("import numflow.runtime.engine", "__name__"),
        ("session._engine", "_engine"),
        ("self._fire()", "_fire"),
        ("tensor.inputs", "inputs"),
    ],
)
def test_each_way_of_reaching_in_is_found(source, name):
    assert reaches(source) == {name}


def test_copies_of_built_in_hooks_work_with_the_originals(graph):
    def copy(file, name):
        return runpy.run_path(FOLDER / file, run_name="plugin")[name]

    train = nf.optimizers.SGD(1.0).minimize(w := nf.Variable(0.0))
    average = copy("averaging.py", "AverageWeights")(None)
    evaluator = copy("evaluator.py", "Evaluator")({"val_loss": -w}, StepHookTrigger(2))
    with pytest.raises(InvalidArgumentError, match="nothing reports"):
        nf.MonitoredSession(graph, [evaluator, EarlyStopping("val_los", mode="min")])
    hooks = [average, evaluator, EarlyStopping("other", mode="min")]
    refusal = pytest.raises(InvalidArgumentError, match="nothing reports")
    with refusal, nf.MonitoredSession(graph, hooks) as session:
        session.loop(train)
    hooks[2] = EarlyStopping("val_loss", patience=1)
    with nf.MonitoredSession(graph, hooks) as session:
        assert session.loop(train) == 4
        assert (session.get(w), average.values(session)) == (-2, {w: -1.5})


def test_a_subclass_is_not_taken_to_declare_all_its_metrics():
    class Stops(nf.hooks.StopAtStep): ...

    class Records(nf.hooks.Recorder): ...

    class RecordsAndReports(nf.hooks.Recorder):
        declares_all_metrics = False

    kinds = nf.hooks.StopAtStep, Stops, Records, RecordsAndReports
    assert [x.declares_all_metrics for x in kinds] == [True, False, True, False]


def test_a_snapshot_goes_through_a_file_and_resumes_its_job(graph, tmp_path):
    train = nf.optimizers.SGD(1.0).minimize(w := nf.Variable(0.0))
    with nf.Session(graph) as session:
        before = session.snapshot().fingerprint(graph)
        session.loop(train, 3)
        (snapshot := session.snapshot()).write(file := tmp_path / "file")
        job = session.job
    stored = nf.Snapshot.read(file)
    assert (stored["step"], stored.path) == (3, file)
    assert before != snapshot.fingerprint(graph) == stored.fingerprint(graph)
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match=r"Snapshot\.read"):
            SessionStatus(session).resume(snapshot)
        SessionStatus(session).resume(stored)
        assert (session.get(w), session.job, SessionStatus(session).jumps) == (-3, job, [3])
    with nf.Session(graph, seed=5) as session, pytest.raises(FailedPreconditionError, match="seed"):
        SessionStatus(session).resume(stored)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DataLossError):
        nf.Snapshot.read(file)


def test_substituted_values_are_taken_back_after_an_error(graph):
    w = nf.Variable(1.0, "w")
    evaluation = nf.Evaluation(graph, {"m": -w})
    with nf.Session(graph) as session:
        with session.substituting({"w": 5}):
            assert evaluation.run(session) == {"m": -5}
        with pytest.raises(KeyError), session.substituting({w: 7}):
            raise KeyError
        assert session.get(w) == 1


def test_assign_rows_checks_its_arguments_and_its_indices(graph):
    table, indices = nf.Variable(np.zeros((3, 2), np.float32)), nf.placeholder("int64", [None])
    write = table.assign_rows(indices, [[1, 1], [2, 2], [3, 3]])
    with nf.Session(graph) as session:
        session.run(write, {indices: [2, -1, 2]})
        for wrong in [0, 1, 3], [0, 1], [0, 1, 1, 1]:
            with pytest.raises(InvalidArgumentError):
                session.run(write, {indices: wrong})
        assert session.get(table).tolist() == [[0, 0], [0, 0], [3, 3]]
    for wrong in ([0.5], [[1, 1]]), ([0], [[1]]), ([0, 1], [[1, 1]]), (0, [1, 1]):
        with pytest.raises(InvalidArgumentError, match="assign_rows"):
            table.assign_rows(*wrong)


def test_the_graphs_status_says_what_is_trained(graph):
    x, unused = nf.placeholder("float32", [4, 2]), nf.placeholder("float32", [])
    loss = nf.mean(nf.nn.BatchNorm()(x, training=True))
    (optimizer := nf.optimizers.SGD(1.0)).minimize(loss)
    status = GraphStatus(graph)
    assert status.trained_by == {v: {optimizer} for v in graph.model_variables}
    assert all(status.is_statistic(v) != v.trainable for v in graph.model_variables)
    assert status.training_depends_on([x, unused])
    assert not status.training_depends_on(unused)
    assert list(status.losses) == ["loss"]
    assert not status.has_workers
