"""What a run reads, writes and returns, and what happens when it fails."""

import threading

import numpy as np
import pytest
from support import assert_identical, classifier, state_of

import numflow as nf
from numflow import _memory
from numflow.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)


def test_a_run_reads_variables_as_they_were_at_its_start(graph):
    a, b, m = nf.Variable([1.0, 2.0]), nf.Variable([3.0, 4.0]), nf.Variable([[1.0, 2], [3, 4]])
    writes = nf.group(a.assign(b), b.assign(a[::-1]), m.assign(m @ m + m.T))
    with nf.Session(graph) as session:
        assert [x.tolist() for x in session.run([a, nf.after(writes, b)])] == [[1, 2], [3, 4]]
        assert [x.tolist() for x in session.get([a, b, m])] == [[3, 4], [2, 1], [[8, 13], [17, 26]]]


def test_adds_to_one_variable_sum_and_other_double_writes_name_both_lines(graph):
    v = nf.Variable(1.0, "v")
    one = v.assign_add(1)
    two = v.assign_add(2)
    reset = v.assign(0)
    with nf.Session(graph) as session:
        assert session.run([one, one]) == [2, 2]
        session.run([one, two])
        with pytest.raises(InvalidArgumentError, match=r"(?s)'v' is written twice.*one =.*reset ="):
            session.run([one, reset])
        assert session.get(v) == 5


def test_a_run_advances_the_step_at_most_once(graph):
    first, second = (nf.optimizers.SGD(1).minimize(nf.Variable(1.0) ** 2) for _ in range(2))
    with nf.Session(graph) as session:
        session.run([first, second])
        session.run([first, graph.global_step.assign_add(1)])
        assert session.get("global_step") == 2


def test_results_keep_the_nesting_and_belong_to_the_caller(graph):
    x = nf.placeholder("float32", [2], "x")
    v = nf.Variable([0.0, 0.0])
    fetches = {"a": [x + 1, (nf.group(x), "x")], "v": v, "none": None}
    with nf.Session(graph) as session:
        first = session.run(fetches, {"x": [1, 2]})
        first["v"][:] = session.get(v)[:] = 9
        session.run(fetches, {x: [5, 5]})
        assert session.get(v).tolist() == [0, 0]
        assert session.run() is None
    plus_one, (nothing, same) = first["a"]
    assert (plus_one.tolist(), nothing, same.tolist(), first["none"]) == (
        [2, 3],
        None,
        [1, 2],
        None,
    )


def test_any_tensor_can_be_fed_which_cuts_off_its_producers(graph):
    v = nf.Variable(1.0)
    middle = v.assign_add(nf.placeholder("float32", [])) * 2
    with nf.Session(graph) as session:
        assert session.run(middle + v, {middle: 10, v: 5}) == 15
        assert session.get(v) == 1


def test_feeds_may_be_strided_read_only_or_of_another_width(graph):
    x, n = nf.placeholder("float32", [None, 2]), nf.placeholder("int32", [])
    array = np.arange(12.0).reshape(2, 6).T[::-2]
    array.flags.writeable = False
    with nf.Session(graph) as session:
        for value in array, array.astype(">f4"), np.broadcast_to(np.float32(1), (3, 2)):
            np.testing.assert_array_equal(
                session.run(x * n.astype(x.dtype), {x: value, n: 2}), 2 * value
            )


def test_a_run_time_size_never_broadcasts(graph):
    a, b = nf.placeholder("float32", [None]), nf.placeholder("float32", [None])
    total = nf.add(a, b, name="total")
    with nf.Session(graph) as session:
        assert session.run(total, {a: [1], b: [2]}) == [3]
        with pytest.raises(InvalidArgumentError, match=r"add 'total'.*never broadcasts"):
            session.run(total, {a: [1], b: [1, 2, 3]})


