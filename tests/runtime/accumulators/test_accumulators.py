"""Accumulators on arrays. test_accumulator_machines.py checks their arithmetic and step rules."""

import contextlib
import copy
import itertools
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import recorded
from support import assert_identical

import numflow as nf
from numflow import _system
from numflow.backends.cpu.running_sums import MIN_SHARE_BYTES, STAGED_BYTES, STREAM_BYTES
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from numflow.runtime.accumulators.dense import DenseRound
from numflow.runtime.accumulators.waits import Canceller

FRESH = 2**62  # A step that is never stale.
PATIENCE = 60


@pytest.fixture
def acc():
    accumulator = nf.Accumulator("float32")
    yield accumulator
    accumulator.close()


@pytest.fixture
def waiting(acc):
    """Starts a call in a thread, and returns its future once it waits on `acc`."""

    def start(method, *arguments):
        before = len(acc._waits)
        future = pool.submit(method, *arguments)
        while len(acc._waits) == before and not future.done():
            time.sleep(1e-3)
        return future

    with ThreadPoolExecutor(8) as pool:
        yield start
        acc.close()


@contextlib.contextmanager
def alarm(handler, seconds):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def assert_holds(accumulator, snapshot):
    now = accumulator._snapshot()
    assert {k: v.shape for k, v in now.items()} == {k: v.shape for k, v in snapshot.items()}
    assert_identical(now.values(), snapshot.values())


@pytest.mark.parametrize("case", recorded.DENSE, ids=lambda case: case["id"])
def test_recorded_dense_case(case):
    recorded.play(case, nf.Accumulator)


@pytest.mark.parametrize("case", recorded.SPARSE, ids=lambda case: case["id"])
def test_recorded_sparse_case(case):
    recorded.play(case, nf.SparseAccumulator)


def test_a_take_gets_everything_held(acc):
    assert all(acc.apply_grad(value) for value in (1, 2, 3, 6))
    assert (acc.take_grad(3), acc.global_step, acc.num_accumulated()) == (3.0, 1, 0)


def test_an_inf_does_not_reach_the_next_round(acc):
    for value in np.inf, 2:
        acc.apply_grad([value], FRESH)
        assert acc.take_grad(1).tolist() == [value]


def test_float16_is_summed_in_float32():
    accumulator = nf.Accumulator("float16")
    for value in 60000, 60000, 0:
        accumulator.apply_grad(np.float16(value))
    mean = accumulator.take_grad(3)
    assert (mean, mean.dtype) == (40000, np.float16)


def test_a_gradient_with_no_step_counts_for_the_current_one(acc):
    rows = nf.SparseAccumulator("float32")
    for value in 1, 2, 3:
        assert (acc.apply_grad(value), rows.apply_grad([4], [value])) == (True, True)
        assert (acc.take_grad(1, 0), rows.take_grad(1, 0).values) == (value, value)
    assert not acc.apply_grad(1, local_step=0)
    assert not rows.apply_grad([4], [1], local_step=0)


def test_a_sparse_apply_allocates_for_its_own_rows_and_not_for_those_held():
    def typical_bytes(first):
        peaks = []
        for start in range(first, first + 900, 100):
            tracemalloc.start()
            rows.apply_grad(np.arange(start, start + 100), np.ones(100, "float32"))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return np.median(peaks)

    rows = nf.SparseAccumulator("float32", [10**9])
    few = typical_bytes(0)
    rows.apply_grad(np.arange(200_000), np.full(200_000, 3, "float32"))
    assert typical_bytes(199_900) < 3 * few
    indices, values, _ = rows.take_grad(1)
    np.testing.assert_array_equal(indices, np.arange(200_800))
    np.testing.assert_array_equal(values, np.repeat([2, 3, 2, 1], [900, 199_000, 100, 800]))


def test_small_arrays_of_the_last_shape_keep_every_rule(acc):
    """They take a shortcut in `apply_grad`."""
    pair, triple = np.float32([1, 2]), np.float32([1, 2, 3])
    assert [acc.apply_grad(pair, weight=w) for w in (1.0, 2.0, 1.0)] == [True] * 3
    assert acc.take_grad(3).tolist() == [1, 2]
    assert (acc.apply_grad(pair, 0), acc.num_dropped()) == (False, 1)
    with pytest.raises(InvalidArgumentError, match="local_step"):
        acc.apply_grad(pair, 2**63)
    acc.apply_grad(triple, weight=0.0)
    with pytest.raises(InvalidArgumentError, match="those held have"):
        acc.apply_grad(pair)
    assert acc.take_grad(1).tolist() == [0, 0, 0]
    acc.apply_grad(pair * 3)
    with pytest.raises(InvalidArgumentError, match="those held have"):
        acc.apply_grad(triple)
    with ThreadPoolExecutor() as pool:
        take = pool.submit(acc.take_grad, 2, PATIENCE)
        while not acc._waits:
            time.sleep(1e-3)
        acc.apply_grad(pair)
        assert take.result().tolist() == [2, 4]
    acc.close()
    with pytest.raises(CancelledError):
        acc.apply_grad(pair)


