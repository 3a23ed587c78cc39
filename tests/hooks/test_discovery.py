"""Installed plugins, and hooks by name."""

import pytest
from support import run_python

import numflow as nf
from numflow.errors import InvalidArgumentError, NotFoundError

SOURCE = """
import sys, numflow as nf

class Greeter(nf.hooks.Hook):
    def __init__(self, word: str = "hello"):
        self.word = word
    def end(self):
        print(self.word, file=sys.stderr)

class Eager(nf.hooks.TriggeredHook):
    def __init__(self):
        super().__init__(nf.hooks.StepHookTrigger(1))

class Nosy(nf.hooks.Hook):
    def after_session_run(self):
        pass

class Calm(nf.hooks.TriggeredHook):
    def __init__(self):
        super().__init__(nf.hooks.StepHookTrigger(2))

@nf.hookimpl
def end():
    print("z", file=sys.stderr)

@nf.hookimpl
def numflow_hooks():
    return {"greet": Greeter}
"""


@pytest.fixture
def installed(tmp_path):
    """Runs a script with these entry points installed, and no others."""

    def run(script, switch=None, **entries):
        (tmp_path / "loud.py").write_text(SOURCE)
        (info := tmp_path / "loud-1.5.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text("Name: loud\nVersion: 1.5\n")
        lines = [f"{name} = {value}" for name, value in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[numflow]", *lines]))
        return run_python(script, PYTHONPATH=tmp_path, NUMFLOW_PLUGINS=switch)

    return run


def test_plugins_follow_the_listed_hooks_by_name_and_logs_need_no_set_up(installed):
    script = """
        import numflow as nf
        graph = nf.Graph()
        for plugins in True, True, False:
            hooks = [nf.hooks.TensorLogger({}, nf.hooks.NoHookTrigger(), formatter=lambda _: "log")]
            with nf.MonitoredSession(graph, hooks, plugins=plugins) as session:
                session.run(graph.global_step.assign_add(1))
    """
    entries = {"z": "loud", "broken": "absent", "a": "loud:Greeter"}
    errors = installed(script, **entries).errors
    assert errors.count("The plugin 'broken' failed to load") == 1
    assert errors.splitlines()[-7:] == ["log", "hello", "z"] * 2 + ["log"]
    assert installed(script, "0", **entries).errors == "log\n" * 3


def test_a_named_hook_is_used_only_when_named(installed):
    script = """
        import numflow as nf
        for hooks in [], ["greet", nf.hooks.create("greet", word="hi")]:
            nf.MonitoredSession(nf.Graph(), hooks).close()
        try:
            nf.MonitoredSession(nf.Graph(), ["greet"], plugins=False)
        except nf.errors.NotFoundError as error:
            print(error)
    """
    result = installed(script, z="loud")
    assert result.errors.split() == ["z", "hello", "hi", "z"]
    assert "Plugins are turned off" in result.out


def test_a_hook_whose_plugin_failed_to_import_names_the_package_and_the_error(installed):
    script = """
        import numflow as nf
        try:
            nf.hooks.create("greet")
        except nf.errors.NotFoundError as error:
            print(error)
    """
    out = installed(script, broken="absent").out
    assert "package loud 1.5" in out
    assert "No module named 'absent'" in out


def test_a_plugin_that_is_due_on_every_step_gets_one_warning(installed):
    script = """
        import warnings, numflow as nf
        warnings.simplefilter("always")
        with nf.MonitoredSession(graph := nf.Graph()) as session:
            session.loop(graph.global_step.assign_add(1), 20)
    """
    errors = installed(script, eager="loud:Eager", nosy="loud:Nosy", calm="loud:Calm").errors
    counts = [errors.count(f"{name!r} is due on every step") for name in ("eager", "nosy", "calm")]
    assert counts == [1, 1, 0]


def test_the_command_lists_versions_hooks_options_and_errors(installed):
    script = "from numflow.cli.main import main; main(['plugins'])"
    out = installed(script, z="loud", broken="absent").out
    assert "\n  stop_at_step(last_step)\n" in out
    assert "broken (loud 1.5)\n  failed to load: ModuleNotFoundError(" in out
    assert "z (loud 1.5)\n  greet(word='hello')\n  in every monitored session: end\n" in out


def test_built_in_names_and_wrong_ones():
    assert nf.hooks.create("loss", every=7).trigger == nf.hooks.StepHookTrigger(7)
    with pytest.raises(NotFoundError, match=r"'los'; there are .*loss"):
        nf.hooks.create("los")
    with pytest.raises(InvalidArgumentError, match=r"loss\(every=100\).*'evry'"):
        nf.hooks.create("loss", evry=7)