def failures():
    def fed(job, x=None, y=None):
        x = job.features[:4] if x is None else x
        return {nf.identity(job.x): x, job.x: x, job.y: job.labels[:4] if y is None else y}

    def with_placeholder(dtype, build, value):
        def make(job):
            with job.graph:
                p = nf.placeholder(dtype, [], "p")
                return [job.train, build(job, p)], None if value is None else {p: value}

        return make

    def foreign(job):
        with nf.Graph():
            return [job.train, nf.constant(1, name="foreign")], None

    def huge(job):
        with job.graph:
            return [job.train, nf.exp(nf.zeros((2**20, 2**20)), name="huge")], None

    def bad(make, cause, error=InvalidArgumentError):
        return pytest.param(make, cause, error, id=cause)

    return [
        bad(with_placeholder("float32", lambda job, p: p + 1, None), "'p' is needed.*not fed"),
        bad(with_placeholder("float32", lambda job, p: p, [1, 2]), r"'p' is float32\[\].*\[2\]"),
        bad(with_placeholder("int32", lambda job, p: p, 0.5), "'p' must be int32"),
        bad(with_placeholder("uint8", lambda job, p: p, 256), "'p' holds 256"),
        bad(with_placeholder("float32", lambda job, p: p, "1"), "'p' holds <U1"),
        bad(
            with_placeholder("int64", lambda job, p: nf.take(job.x, p, 1, name="pick"), -9),
            "take 'pick' got the index -9.*size 8",
        ),
        bad(
            with_placeholder("int64", lambda job, p: nf.take(job.x[:0], p, 0, name="pick"), 0),
            "take 'pick' got the index 0.*size 0",
        ),
        bad(with_placeholder("int64", lambda job, p: 2**p, -1), "negative power -1"),
        bad(
            with_placeholder("bool", lambda job, p: nf.check(p, "it broke", name="guard"), False),
            "check 'guard' failed: it broke",
        ),
        bad(
            lambda job: (job.train, fed(job, y=[0, 1, 3, 0])),
            "'entropy' got the label 3.*3 classes",
        ),
        bad(lambda job: (job.train, fed(job, y=[0, -1, 0, 0])), "'entropy' got the label -1"),
        bad(lambda job: (job.train, fed(job, y=[0, 1])), "'entropy' cannot take"),
        bad(foreign, "'foreign' belongs to another graph"),
        bad(huge, "'huge' is float32.*needs [48],\\d+.00 GiB", ResourceExhaustedError),
    ]


@pytest.mark.parametrize(("make", "cause", "error"), failures())
def test_a_failed_run_names_the_node_and_changes_nothing(make, cause, error):
    job = classifier()
    with nf.Session(job.graph) as session:
        session.loop(job.train, 3)
        targets, feeds = make(job)
        before = state_of(session)
        with pytest.raises(error, match=cause):
            session.run(targets, feeds)
        with pytest.raises(error, match=cause):
            session.loop(targets, 5, feeds)
        assert_identical(state_of(session), before)
        assert session.loop(job.train, 2) == 2


def test_a_loop_stops_before_the_step_that_fails(graph):
    labels = nf.data.Dataset(np.array([0, 1, 0, 7, 1])).batch(1).next()
    logits = nf.broadcast_to(nf.Variable([0.0, 0.0]), (*nf.shape(labels), 2))
    train = nf.optimizers.SGD(1).minimize(nf.mean(nf.nn.softmax_cross_entropy(logits, labels)))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="label 7"):
            session.loop(train)
        assert session.get(graph.global_step) == 3


def test_a_check_on_the_loss_guards_training(graph):
    w = nf.Variable(3.0)
    train = nf.optimizers.SGD(1).minimize(nf.after(nf.check(w > 0, "w ran out"), w))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="w ran out"):
            session.loop(train)
        assert session.get(w) == 0


def test_memory_is_checked_before_it_is_allocated(graph, monkeypatch):
    monkeypatch.setattr(_memory, "available", lambda: 2**26)
    x = nf.placeholder("float32", [None], "x")
    with nf.Session(graph) as session, pytest.raises(ResourceExhaustedError, match="'x'"):
        session.run(nf.sum(x), {x: np.broadcast_to(np.float32(1), 2**25)})
    nf.Variable(nf.zeros(2**25), "big")
    with pytest.raises(ResourceExhaustedError, match=r"variable 'big' needs 0\.12 GiB"):
        nf.Session(graph)


