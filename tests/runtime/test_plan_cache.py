"""Prepared runs, and the cache that gives them out."""

import numflow as nf
from numflow.compiler.request import Request
from numflow.runtime.plan_cache import CACHE_ENTRIES
from numflow.runtime.session import engine_of


def test_equal_requests_share_a_prepared_run_until_the_graph_gains_state(graph):
    count = nf.Variable(0)
    add, double = count.assign_add(1), count * 2
    with nf.Session(graph) as session:
        engine = engine_of(session)
        run = engine.plans.prepare_node(double)
        assert engine.plans.prepare(Request(graph, (double,))) is run
        assert run.derive(list) is run.derive(list)
        session.run(add)
        assert engine.execute(run, ()) == [2]
        nf.Variable(1.0)
        session.run(add)
        assert engine.plans.refresh(run) is engine.plans.prepare_node(double) is not run
        assert engine.execute(run, ()) == [4]


def test_a_run_in_use_outlasts_many_that_are_made_once(graph):
    count = nf.Variable(0)
    add, others = count.assign_add(1), [count + i for i in range(2 * CACHE_ENTRIES)]
    with nf.Session(graph) as session:
        plans = engine_of(session).plans
        session.run(add)
        kept, dropped = plans.prepare_node(add), plans.prepare_node(others[0])
        executable = kept.executable
        for other in others:
            plans.prepare_node(other)
            session.run(add)
        assert plans.prepare_node(add) is kept
        assert kept.executable is executable is not None
        assert not dropped.is_current
        assert session.run(others[0]) == 1 + len(others)


def test_a_hooks_node_extends_a_run_after_the_callers_fetches(graph):
    count = nf.Variable(3)
    own, asked = count + 1, count * 2
    with nf.Session(graph) as session:
        engine = engine_of(session)
        run = engine.plans.prepare_node(own)
        extended = engine.plans.extend(run, (asked,), ())
        assert extended.request.own == (1, 0)
        assert engine.execute(extended, ()) == [4, 6]
