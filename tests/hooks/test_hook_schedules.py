"""A monitored session against a model that takes one step at a time and knows no schedule."""

from hypothesis import given
from hypothesis import strategies as st
from support import assert_identical, classifier, examples, state_of

import numflow as nf
from numflow.hooks import Hook, SessionRunArgs, StepHookTrigger, TimeHookTrigger, TriggeredHook
from numflow.testing import triggers

BATCHES = 21  # Three epochs.


class Triggered(TriggeredHook):
    def __init__(self, name, calls, loss, trigger, at_end, stop_at):
        super().__init__(trigger, at_end)
        self.name, self.calls, self.fetches, self.stop_at = name, calls, loss, stop_at

    def on_trigger(self, step, elapsed, run_result, session):
        self.calls.append((self.name, step, run_result.values, elapsed and elapsed[1]))
        if step >= self.stop_at:
            session.request_stop()


class EveryRun(Hook):
    def __init__(self, name, calls, loss):
        self.name, self.calls, self.loss = name, calls, loss

    def before_session_run(self):
        return SessionRunArgs(self.loss)

    def after_session_run(self, run_context, run_result):
        self.calls.append((self.name, run_context.step, run_result.values))


class Model:
    def __init__(self, job, specs, last_step):
        self.job, self.specs, self.last_step = job, specs, last_step
        self.session = nf.Session(job.graph, threads=1)
        self.step, self.stopped, self.calls, self.fired = 0, last_step == 0, [], {}
        self.ahead = 0

    def is_at_end(self):
        """Whether runs that do not train have reached the end of the data."""
        return max(self.step - 1, 0) + self.ahead == BATCHES

    def fires(self, name, trigger):
        if isinstance(trigger, StepHookTrigger):
            return self.step % trigger.steps == 0 and self.step >= trigger.start_step
        return isinstance(trigger, TimeHookTrigger) and (not trigger.seconds or self.step == 1)

    def fire(self, name, loss):
        since = self.step - self.fired[name] if name in self.fired else None
        self.calls.append((name, self.step, loss, since))
        self.fired[name] = self.step

    def run(self, trains):
        loss = self.session.run(self.job.loss, targets=self.job.train if trains else ())
        self.ahead = 0 if trains else self.ahead + 1
        self.step += trains
        for name, spec in enumerate(self.specs):
            if spec is None:
                self.calls.append((name, self.step - trains, loss))
            elif trains and self.fires(name, spec[0]):
                self.fire(name, loss)
                self.stopped |= self.step >= spec[2]
        self.stopped |= self.step >= self.last_step
        return loss

    def loop(self, steps):
        start = self.step
        while self.step - start < steps and self.step < BATCHES and not self.stopped:
            self.run(True)
        return self.step - start

    def end(self):
        for name, spec in enumerate(self.specs):
            if spec and spec[1] and self.step and self.fired.get(name) != self.step:
                self.fire(name, self.session.run(self.job.loss, targets=self.job.idle))
        self.session.close()


@examples(5)
@given(
    specs=st.lists(
        st.tuples(triggers(), st.booleans(), st.integers(5, 40)) | st.none(), max_size=4
    ),
    script=st.lists(st.sampled_from(["run", "evaluate"]) | st.integers(0, 15), max_size=7),
    last_step=st.integers(0, 40).map(lambda n: 40 - n),
    threads=st.integers(1, 2),
)
def test_calls_and_values_equal_those_of_the_model(specs, script, last_step, threads):
    job, calls = classifier(epochs=3), []
    job.idle = job.graph.global_step.assign_add(0)  # A run with it sees the last training draw.
    model = Model(job, specs, last_step)
    hooks = [
        Triggered(name, calls, job.loss, *spec) if spec else EveryRun(name, calls, job.loss)
        for name, spec in enumerate(specs)
    ]
    hooks.append(nf.hooks.StopAtStep(last_step))
    with nf.MonitoredSession(job.graph, hooks, threads=threads) as session:
        for call in script:
            if isinstance(call, int):
                assert session.loop(job.train, call) == model.loop(call)
            elif call == "evaluate" or model.stopped or model.step == BATCHES:
                assert model.is_at_end() or session.run(job.loss) == model.run(False)
            else:
                assert session.run([job.loss, job.train]) == [model.run(True), None]
            assert session.should_stop == model.stopped or model.step == BATCHES
        assert_identical(state_of(session), state_of(model.session))
    model.end()
    assert calls == model.calls


@given(every=st.integers(1, 9), period=st.integers(1, 4), natively=st.booleans())
def test_under_accumulation_a_hook_sees_only_the_runs_that_update(every, period, natively):
    class Watching(Hook):
        def next_due(self, step):
            return step - step % period + period

        def after_session_run(self, run_context):
            seen.append((run_context.session.get("global_step"), run_context.last_step))

    job, seen, last = classifier(epochs=3), [], -(-BATCHES // every)
    train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), every).minimize(job.loss)
    with nf.MonitoredSession(job.graph, [Watching()]) as session:
        while not session.should_stop:
            session.loop(train) if natively else session.run(train)
    assert seen == [(step, last) for step in range(period, last + 1, period)]