def test_set_gives_all_values_or_none(graph):
    a, b = nf.Variable(1.0, "a"), nf.Variable([1, 2], "b")
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="'b'"):
            session.set({a: 5, "b": [1, 2, 3]})
        with pytest.raises(InvalidArgumentError, match="not a variable"):
            session.set({a: 5, a + 1: 5})
        assert session.get(a) == 1
        session.set({"a": 5, b: [3, 4]})
        assert session.run(a + b.astype("float32")).tolist() == [8, 9]


def test_a_closed_session_refuses_everything(graph):
    v = nf.Variable(1.0, "v")
    session = nf.Session(graph)
    session.close()
    session.close()
    for use in session.run, session.loop, session.get, lambda v: session.set({v: 1}):
        with pytest.raises(FailedPreconditionError, match=r"closed.*'v'"):
            use(v)


def test_bad_settings_are_refused(graph):
    for settings in {"threads": 0}, {"seed": 0.5}, {"device": "tpu"}:
        with pytest.raises(InvalidArgumentError, match=next(iter(settings))):
            nf.Session(graph, **settings)
    with pytest.raises(UnavailableError, match="cuda"):
        nf.Session(graph, device="cuda:99")
    endless = []
    endless.append(endless)
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError, match="nest"):
        session.run(endless)


def test_a_graph_may_grow_under_an_open_session(graph):
    v = nf.Variable(2.0)
    with nf.Session(graph) as session:
        session.run(v.assign_add(1))
        assert session.run(nf.Variable(v * 10) + v) == 33


def test_loop_counts_updates_if_it_can_advance_the_step_and_else_runs(graph):
    trace = nf.Variable(0)
    d = trace.assign(trace * 10 + 1)
    g = nf.group(trace.assign(trace * 10 + 2), graph.global_step.assign_add(1))
    with nf.Session(graph) as session:
        assert session.loop(d, 0) == 0
        assert session.loop(d, 3) == 3
        assert session.loop(nf.cycle(d, d, g), 2) == 2
        assert session.loop(nf.cycle(d, trace.assign(trace * 10 + 3)), 3) == 3
        assert session.get([trace, "global_step"]) == [111_112_112_131, 2]


def test_other_threads_get_their_turn_during_a_loop_and_can_stop_it():
    job = classifier()
    with nf.Session(job.graph) as session:
        done = []
        looping = threading.Thread(target=lambda: done.append(session.loop(job.train)))
        looping.start()
        seen, updates = set(), job.graph["adam/steps"][0]
        while len(seen) < 4:
            seen.add(tuple(session.run([job.graph.global_step, updates])))
        session.request_stop()
        looping.join()
        assert all(step == count for step, count in seen)
        assert done == [session.get("global_step")]
        assert (session.loop(job.train, 5), session.loop(job.loss, 5)) == (0, 5)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_loop_equals_repeated_run_whatever_is_fetched(threads):
    job = classifier(rows=700, batch=256, widths=(200, 96, 40, 3))
    with nf.Session(job.graph, threads=1) as session:
        for _ in range(8):
            session.run([job.loss, job.logits, job.x, job.model.variables], targets=job.train)
            session.run(job.loss)
        expected = state_of(session)
    with nf.Session(job.graph, threads=threads) as session:
        session.loop(job.train, 8)
        assert_identical(state_of(session), expected)


def test_feeds_that_would_break_a_loop_or_a_dataset_are_refused():
    job = classifier()
    with nf.Session(job.graph) as session:
        with pytest.raises(InvalidArgumentError, match="'global_step' cannot be fed"):
            session.loop(job.train, 3, {"global_step": 100})
        with pytest.raises(InvalidArgumentError, match="inside a dataset"):
            session.run(job.x, {job.x.inputs[1]: [2**40]})


def test_values_stay_readable_after_a_variable_that_cannot_be_made(graph):
    trained = nf.Variable(3.0)
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="placeholder 'p'"):
            nf.Variable(nf.placeholder("float32", [], "p") + 1)
        nf.Variable(nf.zeros((2**20, 2**20)), "huge")
        with pytest.raises(ResourceExhaustedError, match="'huge'"):
            session.run(trained)
        assert session.get(trained) == 3
