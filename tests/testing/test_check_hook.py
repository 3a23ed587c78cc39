"""`check_hook` fails each planted bug, and passes hooks that are sound."""

import functools
import threading
import time

import pytest

import numflow as nf
from numflow import testing
from numflow.testing.hook_comparisons import compare_hooks

check_hook = functools.partial(testing.check_hook, examples=1)


class NeedsARun(nf.hooks.Hook):
    def after_session_run(self):
        self.seen = True

    def end(self):
        assert hasattr(self, "seen"), "no run came"


class Meddles(nf.hooks.Hook):
    def on_metrics(self, session):
        session.set({"sgd/lr_scale": 0.5})


class Forgets(nf.hooks.Hook):
    runs = 0

    def after_session_run(self):
        self.runs += 1

    def state_dict(self):
        return {"runs": self.runs}

    def load_state_dict(self, state):
        pass


class FailsOnError(nf.hooks.Hook):
    def on_error(self):
        raise KeyError


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [
        (NeedsARun, "no run came"),
        (Meddles, "has changed"),
        (Forgets, "did not come back"),
        (FailsOnError, "raised KeyError"),
    ],
)
def test_check_hook_finds_a_fault(hook, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_hook(hook)


def test_check_hook_finds_a_file_that_an_error_leaves_open(tmp_path):
    files = []

    class Writes(nf.hooks.Hook):
        def begin(self):
            files.append((tmp_path / str(len(files))).open("w"))

        def end(self):
            files[-1].close()

    with pytest.raises(AssertionError, match=r"left .* open"):
        check_hook(Writes)
    for file in files:
        file.close()


class Patience(nf.hooks.Hook):
    """A sound hook that halves the rate at each third report with no improvement."""

    saved = "_best", "_waited"

    def __init__(self):
        Patience.begin(self)

    def begin(self):
        self._best, self._waited = 1e9, 0

    def on_metrics(self, session, metrics):
        self._waited = 0 if metrics["val_loss"] < self._best else self._waited + 1
        self._best = min(self._best, metrics["val_loss"])
        if self._waited % 3 == 2:
            scale = session.graph.optimizers[0].lr_scale
            session.set({scale: session.get(scale) / 2})

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


class LeavesOutTheCount(Patience):
    saved = ("_best",)


class LeavesOutTheBest(Patience):
    saved = ("_waited",)


class ResetsOnlyTheCount(Patience):
    def begin(self):
        self._waited = 0


class ResetsAfterTheRestore(Patience):
    def after_session_creation(self):
        self.begin()


class Smooths(nf.hooks.TriggeredHook):
    """Keeps a moving average of the loss, but has no `state_dict`."""

    def __init__(self):
        super().__init__(nf.hooks.StepHookTrigger(4))

    def begin(self, graph):
        self.fetches, self.mean = graph["loss"], 0.0

    def on_trigger(self, step, elapsed, run_result, session):
        self.mean += 0.1 * (run_result.values - self.mean)


class StopsByItsOwnCount(nf.hooks.Hook):
    def begin(self):
        self._steps = 0

    def after_session_run(self, run_context):
        self._steps += run_context.current_step - run_context.step
        if self._steps == 20:
            run_context.request_stop()


class Lists(nf.hooks.TriggeredHook):
    """Lists the losses, and never empties the list."""

    def __init__(self):
        super().__init__(nf.hooks.StepHookTrigger(4))
        self.fetches, self.losses = "loss", []

    def on_trigger(self, step, elapsed, run_result, session):
        self.losses.append(run_result.values)


class TakesEachRunForAStep(nf.hooks.Hook):
    def after_session_run(self, run_context):
        assert run_context.current_step - run_context.step == run_context.trains, "no step"


class TakesTheFirstOptimizer(nf.hooks.Hook):
    def before_session_run(self, run_context):
        first = run_context.session.graph.optimizers[:1]
        assert run_context.optimizers in ([], first), "another optimizer"


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [
        (LeavesOutTheCount, "a resumed hook differs.* the variable"),
        (LeavesOutTheBest, "a resumed hook differs"),
        (ResetsOnlyTheCount, "has served another graph differs.* Reset its state in begin"),
        (ResetsAfterTheRestore, "a resumed hook differs"),
        (Smooths, r"a resumed hook differs.* the attribute mean is .* ignore=\['mean'\]"),
        (StopsByItsOwnCount, "a resumed hook differs.* global_step is 23, not 20"),
        (Lists, r"has served another graph differs.* attribute losses\[0\]"),
        (TakesEachRunForAStep, "no step"),
        (TakesTheFirstOptimizer, "another optimizer"),
    ],
)
def test_check_hook_finds_a_fault_in_a_resumed_reused_or_composed_job(hook, complaint):
    # The random scripts that `check_hook` starts with find none of these, so most cases skip them.
    check = check_hook if hook is Smooths else compare_hooks
    with pytest.raises(AssertionError, match=complaint):
        check(hook, changes_training=issubclass(hook, Patience), ignore=())


def test_sound_hooks_pass_with_clocks_files_and_locks(tmp_path):
    class Timed(Lists):
        def begin(self):
            self.file, self.lock = (tmp_path / "log").open("a"), threading.Lock()

        def after_session_creation(self, session):
            self.started, self.first_step = time.monotonic(), session.get("global_step")
            self.losses, self.firings = [], 0

        def on_trigger(self, step, elapsed, run_result, session):
            super().on_trigger(step, elapsed, run_result, session)
            self.firings += 1
            session.report({"rate": self.firings / (time.monotonic() - self.started)})

        def end(self):
            self.file.close()

        on_error = end

    check_hook(Timed)
    compare_hooks(Patience, changes_training=True, ignore=())
    check_hook(Smooths, ignore=["mean"])
