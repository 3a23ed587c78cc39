"""`Session.explain`."""

import numpy as np
import pytest
from support import assert_identical, classifier, state_of

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError


def test_it_gives_stages_ops_shapes_and_this_graphs_lines_and_rates():
    for rate, name in (0.125, "first"), (0.375, "second"):
        with nf.Graph() as graph:
            x = nf.placeholder("float32", [None, 3], name)
            loss = nf.sum(nf.tanh(x @ nf.Variable(np.ones((3, 2), "float32"), "w")))
            train = nf.optimizers.SGD(rate).minimize(loss)
        with nf.Session(graph) as session:
            text = session.explain(train)
        assert text.index("stage, row by row") < text.index("stage, writing variables")
        assert "matmul tanh" in text
        assert f"reads  '{name}' float32[None, 3], 'w' float32[3, 2]" in text
        assert "writes 'w' float32[3, 2]" in text
        assert str(rate) in text
        assert "= tanh(v0)" in text.partition("\nkernel 2\n")[2]
        assert f"test_explain.py:{loss.origin.line}: loss = nf.sum(" in text
        assert "results" not in text


def test_fetches_and_feeds_change_the_plan():
    job = classifier()
    with nf.Session(job.graph) as session:
        drawn = session.explain(fetches="loss")
        fed = session.explain(fetches=job.loss, feeds=[job.x, job.y])
        assert fed == session.explain(fetches=job.loss, feeds={job.x: None, job.y.name: None})
        assert ("batch's size" in drawn, "batch's size" in fed) == (True, False)
        assert "results t" in fed
        with pytest.raises(InvalidArgumentError, match="in place of a batch"):
            session.explain(job.loss, feeds=[job.x])
        with pytest.raises(InvalidArgumentError, match="cannot be fed"):
            session.explain(job.loss, feeds=[job.train])
        with pytest.raises(InvalidArgumentError, match="nothing to explain"):
            session.explain([])
    with pytest.raises(FailedPreconditionError, match="closed"):
        session.explain(job.train)


def test_cycles_scans_predicates_and_host_ops(graph):
    w, accumulator = nf.Variable(np.ones(3, "float32")), nf.ConditionalAccumulator("float32", [3])
    total, _ = nf.scan(lambda total, row: (total + row * w, row), nf.zeros(3), nf.ones((5, 3)))
    give = accumulator.apply_grad(total)
    take = w.assign(accumulator.take_grad(2) * 2)
    train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2).minimize(nf.sum(w))
    with nf.Session(graph) as session:  # Running the take would block.
        giving, taking, training = session.explain(nf.cycle(give, give, take, train)).split(
            "run of"
        )[1:]
    assert "2 times" in giving
    assert giving.index("for each step of a scan of 5") < giving.index("in Python: apply_grad")
    assert taking.index("in Python: take_grad") < taking.index("multiply")
    assert "stage, writing variables, if t" in training


def test_it_shows_a_guards_checks_and_changes_nothing():
    class Counting(nf.hooks.Hook):
        runs = 0

        def before_session_run(self, run_context):
            self.runs += 1

    states = []
    for explains in False, True:
        job, hook = classifier(), Counting()
        with nf.MonitoredSession(job.graph, [nf.hooks.NanGuard(), hook]) as session:
            session.loop(job.train, 2)
            if explains:
                guarded = session.explain(job.train)
                session.explain(fetches=job.loss)
            states.append([session.run(job.loss), *state_of(session), hook.runs])
    assert_identical(*states)
    with nf.Session(job.graph) as session:
        assert guarded.count("require") > session.explain(job.train).count("require")
