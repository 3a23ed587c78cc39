"""Runs that do not train: their own counters, and metrics, which are not training."""

import itertools
from types import SimpleNamespace

import gpus
import numpy as np
import pytest
from support import ROOT, assert_identical, classifier, state_of

import numflow as nf
from numflow.data import prefetch
from numflow.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError

BATCHES = [[0, 1], [2, 3], [4]]
gpu = gpus.fixture("simulator")


def arrays():
    return nf.data.Dataset(np.arange(5)).batch(2)


def stream(**options):
    return nf.data.Dataset.from_iterable(lambda: BATCHES, ("int64", [None]), **options)


either = pytest.mark.parametrize("make", [arrays, stream])


def summing(data):
    with nf.Graph(seed=0) as graph:
        x, total = data.next(), nf.Variable(0)
        train = nf.group(total.assign_add(nf.sum(x)), graph.global_step.assign_add(1))
        mean = nf.nn.metrics.Mean(x)
    return SimpleNamespace(**locals())


def read(session, x, count=1):
    return [session.run(x).tolist() for _ in range(count)]


class Calls(nf.hooks.Hook):
    """Keeps what `function(session)` gives after each run, and its own fetches."""

    def __init__(self, function=lambda session: None, **arguments):
        self.function, self.arguments, self.seen, self.fetched = function, arguments, [], []

    def before_session_run(self, run_context):
        return nf.hooks.SessionRunArgs(**self.arguments)

    def after_session_run(self, run_context, run_result):
        self.fetched.append(run_result.values)
        self.seen.append(self.function(run_context.session))


@either
def test_side_runs_go_on_from_the_last_training_batch(make):
    it = summing(make().repeat())
    with nf.Session(it.graph) as session:
        assert read(session, it.x, 7) == (BATCHES * 3)[:7]
        assert session.loop(it.train, 2) == 2
        assert session.get(it.total) == 6
        assert read(session, it.x, 4) == [[2, 3], [4], [0, 1], [2, 3]]
        assert session.run(it.x, targets=it.train).tolist() == [4]
        assert session.loop(it.x, 2) == 2
        assert read(session, it.x) == [[2, 3]]


def test_samples_after_training_are_new_each_time_and_training_never_notices():
    job = classifier()
    with nf.Session(job.graph) as plain:
        plain.loop(job.train, 4)
        expected = state_of(plain)
    with nf.Session(job.graph) as session:
        for _ in range(4):
            samples = [session.run(job.logits, {job.x: job.features}) for _ in range(3)]
            assert len({sample.tobytes() for sample in samples}) == 3
            session.loop(job.loss, 9)
            session.run(job.train)
        session.run(job.loss)
        assert_identical(state_of(session), expected)


def test_side_runs_see_the_draws_that_training_will_make(graph):
    noise = nf.random.normal([3])
    train = nf.Variable(np.zeros(3, "float32")).assign_add(noise)
    with nf.Session(graph) as session:
        ahead = read(session, noise, 3)
        assert [session.run(noise, targets=train).tolist() for _ in range(2)] == ahead[:2]
        assert read(session, noise, 2) == ahead[1:]


def test_a_training_run_resets_counters_that_it_does_not_draw_from():
    it = summing(arrays())
    with it.graph:
        other = nf.Variable(0).assign_add(1)
    with nf.Session(it.graph) as session:
        session.run(it.train)
        for targets, feeds in (other, None), (it.train, {it.x: [9]}), (other, None):
            assert read(session, it.x, 2) == BATCHES[:2]
            session.run(targets, feeds)
        assert session.run(it.x, targets=other).tolist() == [0, 1]


