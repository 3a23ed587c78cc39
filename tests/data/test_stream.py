"""Datasets from iterables, held to the rules for datasets of arrays."""

import contextlib
import gc
import itertools
import threading
import time
from types import SimpleNamespace

import gpus
import numpy as np
import pytest
from support import assert_identical

import numflow as nf
from numflow.data import prefetch
from numflow.errors import DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from numflow.runtime import evaluation
from numflow.runtime.executable import Executable

ROWS = np.arange(22, dtype="float32").reshape(11, 2) / 10
SPEC = ("float32", (None, 2))
gpu = gpus.fixture("host")


def batches():
    return (ROWS[start : start + 4] for start in range(0, len(ROWS), 4))


def stream(make=batches, spec=SPEC, **options):
    return nf.data.Dataset.from_iterable(make, spec, **options)


def counting(make=itertools.count, **options):
    return stream(make, ("int64", ()), **options)


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "numflow-prefetch"]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert not readers()


def job(data, every=None):
    with nf.Graph(seed=0) as graph:
        x, w = data.next(), nf.Variable(np.ones(2, "float32"), "w")
        loss = nf.mean((nf.nn.Dropout(0.2)(x, training=True) * w - 1) ** 2)
        rule = nf.optimizers.SGD(0.1)
        train = (nf.optimizers.Accumulate(rule, every) if every else rule).minimize(loss)
    return SimpleNamespace(**locals())


class Steps(nf.hooks.TriggeredHook):
    def begin(self, graph):
        self.fetches, self.seen = graph.optimizers[0].loss, []

    def on_first_trigger(self, run_context):
        self.last_step = run_context.last_step

    def on_trigger(self, step, elapsed, run_result, session):
        self.seen.append((step, run_result.values))


@pytest.mark.parametrize(("every", "updates"), [(None, 9), (4, 3)])
def test_it_trains_as_the_same_batches_of_an_array_do(every, updates):
    results = []
    for data in stream().repeat(3), nf.data.Dataset(ROWS).batch(4).repeat(3):
        it, hook = job(data, every), Steps(nf.hooks.StepHookTrigger(3))
        with nf.MonitoredSession(it.graph, [hook]) as session:
            assert session.loop(it.train) == updates
            assert session.should_stop
            results.append([session.get(it.w), session.run(it.x), hook.seen])
    assert_identical(*results)


def test_the_last_step_is_known_only_from_other_limits():
    for steps in None, 2:
        it, hook = job(stream()), Steps(nf.hooks.StepHookTrigger(2))
        with nf.MonitoredSession(it.graph, [hook]) as session:
            session.loop(it.train, steps)
        assert hook.last_step == steps
        assert [step for step, _ in hook.seen] == ([2] if steps else [2, 3])


def test_only_training_runs_that_succeed_on_its_batch_consume_it(graph):
    number, ok = counting().next(), nf.placeholder("bool", ())
    train = nf.after(nf.check(ok & (number >= 0), "No"), nf.Variable(0).assign(number))
    with nf.Session(graph) as session:
        assert [session.run(train, {ok: True}) for _ in range(3)] == [0, 1, 2]
        assert session.run(train, {ok: True, number: 50}) == 50
        with pytest.raises(InvalidArgumentError, match="No"):
            session.run(train, {ok: False})
        assert [session.run(number), session.run(number)] == [2, 3]
        assert session.run(train, {ok: True}) == 3


def test_a_fed_batch_neither_starts_the_stream_nor_ends_a_window():
    it = job(stream(lambda: 1 / 0), every=3)
    with nf.Session(it.graph) as session:
        assert session.loop(it.train, 2, {it.x: ROWS}) == 2
        assert not readers()