def test_ctrl_c_ends_an_apply_that_waits_for_the_lock(acc):
    acc.apply_grad(pair := np.float32([1, 2]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(acc._lock.acquire).result()
        with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler, 0.02):
            acc.apply_grad(pair)
        pool.submit(acc._lock.release).result()
    assert acc.num_accumulated() == 1


@pytest.mark.parametrize("size", [3, STAGED_BYTES, MIN_SHARE_BYTES // 2])
def test_a_signal_handler_may_save_in_the_middle_of_any_call(acc, size):
    ones, saves = np.ones(size, np.float32), []

    def save(*_):
        state = acc._snapshot()
        saves.append((state["sum"][::1000] == state["weight"]).all())
        if len(saves) < 300:
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

    with alarm(save, 1e-4):
        while len(saves) < 300:
            acc.apply_grad(ones, weight=3.0)
            acc.apply_grad(ones)
            assert acc.take_grad(2)[-1] == 1
    assert all(saves)


@pytest.mark.parametrize("columns", [7, STAGED_BYTES])
def test_any_layout_of_a_gradient_will_do(acc, rng, columns):
    x = rng.standard_normal((6, columns), np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in x.T, x[::-2, 1:], x.astype(">f4"), unaligned, np.broadcast_to(x[0], (3, columns)):
        acc.apply_grad(given, FRESH)
        np.testing.assert_array_equal(acc.take_grad(1), given)


@pytest.mark.parametrize(("threads", "size"), [(1, MIN_SHARE_BYTES * 2), (3, STREAM_BYTES)])
def test_large_sums_match_numpy_and_results_stay_the_callers(monkeypatch, rng, threads, size):
    monkeypatch.setattr(_system, "cores", lambda: threads)
    a, b = rng.standard_normal((2, size // 4 + 3), np.float32)

    def rounds(scale):
        accumulator, kept = nf.Accumulator("float32"), []
        for i in range(6):
            accumulator.apply_grad(a * i, i, weight=scale)
            accumulator.apply_grad(b, i)
            # Some results are dropped at once, and some live on only in a view.
            kept.append(accumulator.take_grad(2)[1:] if i % 3 else accumulator.take_grad(2)[1:] + 0)
        assert_identical(kept, [((a * i * scale + b) / (scale + 1))[1:] for i in range(6)])

    with ThreadPoolExecutor() as pool:  # They compete for the helper threads.
        list(pool.map(rounds, [2, 3]))


def test_a_large_sparse_sum_divided_by_the_total_is_the_dense_mean(rng):
    sparse, dense = nf.SparseAccumulator("float32", [5000, 300]), nf.Accumulator("float32")
    sparse._divide_by_total()
    for weight in 1, 2, 5:
        indices, values = rng.integers(5000, size=3000), rng.integers(-9, 9, (3000, 300))
        np.add.at(whole := np.zeros((5000, 300)), indices, values)
        sparse.apply_grad(indices, values, weight=weight)
        dense.apply_grad(whole, weight=weight)
    taken, mean = copy.deepcopy(sparse).take_grad(3), dense.take_grad(3)
    np.testing.assert_array_equal(taken.values, mean[taken.indices])
    assert not np.delete(mean, taken.indices, 0).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["int32"], "float16, float32 or float64, not int32"),
        ([None], "not None"),
        (["no such"], "not 'no such'"),
        (["float32", [-1]], "at least 0"),
        (["float32", [2.5]], "must be an integer"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nf.Accumulator(*arguments)
    with pytest.raises(InvalidArgumentError, match="'MEAN' or 'SUM', not 'mean'"):
        nf.Accumulator("float32", reduction_type="mean")
    with pytest.raises(InvalidArgumentError, match="no device 'tpu'"):
        nf.SparseAccumulator("float32", device="tpu")


@pytest.mark.parametrize("step", [0, -1], ids=["fresh", "stale"])
@pytest.mark.parametrize(
    ("is_sparse", "gradient", "options", "message"),
    [
        (False, [np.ones(2)], {}, r"shape \[2\], but the accumulator's is \[None, 2\]"),
        (False, [np.ones((3, 2))], {}, r"shape \[3, 2\], but those held have \[1, 2\]"),
        (False, [[[1j, 2]]], {}, "complex128"),
        (False, [[[1, 2], [3]]], {}, "not an array of numbers"),
        (False, [None], {}, "object"),
        (False, [[[1e300, 0]]], {}, "too large for float32"),
        (False, [[[1, 2]]], {"weight": -1}, "weight must be at least 0 and finite"),
        (False, [[[1, 2]]], {"weight": np.nan}, "weight must be at least 0 and finite"),
        (False, [[[1, 2]]], {"weight": np.inf}, "weight must be at least 0 and finite"),
        (False, [[[1, 2]]], {"weight": 1e300}, "too large for float32"),
        (False, [[[1, 2]]], {"local_step": 1.5}, "local_step must be an integer"),
        (True, [[0, 4], np.ones((2, 2))], {}, "index 4, which is out of range for 4 rows"),
        (True, [[-1], np.ones((1, 2))], {}, "negative index -1"),
        (True, [[True], np.ones((1, 2))], {}, "vector of integers, not bool"),
        (True, [[0], np.ones((2, 2))], {}, "1 indices, but values of the shape"),
        (True, [[0], np.ones((1, 3))], {}, r"rows of the shape \[3\], but those held have \[2\]"),
        (True, [[0], np.ones((1, 2)), [5, 2]], {}, "but the accumulator 4 rows"),
        (True, [[0], np.ones((1, 2)), [4, 2, 1]], {}, "dense_shape"),
    ],
)
def test_a_rejected_gradient_changes_nothing(is_sparse, gradient, options, message, step):
    if is_sparse:
        (accumulator := nf.SparseAccumulator("float32", [4, None])).apply_grad([2], [[1, 2]])
    else:
        (accumulator := nf.Accumulator("float32", [None, 2])).apply_grad([[1, 2]])
    before = accumulator._snapshot()
    with pytest.raises(InvalidArgumentError, match=message):
        accumulator.apply_grad(*gradient, **{"local_step": step} | options)
    assert_holds(accumulator, before)


def test_a_gradient_that_no_memory_holds_is_refused(acc):
    with pytest.raises(ResourceExhaustedError, match="GiB"):
        acc.apply_grad(np.broadcast_to(np.float32(1), 2**42))
    assert acc.num_accumulated() == 0


def test_takes_are_served_in_order_by_the_apply_that_completes_them(acc, waiting):
    three, one = waiting(acc.take_grad, 3), waiting(acc.take_grad, 1)
    second_step = waiting(acc.wait_for_step, 2)
    for value in 1, 2, 6:
        assert acc.global_step == 0
        acc.apply_grad(value)
    assert (acc.global_step, acc.num_accumulated()) == (1, 0)
    assert not acc.apply_grad(100, 0)
    assert not second_step.done()
    acc.apply_grad(7, 1)
    assert [future.result(PATIENCE) for future in (three, one, second_step)] == [3, 7, 2]


def test_a_timeout_gives_the_counts_and_loses_nothing(acc, waiting):
    acc.apply_grad(5)
    acc.apply_grad(9, -1)
    counts = "1 arrived, 3 needed, 1 dropped as stale"
    with pytest.raises(DeadlineExceededError, match=f"after 0.01 s at step 0. Gradients: {counts}"):
        acc.take_grad(3, timeout=0.01)
    waiting(acc.take_grad, 4, np.inf)
    with pytest.raises(DeadlineExceededError, match="behind a take that needs 4"):
        acc.take_grad(1, timeout=0)
    with pytest.raises(InvalidArgumentError, match="timeout must be at least 0"):
        acc.take_grad(1, timeout=-1)
    acc.close()
    assert acc.take_grad(1) == 5


def test_when_a_take_times_out_the_next_is_served(acc, waiting):
    acc.apply_grad(5)
    first, second = waiting(acc.take_grad, 3, 0.1), waiting(acc.take_grad, 1, 1e300)
    assert second.result(PATIENCE) == 5
    assert isinstance(first.exception(PATIENCE), DeadlineExceededError)


def test_closing_cancels_waits_and_keeps_what_is_held(acc, waiting):
    acc.apply_grad(5)
    futures = waiting(acc.take_grad, 2), waiting(acc.wait_for_step, 1)
    acc.close()
    assert all(isinstance(future.exception(PATIENCE), CancelledError) for future in futures)
    for method in acc.apply_grad, acc.take_grad, acc.wait_for_step:
        with pytest.raises(CancelledError, match="closed"):
            method(2)
    assert acc.take_grad(1) == 5


def test_a_reset_cancels_waits_and_leaves_a_new_accumulator(acc, waiting):
    acc.set_global_step(4)
    acc.apply_grad([5, 5], 4)
    acc.apply_grad([5, 5], 3)
    future = waiting(acc.take_grad, 2)
    acc._reset()
    assert isinstance(future.exception(PATIENCE), CancelledError)
    assert_holds(acc, nf.Accumulator("float32")._snapshot())
    assert (acc.apply_grad(1), acc.take_grad(1)) == (True, 1)


def test_a_canceller_ends_only_its_own_waits(acc, waiting):
    mine = Canceller()
    own = waiting(acc._take, 1, None, mine), waiting(acc._wait_for_step, 1, None, mine)
    other = waiting(acc.take_grad, 1)
    mine.cancel(CancelledError("Mine."))
    acc.apply_grad(5)
    assert [str(future.exception(PATIENCE)) for future in own] == ["Mine."] * 2
    assert other.result(PATIENCE) == 5
    with pytest.raises(CancelledError, match="Mine"):
        acc._take(1, None, mine)
    assert not mine.waits


def test_a_load_serves_a_waiting_take(acc, waiting):
    (other := nf.Accumulator("float32")).apply_grad(5, weight=2)
    future = waiting(acc.take_grad, 1)
    acc._load_snapshot(other._snapshot())
    assert future.result(PATIENCE) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": np.zeros(1)}, "it has"),
        ({"step": 3}, "'step' is int, not an array"),
        ({"step": np.zeros(1, int)}, r"'step' is int64\[1\], not int64\[\]"),
        ({"dropped": np.array(-1)}, "-1 dropped"),
        ({"count": np.array(0)}, "0 gradients cannot have the weight 1"),
        ({"weight": np.array(np.nan)}, "cannot have the weight nan"),
        ({"sum": np.ones((2, 2))}, "'sum' is float64"),
        ({"sum": np.ones((3, 2), "f4")}, "for 2 indices"),
        ({"sum": np.ones((2, 3), "f4")}, r"rows of the shape \[3\]"),
        ({"indices": np.array([1, 1])}, "do not increase"),
        ({"indices": np.array([1, 4])}, "out of range"),
        ({"row_weights": np.array([1.0, 0.0])}, "must be positive"),
    ],
)
def test_a_bad_snapshot_is_refused_whole(change, message):
    source, target = (nf.SparseAccumulator("float32", [4, 2]) for _ in range(2))
    source.apply_grad([3, 1], np.ones((2, 2)))
    target.apply_grad([0], [[7, 7]])
    before = target._snapshot()
    for method in target._check_snapshot, target._load_snapshot:
        with pytest.raises(InvalidArgumentError, match=message):
            method(source._snapshot() | change)
    assert_holds(target, before)


def test_the_stored_format():
    dense, sparse = nf.Accumulator("float16"), nf.SparseAccumulator("float64")
    dense.apply_grad([1, 2], weight=3)
    sparse.apply_grad([7, 2, 7], [1, 2, 4], weight=3)
    stored = [{k: (v.dtype, v.tolist()) for k, v in a._snapshot().items()} for a in (dense, sparse)]
    common = {"step": ("i8", 0), "dropped": ("i8", 0), "count": ("i8", 1), "weight": ("f8", 3)}
    rows = {"indices": ("i8", [2, 7]), "sum": ("f8", [6, 15]), "row_weights": ("f8", [3, 3])}
    assert stored == [common | {"sum": ("f4", [3, 6])}, common | rows]
    with pytest.raises(InvalidArgumentError, match=r"does not fit.*shape \[2\]"):
        nf.Accumulator("float16", [3])._load_snapshot(dense._snapshot())


def test_every_accepted_gradient_of_eight_threads_is_in_exactly_one_take():
    """A gradient is its thread's count of 1, and a random tag that shows any loss or repeat."""
    accumulator = nf.Accumulator("float64", [8, 2], reduction_type="SUM")
    tags = np.random.default_rng(0).integers(2**30, size=(8, 12_500))

    def apply(thread):
        gradient, accepted = np.zeros((8, 2)), np.zeros(2)
        for tag in tags[thread]:
            gradient[thread] = 1, tag
            if accumulator.apply_grad(gradient, accumulator.global_step):
                accepted += 1, tag
        return accepted

    def take(number, timeout):
        results = []
        with contextlib.suppress(CancelledError):
            while True:
                with contextlib.suppress(DeadlineExceededError):
                    results.append(accumulator.take_grad(number, timeout))
                    assert results[-1][:, 0].sum() >= number
        return results

    with ThreadPoolExecutor(11) as pool:
        takers = [pool.submit(take, *how) for how in ((1, None), (7, None), (40, 1e-4))]
        try:
            accepted = np.array(list(pool.map(apply, range(8))))
        finally:
            accumulator.close()
        takes = [result for taker in takers for result in taker.result()]
    if accumulator.num_accumulated():
        takes.append(accumulator.take_grad(1))
    np.testing.assert_array_equal(sum(takes), accepted)
    assert accumulator.global_step == len(takes) > 10
    assert accepted[:, 0].sum() + accumulator.num_dropped() == 100_000


def test_ctrl_c_ends_a_wait_and_loses_nothing(acc):
    acc.apply_grad(5)
    with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler, 0.02):
        acc.take_grad(2, PATIENCE)
    assert (acc._waits, acc.take_grad(1)) == ([], 5)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_ctrl_c_never_parts_a_sum_from_its_count(rng, is_sparse):
    kind = nf.SparseAccumulator if is_sparse else nf.Accumulator
    accumulator, ones = kind("float32", reduction_type="SUM"), np.ones((3, 999), np.float32)
    gradient = (np.arange(3), ones) if is_sparse else (ones,)
    for seconds in rng.uniform(1e-5, 3e-4, 500):
        accumulator.apply_grad(*gradient, local_step=FRESH)
        with contextlib.suppress(KeyboardInterrupt), alarm(signal.default_int_handler, seconds):
            for i in itertools.count():
                accumulator.apply_grad(*gradient, local_step=FRESH)
                if i % 3 == 2:
                    accumulator.take_grad(1)
        accumulator.apply_grad(*gradient, local_step=FRESH)
        count, total = accumulator.num_accumulated(), accumulator.take_grad(1, 0)
        assert ((total.values if is_sparse else total) == count).all()


@pytest.mark.parametrize(
    ("waits", "meanwhile", "expected"),
    [
        (False, None, (0, 2, 0, 3)),
        (True, None, (0, 2, 0, 3)),
        (True, 9, (1, 3, 0, 5)),
        (True, [9], (1, 1, 2, 9)),
    ],
)
def test_ctrl_c_during_the_division_gives_the_gradients_back(
    acc, monkeypatch, waits, meanwhile, expected
):
    def interrupt(self):
        if meanwhile:
            acc.apply_grad(meanwhile, FRESH)
        raise KeyboardInterrupt

    def complete():
        while waits and not acc._waits:
            time.sleep(1e-3)
        acc.apply_grad(4)

    acc.apply_grad(2)
    (thread := threading.Thread(target=complete)).start()
    thread.join(0 if waits else PATIENCE)
    with monkeypatch.context() as patch:
        patch.setattr(DenseRound, "result", interrupt)
        with pytest.raises(KeyboardInterrupt):
            acc.take_grad(2, PATIENCE)
    assert (acc.global_step, acc.num_accumulated(), acc.num_dropped(), acc.take_grad(1)) == expected


def test_a_signal_handler_may_close_but_not_apply_in_the_middle_of_an_apply(acc, monkeypatch):
    closes = alarm(lambda *_: acc.close(), 0.02)
    with pytest.raises(CancelledError), closes:
        acc.take_grad(1, PATIENCE)
    acc._reset()
    monkeypatch.setattr(DenseRound, "add", lambda *_: acc.apply_grad(1))
    with pytest.raises(FailedPreconditionError, match="signal handler"):
        acc.apply_grad(1)


def test_a_timeout_that_passes_as_the_wait_begins_still_ends_it():
    accumulator = nf.Accumulator("float32")

    def time_out_often():
        for _ in range(5000):
            with pytest.raises(DeadlineExceededError):
                accumulator.wait_for_step(1, 1e-9)

    thread = threading.Thread(target=time_out_often, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()