@either
def test_the_end_a_rewind_and_a_restore(make, tmp_path):
    it = summing(make())
    with nf.Session(it.graph) as session:
        assert session.loop(it.x) == 3
        with pytest.raises(OutOfRangeError, match=r"do not train.*second Dataset") as caught:
            session.run(it.x)
        assert not caught.value.is_training_data
        session.rewind(it.data)
        assert read(session, it.x, 2) == BATCHES[:2]
        session.loop(it.train, 2)
        session.save(tmp_path / "two")
        for _ in range(2):
            assert read(session, it.x, 2) == BATCHES[1:]
            session.restore(tmp_path / "two")
        assert (session.loop(it.train), session.get(it.total)) == (1, 10)
        with pytest.raises(OutOfRangeError, match="rewind") as caught:
            session.run(it.train)
        assert caught.value.is_training_data
        assert (read(session, it.x), session.loop(it.x)) == ([[4]], 0)


@either
def test_a_failed_run_neither_moves_nor_resets_the_counter(make):
    it = summing(make())
    failure = nf.check(nf.sum(it.x) < 0, "No")
    with nf.Session(it.graph) as session:
        session.run(it.train)
        for targets, expected in zip(((), it.train, ()), BATCHES, strict=True):
            with pytest.raises(InvalidArgumentError, match="No"):
                session.run(failure, targets=targets)
            assert read(session, it.x) == [expected]


def test_a_dataset_that_only_gives_its_batch_size_stays_where_it_is(graph):
    x = arrays().next()
    noise = nf.random.normal(nf.shape(x))
    train = nf.Variable(0.0).assign_add(nf.sum(noise))
    with nf.Session(graph) as session:
        assert session.loop(train) == 3
        assert len({float(*sample) for sample in read(session, noise, 5)}) == 5


def test_a_look_at_the_data_before_training_is_built_uses_up_nothing(graph):
    x = arrays().next()
    with nf.Session(graph) as session:
        assert read(session, x, 2) == BATCHES[:2]
        assert session.run(nf.Variable(0).assign_add(nf.sum(x))) == 1


@either
def test_hooks_neither_see_nor_move_the_counter(make):
    it = summing(make().repeat())
    with it.graph:
        count, held_out = nf.Variable(0).assign_add(1), arrays().next()
    reader = Calls(lambda session: read(session, it.x, 2))
    joiner = Calls(lambda session: session.run(count), fetches=it.x, targets=count)
    trigger = nf.hooks.StepHookTrigger(1)
    evaluator = nf.hooks.Evaluator({"mean": held_out}, trigger, log=False)
    logged = []
    logger = nf.hooks.TensorLogger(
        {"x": it.x}, nf.hooks.StepHookTrigger(9), formatter=lambda x: str(logged.append(x["x"]))
    )
    with nf.MonitoredSession(it.graph, [reader, joiner, evaluator, logger]) as session:
        session.loop(it.train, 2)
        assert read(session, it.x, 2) == [[2, 3], [4]]
        session.run(it.total)
        assert read(session, it.x) == [[0, 1]]
    assert reader.seen[1:] == [[[2, 3]] * 2] * 5
    assert [x.tolist() for x in joiner.fetched[2:]] == [[2, 3], [4], [2, 3], [0, 1]]
    assert [x.tolist() for x in logged] == [[2, 3]]


def test_a_hook_can_measure_an_epoch_of_the_training_data():
    it = summing(arrays().repeat())

    def measure(session):
        session.run(it.mean.reset)
        session.loop(it.mean.update, 2)
        session.run(it.mean.update)
        return session.run(it.mean.value)

    with nf.MonitoredSession(it.graph, [hook := Calls(measure)]) as session:
        session.loop(it.train, 2)
        assert read(session, it.x, 2) == [[2, 3], [4]]
        assert (hook.seen, session.get(it.total)) == ([2] * 4, 6)


@either
def test_side_runs_leave_nothing_new_to_save(make, tmp_path):
    it = summing(make().repeat())
    saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.StepHookTrigger(2))
    with nf.MonitoredSession(it.graph, [saver]) as session:
        session.loop(it.train, 2)
        [file] = tmp_path.glob("*.safetensors")
        before = file.stat().st_ino, file.read_bytes()
        read(session, it.x, 9)
        session.run(it.mean.update)
    assert list(tmp_path.glob("checkpoint*")) == [file]
    assert (file.stat().st_ino, file.read_bytes()) == before