def test_nested_batches_are_cast_and_copied_and_it_ends_and_rewinds(graph):
    def reusing():
        buffer = np.zeros(2)
        for buffer[:] in range(4):
            yield [buffer, {"extra": "ignored", "n": int(buffer[0])}]

    data = stream(reusing, (("float32", [2]), {"n": ("int32", ())}), prefetch=9).shard(1, 2)
    batch = data.next()
    total = batch[0] + batch[1]["n"].astype("float32")
    with nf.Session(graph) as session:
        for _ in range(2):
            assert [session.run(total).tolist() for _ in range(2)] == [[2, 2], [6, 6]]
            for _ in range(2):
                with pytest.raises(OutOfRangeError, match="no batch left"):
                    session.run(batch)
            session.rewind(data)


def test_a_fetched_batch_belongs_to_the_caller():
    it = job(stream())
    with nf.Session(it.graph) as session:
        session.run(it.x)[:] = -1
        assert_identical([session.run(it.x, targets=it.train)], [ROWS[:4]])


@pytest.mark.parametrize("stop", [0, 3, 7, 8])
def test_a_resume_is_bit_identical_and_reads_only_recent_epochs_again(tmp_path, stop):
    calls = []
    it = job(stream(lambda: calls.append(1) or batches(), prefetch=0).repeat(4), every=5)
    with nf.Session(it.graph) as whole:
        for _ in range(stop):
            whole.run(it.train)
        whole.save(tmp_path / "half")
        whole.loop(it.train)
        expected = whole.get(it.graph.variables)
    calls.clear()
    with nf.Session(it.graph) as resumed:
        resumed.restore(tmp_path / "half")
        resumed.loop(it.train)
        assert_identical(resumed.get(it.graph.variables), expected)
    assert len(calls) == 4 - max(stop - 2, 0) // 3


def test_an_error_reaches_the_run_that_needs_its_batch_and_can_be_retried():
    faults = [KeyError("lost")]

    def flaky():
        for number, batch in enumerate(batches()):
            if number == 2 and faults:
                raise faults.pop()
            yield batch

    it = job(stream(flaky), every=1)
    with nf.Session(it.graph) as session:
        with pytest.raises(KeyError, match="lost") as caught:
            session.loop(it.train)
        assert "flaky" in [entry.name for entry in caught.traceback]
        assert session.get(it.graph.global_step) == 2
        assert session.loop(it.train) == 1
        assert_identical([session.run(it.x)], [ROWS[8:]])


@pytest.mark.parametrize("once", [batches, lambda: iter([ROWS] * 3)])
def test_an_iterator_that_cannot_start_again_is_refused_after_a_rewind(once):
    iterator = once()
    it = job(stream(lambda: iterator))
    with nf.Session(it.graph) as session:
        assert session.loop(it.train) == 3
        session.rewind(it.data)
        with pytest.raises(InvalidArgumentError, match="same iterator again"):
            session.loop(it.train)


def test_a_resume_is_refused_if_the_iterable_ends_before_its_position(tmp_path):
    rows = [ROWS] * 3
    it = job(stream(lambda: rows))
    with nf.Session(it.graph) as session:
        session.loop(it.train)
        session.save(tmp_path / "end")
        session.restore(tmp_path / "end")
        assert session.loop(it.train) == 0
        rows.pop()
        session.restore(tmp_path / "end")
        with pytest.raises(InvalidArgumentError, match="2 batches, but 3 were read"):
            session.loop(it.train)


@pytest.mark.parametrize(("before", "after"), [([2], [4]), ([4], [2]), ([2, 3], [3, 2])])
def test_a_resume_with_another_batch_size_is_refused_unless_sizes_vary(tmp_path, before, after):
    sizes = before
    it = job(stream(lambda: [ROWS[:size] for size in sizes * 9] + [ROWS[:1]]).repeat())
    with nf.Session(it.graph) as session:
        session.loop(it.train, 25)
        session.save(tmp_path / "some")
    sizes = after
    with nf.Session(it.graph) as session:
        session.restore(tmp_path / "some")
        if len(sizes) == 1:
            with pytest.raises(InvalidArgumentError, match=f"{after[0]} rows.*had {before[0]}"):
                session.run(it.train)
            session.rewind(it.data)
        assert len(session.run(it.x, targets=it.train)) == after[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ROWS, ROWS.T], r"expects float32\[None, 2\].*batch 1.*\[2, 11\]"),
        (lambda: [[["a", "b"]]], "holds <U1 values"),
        (lambda: 3, "returns 3, which is not iterable"),
        (list, "repeats, but its iterable has no batch"),
    ],
)
def test_a_bad_batch_names_the_dataset(make, message):
    it = job(stream(make).repeat())
    pattern = f"(?s){message}.*test_stream.py"
    with nf.Session(it.graph) as session, pytest.raises(InvalidArgumentError, match=pattern):
        session.loop(it.train)


