"""Hook calls recorded from TensorFlow 2.22. docs/tensorflow.md lists the differences made here."""

import collections
import json

import numpy as np
import pytest
from support import ROOT

import numflow as nf

CASES = json.loads((ROOT / "tests/goldens/hook_cases.json").read_text())["cases"]
THROWN = {
    "Aborted": nf.errors.UnavailableError,
    "Unavailable": nf.errors.UnavailableError,
    "StopIteration": StopIteration,
    "ValueError": ValueError,
}
ERRORS = {
    "feed_conflict_hooks": (nf.errors.InvalidArgumentError, "both the hook A and the hook B"),
    "feed_conflict_caller": (nf.errors.InvalidArgumentError, "both the caller and the hook A"),
    "run_after_stop": (nf.errors.FailedPreconditionError, "stopped"),
    "op_error": (nf.errors.InvalidArgumentError, "it failed"),
}


def expected_events(case):
    events = json.loads(json.dumps(case["events"]))
    for event in events:
        event.pop("graph_frozen", None)  # A graph may always grow.
        if event.get("metadata"):  # Any trace level also fills the cost graph.
            event["metadata"].insert(1, "cost_graph")
    after_runs = [event for event in events if event["at"] == "after_run"]
    match case["id"]:
        case "options_merge":  # The shortest timeout wins.
            for event in after_runs[:3]:
                event["options"]["timeout_in_ms"] = 30000
            after_runs[2]["metadata"] = []  # Only the hooks that ask get it.
        case "trace_levels_1_and_2":
            for event in after_runs:
                event["options"]["trace_level"] = 3
        case "error_in_end":
            events.append({"hook": "C", "at": "end", "step": 1})
        case "recover_before_run":  # With no checkpoint, the variables are kept.
            for event in events[-9:]:
                for key in {"step", "value"} & event.keys():
                    event[key] += 2
        case "recovery_forgets_stop":  # So is the stop.
            del events[-7:-2]
            for event in events[8:]:
                event |= {key: event[key] + 1 for key in ("step", "value") if key in event}
                event |= {key: True for key in ("stop_requested", "should_stop") if key in event}
            events[-2]["step"] = events[-1]["step"] = 2
    return events


class Scripted(nf.hooks.Hook):
    def __init__(self, rules, events):
        self.rules, self.events, self.visits = rules, events, collections.Counter()

    def visit(self, at, context=None, **seen):
        if context:
            seen["stop_requested"] = context.stop_requested
        self.events.append({"hook": type(self).__name__, "at": at, **seen})
        self.visits[at] += 1
        for rule in self.rules:
            if rule["at"] == at and rule["call"] in (None, self.visits[at]):
                if "throw" in rule:
                    raise THROWN[rule["throw"]]()
                if rule.get("request_stop"):
                    context.request_stop()
                return nf.hooks.SessionRunArgs(**arguments(rule))
        return None

    def begin(self):
        self.visit("begin")

    def after_session_creation(self, session):
        self.visit("after_create_session", step=session.get("step"))

    def before_session_run(self, run_context):
        args = run_context.args
        return self.visit("before_run", run_context, fetches=args.fetches, feeds=args.feeds or {})

    def after_session_run(self, run_context, run_result):
        fields = run_result.options.ListFields() if run_result.options else []
        options = {field.name: value for field, value in fields}
        filled = run_result.run_metadata.ListFields() if run_result.run_metadata else []
        seen = {"options": options, "metadata": [field.name for field, _ in filled]}
        self.visit("after_run", run_context, results=run_result.values, **seen)

    def end(self, session):
        self.visit("end", step=session.get("step"))


def arguments(call):
    options = nf.RunOptions(**call["options"]) if "options" in call else None
    return {"fetches": call.get("fetches"), "feeds": call.get("feeds"), "options": options}


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_recorded_case(case, graph):
    x, y = nf.constant(1.0, name="x"), nf.constant(10.0, name="y")
    nf.add(x, y, name="sum")
    nf.multiply(x, 2, name="double_x")
    nf.Variable(0, "step").assign_add(1, name="train")
    nf.identity(nf.data.Dataset(np.arange(3)).next(), name="item")
    nf.group(name="noop")
    nf.check(False, "it failed", name="fail")
    events = []
    hooks = [type(h["name"], (Scripted,), {})(h["rules"], events) for h in case["hooks"]]

    def play():
        with nf.MonitoredSession(graph, hooks) as session:
            for call in case["runs"]:
                value, stop = session.run(**arguments(call)), session.should_stop
                events.append({"hook": None, "at": "returned", "value": value, "should_stop": stop})
                if stop and case["check_stop"]:
                    break

    if case["error"]:
        kind, message = ERRORS.get(case["id"], (ValueError, "in (begin|end|after_session_run) of"))
        with pytest.raises(kind, match=message):
            play()
    else:
        play()
    assert events == expected_events(case)