def test_a_metric_on_test_data_does_not_make_it_training_data():
    it = summing(arrays().repeat())
    with it.graph:
        x, by_hand = arrays().next(), arrays().next()
        mean = nf.nn.metrics.Mean(x)
        nf.Variable(0).assign_add(nf.sum(by_hand))
    with nf.Session(it.graph) as session:
        for batch in BATCHES[:2]:
            assert read(session, x) == read(session, by_hand) == [batch]
            session.run(it.train)
        assert (session.loop(mean.update), session.run(mean.value)) == (1, 4)


@either
def test_a_metric_on_training_data_uses_up_none_of_it_and_works_after_a_stop(make):
    it = summing(make().repeat())
    with nf.MonitoredSession(it.graph, [nf.hooks.StopAtStep(3)]) as session:
        assert session.loop(nf.cycle(it.train, it.mean.update), 2) == 2
        assert session.run(it.mean.value) == 0.5  # The loop ends with its last update.
        assert (session.loop(it.train), session.get(it.total)) == (1, 10)
        session.run(it.mean.reset)
        assert (session.loop(it.mean.update, 3), session.run(it.mean.value)) == (3, 2)


def test_a_metric_that_training_reads_is_part_of_training(graph):
    x = arrays().next()
    mean = nf.nn.metrics.Mean(x)
    train = nf.Variable(np.float64(0)).assign(mean.value)
    with nf.Session(graph) as session:
        session.run(mean.update)
        assert session.run(train, targets=mean.update) == 0.5
        assert session.run(mean.value) == 1.5


def test_only_the_end_of_training_data_ends_a_training_loop():
    it = summing(arrays().repeat(2))
    with it.graph:
        mean = nf.nn.metrics.Mean(arrays().next())
    with nf.Session(it.graph) as session:
        with pytest.raises(OutOfRangeError, match="'dataset_1'"):
            session.loop([it.train, mean.update])
        with pytest.raises(OutOfRangeError, match="do not train"):
            session.loop(nf.cycle(it.train, *[it.mean.update] * 4))
        assert session.loop(it.train) == 2


def test_a_stream_that_can_be_read_only_once_loses_no_batch(graph, monkeypatch):
    numbers = itertools.count()
    number = nf.data.Dataset.from_iterable(lambda: numbers, ("int64", ())).next()
    train = nf.Variable(0).assign(number)
    monkeypatch.setattr(prefetch, "MAX_HELD_BYTES", 20 * prefetch.BATCH_OVERHEAD_BYTES)
    with nf.Session(graph) as session:
        assert read(session, train, 2) + read(session, number, 9) == [0, 1, *range(1, 10)]
        with pytest.raises(FailedPreconditionError, match="second Dataset"):
            session.loop(number)
        assert read(session, train, 30) == [*range(2, 32)]


def test_a_stream_with_no_prefetch_is_not_read_ahead_of_training():
    it = summing(stream(prefetch=0))
    with nf.Session(it.graph) as session:
        session.run(it.train)
        assert read(session, it.x) == [[0, 1]]
        with pytest.raises(FailedPreconditionError, match="prefetch=0"):
            session.run(it.x)