def test_bad_arguments_are_refused_at_once():
    for attempt, message in (
        (lambda: stream(batches()), "needs a function"),
        (lambda: stream(spec="float32"), "needs a spec"),
        (lambda: stream(spec=("float32", 2)), "needs a spec"),
        (lambda: stream(spec=("float32", (-1,))), "at least 0"),
        (lambda: stream(prefetch=-1), "prefetch must be"),
        (lambda: stream().shuffle(), "shuffle in the iterable"),
        (lambda: stream().batch(2), "already batched"),
        (lambda: stream().steps_per_epoch, "not known"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            attempt()


def test_it_reads_ahead_by_prefetch_and_closing_closes_the_generator(graph):
    made, is_ahead = [], threading.Event()

    def watched():
        try:
            for number in itertools.count():
                made.append(number)
                if number == 3:
                    is_ahead.set()
                yield number
        finally:
            made.append("closed")

    number = counting(watched, prefetch=3).next()
    with nf.Session(graph) as session:
        assert session.run(number) == 0
        assert is_ahead.wait(30)
        time.sleep(0.05)
    assert made == [0, 1, 2, 3, "closed"]


def test_a_wait_can_time_out_or_be_stopped_and_closing_does_not_hang(graph, monkeypatch):
    gate = threading.Event()
    train = nf.Variable(0).assign(counting(lambda: [int(gate.wait(60))]).next())
    session = nf.Session(graph)
    with pytest.raises(DeadlineExceededError, match="Batch 0"):
        session.run(train, options=nf.RunOptions(timeout_in_ms=20))
    threading.Timer(0.1, session.request_stop).start()
    assert session.loop(train) == 0
    monkeypatch.setattr(prefetch, "CLOSE_SECONDS", 0.01)
    with pytest.warns(UserWarning, match="iterable is blocked"):
        session.close()
    [thread] = readers()
    gate.set()
    thread.join()


def test_a_session_that_is_dropped_ends_its_thread(graph):
    session = nf.Session(graph)
    session.run(counting().next())
    [thread] = readers()
    del session
    gc.collect()
    thread.join(30)


def test_the_generator_may_use_the_session(graph):
    total = nf.Variable(1)
    data = counting(lambda: (session.get(total) for _ in itertools.count()), prefetch=0)
    double = total.assign_add(data.next())
    with nf.Session(graph) as session:
        session.loop(double, 5)
        assert session.get(total) == 32


def test_threads_that_share_a_stream_get_each_batch_once(graph):
    def slow():
        return (time.sleep(1e-4) or number for number in range(200))

    total = nf.Variable(0)
    add = total.assign_add(counting(slow).next())
    with nf.Session(graph) as session:
        threads = [threading.Thread(target=session.loop, args=(add,)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert session.get(total) == sum(range(200))


def test_an_evaluator_takes_one_epoch_each_time():
    it = job(nf.data.Dataset(ROWS).batch(4))
    with it.graph:
        held_out = stream().repeat().next()
    hook = nf.hooks.Evaluator({"mean": nf.mean(held_out)}, nf.hooks.StepHookTrigger(1), log=False)
    with nf.MonitoredSession(it.graph, [hook]) as session:
        for _ in range(3):
            session.run(it.train)
            assert hook.values == {"mean": pytest.approx(ROWS.mean())}
        assert_identical([session.run(held_out)], [ROWS[:4]])


def forever():
    while True:
        yield 1


def until_returning():
    while True:
        yield 1
        return


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (forever, "never ends"),
        (lambda: itertools.cycle([1]), "never ends"),
        (lambda: (x for x in itertools.count()), "has not ended after 3 batches"),
        (lambda: itertools.islice(forever(), 3), None),
        (until_returning, None),
    ],
)
def test_an_evaluator_refuses_an_endless_iterable(graph, monkeypatch, make, cause):
    monkeypatch.setattr(evaluation, "MAX_STREAM_BATCHES", 3)
    hook = nf.hooks.Evaluator({"mean": counting(make).next()}, nf.hooks.StepHookTrigger(1))
    refusal = pytest.raises(InvalidArgumentError, match=f"{cause}.*islice")
    with refusal if cause else contextlib.nullcontext(), nf.MonitoredSession(graph, [hook]) as s:
        s.run(graph.global_step.assign_add(1))
    assert hook.values == ({} if cause else {"mean": 1})


def test_a_scan_with_draws_and_checks_runs_on_a_streamed_batch(graph):
    x, w = stream().next(), nf.Variable(1.0)

    def step(carry, row):
        noise = nf.random.uniform(())
        return nf.after(nf.check(noise < 1, "Never"), carry + w * nf.sum(row) + 0 * noise), None

    train = nf.optimizers.SGD(1.0).minimize(nf.scan(step, 0.0, x)[0])
    with nf.Session(graph) as session:
        assert session.loop(train) == 3
        assert session.get(w) == pytest.approx(1 - ROWS.sum())


def ragged(count=300, changes=(7, 8, 100)):
    """Batches in one reused buffer. A few are short, and so is the last."""
    buffer, random = np.zeros((4, 2), "float32"), np.random.default_rng(0)
    for number in range(count):
        buffer[:] = random.random((4, 2))
        yield buffer[: 3 if number in (*changes, count - 1) else 4]


@pytest.fixture
def launches(monkeypatch):
    """The number of runs of each native launch. A loop waits for whole chunks of batches."""
    counts, launch = [], Executable.launch
    monkeypatch.setattr(prefetch, "CHUNK_SECONDS", 30)
    monkeypatch.setattr(
        Executable, "launch", lambda *given: counts.append((done := launch(*given))[0]) or done
    )
    return counts


@pytest.mark.parametrize(("every", "ahead"), [(None, None), (7, 64)])
def test_a_loop_takes_many_batches_at_once_and_equals_single_runs(tmp_path, launches, every, ahead):
    it, results = job(stream(ragged, prefetch=ahead).repeat(2), every), []
    for singly in True, False:
        hook = Steps(nf.hooks.StepHookTrigger(37))
        with nf.MonitoredSession(it.graph, [hook]) as session:
            launches.clear()
            if singly:
                for _ in range(600):
                    session.run(it.train)
            else:
                session.loop(it.train, 320 // (every or 1))
                session.save(tmp_path / "late")
                session.loop(it.train)
            results.append([*session.get(it.graph.variables), session.run(it.x), hook.seen])
    assert max(launches) > 15
    assert_identical(*results)
    with nf.Session(it.graph) as session:
        session.restore(tmp_path / "late")
        session.loop(it.train)
        assert_identical(session.get(it.graph.variables), results[0][:-2])


def test_on_cuda_each_run_of_a_launch_gets_its_own_batch(gpu, graph, launches):
    digest = nf.Variable(np.int64(0))
    mix = digest.assign(digest * 3 + counting(lambda: range(20), prefetch=16).next())
    with nf.Session(graph, device="cuda") as session:
        assert session.loop(mix) == 20
        assert session.get(digest) == sum(n * 3 ** (19 - n) for n in range(20))
    assert max(launches) == 8


@pytest.mark.usefixtures("launches")
def test_a_failed_run_in_the_middle_of_a_launch_consumes_nothing(graph):
    number, limit, total = counting(prefetch=64).next(), nf.Variable(41), nf.Variable(0)
    add = total.assign_add(nf.after(nf.check(number != limit, "No"), number))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="No"):
            session.loop(add)
        assert session.get(total) == sum(range(41))
        session.set({limit: -1})
        session.loop(add, 59)
        assert session.get(total) == sum(range(100))


def test_each_run_of_a_cycle_takes_from_its_own_streams(graph, launches):
    first = counting(lambda: range(1, 200), prefetch=32).next()
    second = counting(lambda: range(1000, 2000), prefetch=32).next()
    digest, fed = nf.Variable(np.int64(0)), nf.placeholder("int64", ())
    both, one, none = (
        digest.assign((digest * 31 + x) % 99991) for x in (first * second, first, fed)
    )
    order = [none, both, one, one]
    with nf.Session(graph) as session:
        assert session.loop(nf.cycle(*order), feeds={fed: 5}) == 266
        assert max(launches) > 15
        looped = session.get(digest)
    with nf.Session(graph) as session:
        for op in itertools.islice(itertools.cycle(order), 266):
            session.run(op, {fed: 5})
        assert session.get(digest) == looped


def test_without_prefetching_a_cycle_asks_for_a_batch_only_at_its_run(graph):
    total = nf.Variable(1)
    data = counting(lambda: (session.get(total) for _ in itertools.count()), prefetch=0)
    with nf.Session(graph) as session:
        session.loop(nf.cycle(total.assign_add(data.next()), total.assign_add(1)), 40)
        assert session.get(total) == 2**21 - 1


@pytest.mark.usefixtures("launches")
def test_reading_ahead_is_bounded_in_bytes_when_batches_grow(graph, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_EXTRA_BYTES", 2**18)
    made = []

    def growing():
        for number in itertools.count():
            made.append(number)
            yield np.ones(1 if number < 500 else 2**15, "float32")

    total = nf.Variable(0.0)
    add = total.assign_add(size := nf.sum(stream(growing, ("float32", [None])).next()))
    checked = total.assign_add(nf.after(nf.check(total < 495, "No"), size))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="No"):
            session.loop(checked)
        time.sleep(0.05)
        assert 497 <= len(made) <= 503
        session.loop(add, 15)
        assert session.get(total) == 500 + 10 * 2**15


def test_a_loop_does_not_wait_long_for_more_batches_than_its_next(graph):
    total, has_stepped = nf.Variable(0), threading.Event()

    def pausing():
        yield from [1] * 50
        while session.get(total) < 50:
            time.sleep(0.001)
        has_stepped.set()

    with nf.Session(graph) as session:
        assert session.loop(total.assign_add(counting(pausing, prefetch=64).next())) == 50
        assert has_stepped.is_set()


@pytest.mark.parametrize("every", [1, 3])
def test_by_default_a_hook_or_the_end_of_a_loop_finds_two_batches_read_ahead(
    graph, launches, every
):
    made, ahead = [], []

    class Look(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            time.sleep(0.01)
            ahead.append(len(made) - step * every)

    x = stream(lambda: (made.append(1) or ROWS for _ in itertools.count())).repeat().next()
    optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), every)
    train = optimizer.minimize(nf.sum(nf.Variable(0.0) * x))
    with nf.MonitoredSession(graph, [Look(nf.hooks.StepHookTrigger(200))]) as session:
        session.loop(train, 500)
    assert len(ahead) == 3
    assert max(ahead) <= 3  # `Accumulate` looks at one more batch.
    assert max(launches) > 15


@pytest.mark.usefixtures("launches")
def test_by_default_an_iterable_that_uses_the_session_stays_two_batches_ahead(graph):
    total, lags = nf.Variable(0), []
    data = counting(lambda: (lags.append(n - session.get(total)) or 1 for n in itertools.count()))
    with nf.Session(graph) as session:
        session.loop(total.assign_add(data.next()), 300)
        assert max(lags) <= 2
