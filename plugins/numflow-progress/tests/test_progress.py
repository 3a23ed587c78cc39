import io
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyte
import pytest
from numflow_progress import Progress

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_hook


@pytest.fixture
def job():
    """The loss of step n is 101 - n."""
    with nf.Graph(seed=0) as graph:
        w = nf.Variable(100.0, name="w")
        vector = nf.Variable([1.0, 2.0, 2.0, 4.0], name="vector", trainable=False)
        train = nf.optimizers.SGD(1.0).minimize(w)
    return SimpleNamespace(graph=graph, w=w, vector=vector, train=train)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        screen = pyte.Screen(100, 20)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        return screen

    def lines(self):
        return [line.rstrip() for line in self.screen().display if line.strip()]


@pytest.fixture
def attach(monkeypatch):
    """A function, because pytest sets sys.stderr again after the fixtures have run."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")

    def attach():
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        return terminal

    return attach


class TenStepsASecond(nf.hooks.Hook):
    now = 0.0

    def after_session_run(self):
        self.now += 0.1


@pytest.mark.parametrize("start", [0, 40])
def test_it_shows_the_step_loss_rate_and_time_left(job, attach, monkeypatch, start):
    terminal, clock = attach(), TenStepsASecond()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    hooks = [clock, Progress(every=10), nf.hooks.StopAtStep(1000)]
    with nf.MonitoredSession(job.graph, hooks) as session:
        session.set({job.graph.global_step: start, job.w: 100 - start})
        for _ in range(start, 70):
            session.run(job.train)
        bar, values = terminal.lines()
    seconds = (70 - start) // 10
    assert re.fullmatch(f"step 70/1,000 [━╸╺ ]+ 0:00:0{seconds}  10 steps/s  0:01:33 left", bar)
    assert values == "loss 31"


def test_the_last_state_stays_with_reported_numbers(job, attach):
    terminal = attach()
    with nf.MonitoredSession(job.graph, [Progress()]) as session:
        session.loop(job.train, 25)
        session.report({"accuracy": np.float32(0.5), "loss": 7, "weights": np.ones(3), "x": "a"})
    bar, values = terminal.lines()
    assert bar.startswith("step 25/25 ━")
    assert "left" not in bar
    assert values == "loss 75  accuracy 0.5  reported/loss 7"
    assert sys.stderr is terminal


def test_without_a_last_step_there_is_no_bar(job, attach):
    terminal = attach()
    with nf.MonitoredSession(job.graph, [Progress(every=1, tensors={"w": "w"})]) as session:
        session.run(job.train)
    assert re.fullmatch(r"step 1  0:00:\d\d\nw 100", "\n".join(terminal.lines()))


def test_each_optimizers_loss_is_shown(job, attach):
    terminal = attach()
    with job.graph:
        other = nf.Variable(5.0)
        second = nf.optimizers.SGD(1.0).minimize(other, advance_step=False)
    with nf.MonitoredSession(job.graph, [Progress(every=2)]) as session:
        session.loop([job.train, second], 2)
    assert terminal.lines()[1] == "loss/0 99  loss/1 4"


def test_off_a_terminal_it_is_silent_and_never_due(job, capsys):
    progress = Progress(every=1)
    with nf.MonitoredSession(job.graph, [progress]) as session:
        assert progress.next_due(0) is None
        session.loop(job.train, 10)
        session.report({"accuracy": 1})
    assert capsys.readouterr() == ("", "")


def test_a_session_that_does_not_train_leaves_nothing_on_the_screen(job, attach):
    terminal = attach()
    with nf.MonitoredSession(job.graph, [Progress()]) as session:
        session.run(job.w)
    assert (terminal.lines(), terminal.screen().cursor.y) == ([], 0)


def test_it_is_due_only_when_its_trigger_is(job, attach):
    attach()
    progress = Progress(trigger=nf.hooks.StepHookTrigger(500))
    with nf.MonitoredSession(job.graph, [progress]) as session:
        session.run(job.train)
        assert progress.next_due(1) == 500


def test_tags_and_printed_lines_stay_text(job, attach):
    terminal = attach()
    progress = Progress(every=1, tensors={"[/b]:smile:\n\x1b[2J": job.w})
    with nf.MonitoredSession(job.graph, [progress]) as session:
        session.run(job.train)
        print("[/red] :smile:", file=sys.stderr)
        session.run(job.train)
    printed, _, values = terminal.lines()
    assert (printed, values) == ("[/red] :smile:", r"[/b]:smile:\n\x1b[2J 99")


def test_two_bars_and_an_error_leave_the_terminal_sound(job, attach):
    terminal = attach()
    session = nf.MonitoredSession(job.graph, [Progress(every=1), Progress(every=1)])
    session.loop(job.train, 3)
    assert not terminal.screen().cursor.hidden
    with pytest.raises(KeyError), session:
        raise KeyError
    assert sys.stderr is terminal
    assert terminal.lines()[1:] == ["loss 98"]


def test_it_pickles_while_it_shows(job, attach):
    terminal, progress = attach(), Progress(every=1, tensors={"w": job.w})
    with nf.MonitoredSession(job.graph, [progress]) as session:
        session.run(job.train)
        copy = pickle.loads(pickle.dumps(progress))
    with nf.MonitoredSession(job.graph, [copy]) as session:
        session.loop(job.train, 5)
    assert terminal.lines()[-1] == "w 96"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"seconds": "soon"}, "seconds must be a number"),
        ({"trigger": 100}, "Expected a trigger"),
        ({"tensors": ["w"]}, "takes a dict"),
        ({"tensors": {"v": "vector"}}, "records scalars, but 'v'"),
    ],
)
def test_bad_options_are_refused(job, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nf.MonitoredSession(job.graph, [Progress(**options)])


def test_it_is_a_sound_hook(attach):
    terminal = attach()
    check_hook(lambda: Progress(every=2))
    assert "steps/s" in terminal.getvalue()
    assert sys.stderr is terminal


def test_importing_it_imports_no_heavy_library():
    code = "import sys, numflow_progress; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numflow_progress" in modules
    assert not {"rich"} & set(modules)


def test_the_readmes_example_runs_with_the_installed_plugin(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_each_task_shows_its_own_loss_even_from_the_first_releases_pickle(attach):
    with nf.Graph() as graph:
        inputs = [nf.placeholder("float32", []) for _ in range(2)]
        steps = [nf.optimizers.SGD(0.0).minimize(x * nf.Variable(1.0)) for x in inputs]
    old = Path(__file__).with_name("first_release") / "hook.pickle"
    terminal = attach()
    with nf.MonitoredSession(graph, [pickle.loads(old.read_bytes())]) as session:
        for task in 0, 1:
            session.run(steps[task], {inputs[task]: 5 + task})
    assert terminal.lines()[1] == "loss/0 5  loss/1 6"