def test_an_error_that_a_side_run_met_in_a_stream_still_reaches_training(graph):
    numbers = (1 // (2 - n) for n in range(5))
    number = nf.data.Dataset.from_iterable(lambda: numbers, ("int64", ())).next()
    train = nf.Variable(0).assign(number)
    with nf.Session(graph) as session:
        for target in number, train:
            with pytest.raises(ZeroDivisionError):
                session.loop(target)


def test_side_runs_on_cuda(gpu):
    it = summing(arrays().repeat(3))
    with nf.Session(it.graph, device="cuda") as session:
        session.loop(it.train, 2)
        assert (session.loop(it.mean.update), session.run(it.mean.value)) == (8, 29 / 13)
        session.run(it.train)
        assert session.loop(it.mean.update) == 7
        assert session.get(it.total) == 10


def pairs(is_stream):
    rows = np.arange(4), np.arange(4)
    if is_stream:
        return nf.data.Dataset.from_iterable(lambda: [rows], (("int64", [None]),) * 2)
    return nf.data.Dataset(rows).batch(4)


@pytest.mark.parametrize("is_stream", [False, True])
def test_feeding_a_part_of_a_batch_is_refused(graph, is_stream):
    x, y = pairs(is_stream).repeat().next()
    doubled, top = 2 * x, nf.max(x)
    error = nf.sum(doubled - 2 * y)
    with nf.Session(graph) as session:
        for fed, unfed in (x, y), (y, x), (doubled, y):
            with pytest.raises(InvalidArgumentError, match=f"Feed '{unfed.name}' .* too"):
                session.run(error, {fed: [3, 2, 1, 0]})
        assert session.run(error, {x: [7], y: [7]}) == 0
        assert session.run([doubled, y], {doubled: [1], y: [2]}) == [1, 2]
        assert session.run(nf.sum(y), {x: [7]}) == 6
        assert session.run(error + top, {top: 1}) == 1


def test_hooks_fetches_that_need_the_rest_of_a_fed_batch_get_a_batch_of_their_own(graph):
    x, y = pairs(False).repeat().next()
    total, mean = nf.Variable(0), nf.nn.metrics.Mean(x - y)
    train = nf.group(total.assign_add(nf.sum(x)), graph.global_step.assign_add(1))
    both = Calls(fetches=[nf.sum(x + y), total], targets=mean.update)
    fed, logged = Calls(fetches=nf.sum(x)), []
    logger = nf.hooks.TensorLogger(
        {"sum": nf.sum(x + y)},
        nf.hooks.StepHookTrigger(9),
        formatter=lambda x: str(logged.append(x)),
    )
    with nf.MonitoredSession(graph, [both, fed, logger]) as session:
        assert session.run(2 * x, {x: [7]}) == 14
        session.loop(train, 2, {x: [7]})
        assert np.isnan(session.run(mean.value, {x: [7]}))
    assert both.fetched[:3] == [[12, 0], [12, 0], [12, 7]]
    assert (fed.fetched[:3], logged) == ([7] * 3, [{"sum": 12}])


def test_a_feed_fn_refuses_to_repeat_its_batch_or_to_fill_in_a_part_of_one(graph):
    x, y = (nf.placeholder("int64", [None], name) for name in "xy")
    total, mean, batches = nf.Variable(0), nf.nn.metrics.Mean(x), iter(BATCHES)
    train, error = total.assign_add(nf.sum(x + y)), nf.sum(x - y)
    feeder = nf.hooks.FeedFn(lambda: dict.fromkeys("xy", next(batches)))
    with nf.MonitoredSession(graph, [feeder]) as session:
        for batch in BATCHES:
            session.run(train)
            assert (read(session, x), read(session, error)) == ([batch], [0])
            for repeated in lambda: session.run(x), lambda: session.loop(mean.update):
                with pytest.raises(FailedPreconditionError, match="same batch"):
                    repeated()
        with pytest.raises(InvalidArgumentError, match="Feed 'y' too"):
            session.run(error, {x: [9]})
        assert [session.run([total, nf.sum(x)], {x: [9]}) for _ in range(2)] == [[20, 9]] * 2


def test_the_end_of_a_feed_fn_that_training_does_not_read_is_an_error():
    it, batches = summing(arrays().repeat()), iter(BATCHES)
    with it.graph:
        held_out = nf.placeholder("int64", [None])
    feeder = nf.hooks.FeedFn(lambda: {held_out: next(batches)})
    with pytest.raises(OutOfRangeError), nf.MonitoredSession(it.graph, [feeder]) as session:
        session.loop(it.train, 9)


def measured_job():
    with nf.Graph(seed=0) as graph:
        x = nf.data.Dataset(np.arange(5)).shuffle().repeat().batch(2).next()
        streamed, held_out = stream().repeat().next(), arrays().repeat().next()
        total, mean = nf.Variable(0, "total"), nf.nn.metrics.Mean(held_out)
        train = nf.group(total.assign(3 * total + nf.sum(x) + nf.sum(streamed)), mean.update)
    return SimpleNamespace(**locals())


def test_a_version_1_checkpoint_resumes_training_and_the_data_of_its_metric():
    """The first release saved the file after 4 runs, and gave these values after 4 more."""
    it = measured_job()
    with nf.Session(it.graph) as session:
        session.restore(ROOT / "tests" / "goldens" / "measured_v1.safetensors")
        session.loop([it.x, it.streamed], 5)
        session.loop(it.train, 4)
        assert session.run([it.total, it.mean.value]) == [14916, 26 / 14]


def test_a_cycle_that_does_not_train_leaves_the_place_in_a_restored_cycle(graph, tmp_path):
    trace = nf.Variable(0)
    first, second = (trace.assign(trace * 10 + digit) for digit in (1, 2))
    stopper = Calls(lambda session: session.request_stop())
    with nf.MonitoredSession(graph, [stopper]) as session:
        session.loop(nf.cycle(first, second))
        stopper.function = lambda session: None
        session.loop(nf.cycle(trace + 1, trace + 2), 2)
        session.save(tmp_path / "middle")
    with nf.Session(graph) as session:
        session.restore(tmp_path / "middle")
        session.loop(nf.cycle(trace + 1, trace + 2), 2)
        session.loop(nf.cycle(first, second), 2)
        assert session.get(trace) == 121


def test_a_total_kept_by_hand_is_not_training_data_beside_an_optimizer(graph):
    nf.optimizers.SGD(0.1).minimize(nf.Variable(1.0) * nf.placeholder("float32", []))
    add = nf.Variable(0).assign_add(nf.sum(arrays().next()))
    with nf.Session(graph) as session:
        session.loop(add)
        with pytest.raises(OutOfRangeError) as caught:
            session.run(add)
    assert not caught.value.is_training_data


def test_reading_a_metric_uses_up_no_batch_of_a_feed_fn(graph):
    x, batches = nf.placeholder("int64", [None]), iter(BATCHES)
    mean, values = nf.nn.metrics.Mean(x), []
    with nf.MonitoredSession(graph, [nf.hooks.FeedFn(lambda: {x: next(batches)})]) as session:
        session.run(mean.reset)
        for _ in range(2):
            session.run(mean.update)
            values.append(session.run(mean.value))
        values += session.loop(mean.update), session.run(mean.value)
    assert values == [0.5, 1.5, 1, 2]


@pytest.mark.parametrize("is_stream", [False, True])
def test_feeding_a_slice_of_a_batch_of_fixed_shape_is_refused(graph, is_stream):
    rows = np.zeros((2, 4), "int64")
    streamed = nf.data.Dataset.from_iterable(lambda: rows, ("int64", [4]))
    tokens = (streamed if is_stream else nf.data.Dataset(rows)).next()
    inputs = tokens[:-1]
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError, match="Feed"):
        session.run(inputs - tokens[1:], {inputs: [1, 2, 3]})


@pytest.mark.parametrize("by_a_run", [False, True])
def test_training_resets_the_counter_although_the_step_went_back(by_a_run):
    it = summing(arrays().repeat())
    with nf.Session(it.graph) as session:
        session.loop(it.train, 2)
        read(session, it.x, 2)
        if by_a_run:
            session.run(it.graph.global_step.assign(0))
        else:
            session.set({it.graph.global_step: 0})
        session.run(it.train)
        assert read(session, it.x) == [[4]]
