"""pluggy's marks, wrappers and monitoring across a session's hooks; and their shared plans."""

import dataclasses

import numpy as np
import pytest

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.hooks import CheckpointSaver, Hook, SessionRunArgs, StepHookTrigger, TriggeredHook
from numflow.runtime import plan_cache


@pytest.fixture
def tick(graph):
    return graph.global_step.assign_add(1)


def noting(events, name, spec="after_session_run", **marks):
    return type(name, (), {spec: nf.hookimpl(**marks)(lambda self: events.append(name))})()


class Fetcher(TriggeredHook):
    def __init__(self, fetches, every=1):
        super().__init__(StepHookTrigger(every), trigger_at_end=False)
        self.fetches, self.values = fetches, {}

    def on_trigger(self, step, elapsed, run_result, session):
        self.values[step] = run_result.values


class Counter(Hook):
    runs = reports = 0

    def after_session_run(self):
        self.runs += 1

    def on_metrics(self):
        self.reports += 1

    def state_dict(self):
        return {"runs": self.runs, "reports": self.reports}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("spec", ["begin", "before_session_run", "after_session_run", "end"])
def test_marks_and_wrappers_act_across_hooks(graph, tick, spec):
    events = []

    def new_style(self):
        events.append("<new")
        results = yield
        events.append("new>")
        return results

    def old_style(self):
        events.append("<old")
        yield
        events.append("old>")

    hooks = [
        noting(events, "last", spec, trylast=True),
        noting(events, "a", spec),
        type("New", (), {spec: nf.hookimpl(wrapper=True)(new_style)})(),
        noting(events, "b", spec),
        noting(events, "first", spec, tryfirst=True),
        type("Old", (), {spec: nf.hookimpl(hookwrapper=True)(old_style)})(),
    ]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 1)
    assert events == ["<new", "<old", "first", "a", "b", "last", "old>", "new>"]


@pytest.mark.parametrize("is_old_style", [False, True])
def test_a_wrapper_may_change_the_others_answers_and_add_its_own(graph, tick, is_old_style):
    a, b, c = (nf.constant(x) for x in (1, 2, 3))

    def changed(answers):
        return [answers[1], dataclasses.replace(answers[0], fetches=a * 10), SessionRunArgs(c)]

    def new_style(self):
        return changed((yield))

    def old_style(self):
        outcome = yield
        outcome.force_result(changed(outcome.get_result()))

    class Wrapper(Hook):
        before_session_run = nf.hookimpl(wrapper=not is_old_style, hookwrapper=is_old_style)(
            old_style if is_old_style else new_style
        )

        def after_session_run(self, run_result):
            self.values = {1: run_result.values}

    hooks = [Fetcher(a), Wrapper(), Fetcher(b)]
    with nf.MonitoredSession(graph, [Counter(), *hooks]) as session:
        session.run(tick)
    assert [hook.values[1] for hook in hooks] == [10, 3, 2]


def test_a_wrapper_sees_an_error_which_still_names_its_hook(graph):
    events = []

    class Failing(Hook):
        def end(self):
            raise RuntimeError("failed")

    class Watching(Hook):
        @nf.hookimpl(wrapper=True)
        def end(self):
            try:
                return (yield)
            except RuntimeError:
                events.append("seen")
                raise

    with pytest.raises(RuntimeError) as caught:
        nf.MonitoredSession(graph, [Watching(), Failing(), noting(events, "later", "end")]).close()
    assert events == ["seen", "later"]
    assert caught.value.__notes__ == ["  in end of the hook Failing"]


def test_monitoring_and_tracing_see_the_hooks_that_are_due(graph, tick):
    calls, lines = [], []

    def before(spec, implementations, arguments):
        if spec == "after_session_run":
            calls.append([x.plugin_name for x in reversed(implementations)])

    with nf.MonitoredSession(graph, [Fetcher(None, 2), Fetcher(None, 3)]) as session:
        manager = session.plugin_manager
        manager.add_hookcall_monitoring(before, lambda *arguments: None)
        manager.trace.root.setwriter(lines.append)
        manager.enable_tracing()
        session.loop(tick, 6)
        with pytest.raises(FailedPreconditionError, match="List a hook"):
            manager.register(Counter())
    assert calls == [["Fetcher"], ["Fetcher_1"], ["Fetcher"], ["Fetcher", "Fetcher_1"]]
    assert "finish next_due --> [2, 3]" in "".join(lines)


def test_a_save_inside_a_report_has_the_later_hooks_up_to_date(graph, tick, tmp_path):
    class Reporter(Fetcher):
        def on_trigger(self, step, elapsed, run_result, session):
            session.report({"loss": 1})

    class Saving(Hook):
        def on_metrics(self, session):
            session.save(tmp_path / "best")

    hooks = [Reporter(None, 2), Saving(), Saving(), counter := Counter()]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 5)
        assert (counter.runs, counter.reports) == (5, 2)
        session.restore(tmp_path / "best")
        assert (counter.runs, counter.reports) == (4, 2)


def test_a_saver_saves_after_even_a_hook_that_is_marked_last(graph, tick, tmp_path):
    class Late(Counter):
        after_session_run = nf.hookimpl(trylast=True)(lambda self: Counter.after_session_run(self))

    hooks = [late := Late(), CheckpointSaver(tmp_path, StepHookTrigger(2))]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 3)
        session.restore(tmp_path)
        assert late.runs == 2


def test_hooks_of_many_periods_need_few_plans(graph, tick, monkeypatch):
    plans, original = [], plan_cache.store.plan_for
    monkeypatch.setattr(plan_cache.store, "plan_for", lambda *x: plans.append(1) or original(*x))
    monkeypatch.setattr("numflow.hooks.dispatch.fetch_plans._SECONDS_FOR_EACH_NODE", 1.0)
    hooks = [Fetcher(graph.global_step * n, n) for n in range(2, 14)]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 200)
    for n, hook in enumerate(hooks, 2):
        assert hook.values == {step: (step - 1) * n for step in range(n, 201, n)}
    assert len(plans) <= 7


def test_a_shared_plan_computes_nothing_that_draws_or_fails_before_it_is_due(graph, tick):
    step, batch = graph.global_step, nf.data.Dataset(np.arange(9)).next()
    fragile = nf.take(nf.constant([5]), step - 39)
    hooks = [Fetcher(batch, 10), Fetcher(fragile, 40), *(Fetcher(step * n, n) for n in range(2, 8))]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 79)
        with pytest.raises(InvalidArgumentError, match="out of range"):
            session.run(tick)
    assert (list(hooks[0].values.values()), hooks[1].values) == (list(range(7)), {40: 5})


def test_a_hook_is_asked_again_only_when_its_answer_may_have_changed(graph, tick):
    class Hastening(Fetcher):
        def on_trigger(self, step, elapsed, run_result, session):
            if step == 12:
                rare.trigger = StepHookTrigger(7)

    rare, asked = Fetcher(None, 100), []

    def before(spec, implementations, arguments):
        if spec == "next_due" and any(x.plugin.hook is rare for x in implementations):
            asked.append(arguments["step"])

    with nf.MonitoredSession(graph, [Hastening(None, 3), rare]) as session:
        session.plugin_manager.add_hookcall_monitoring(before, lambda *arguments: None)
        session.loop(tick, 16)
        session.set({"global_step": 5})
        session.loop(tick, 3)
    assert (list(rare.values), asked) == ([14, 7], [0, 12, 14, 5, 7])
