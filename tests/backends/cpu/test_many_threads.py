"""Dividing a step among many threads: the same bits, in few meetings and even shares."""

import itertools
from unittest import mock

import numpy as np
import pytest
from support import assert_identical, run_poisoned, shares_in_turn, state_of

import numflow as nf
from numflow.backends.cpu.run import partition, sections
from numflow.compiler import store


def normalized(rng):
    """Sums over the batch lie between layers, and there are fewer rows than threads."""
    h = nf.Variable(rng.standard_normal((12, 8, 8, 16), "float32"), trainable=False)
    for _ in range(2):
        h += nf.nn.relu(nf.nn.BatchNorm()(nf.nn.Conv2D(16, 3, padding="same")(h), training=True))
    return nf.mean(h * h)


def one_sequence(rng):
    """A batch of one, so only its positions can be shared."""
    table = nf.Variable(rng.standard_normal((50, 64), "float32"))
    h = nf.take(table, rng.integers(0, 50, (1, 200)), axis=0)
    for _ in range(2):
        h += nf.nn.Dense(64)(nf.nn.relu(nf.nn.Dense(48)(h)))[:, ::-1]
    return nf.mean(h * h)


def training(model):
    with nf.Graph(seed=0) as graph:
        loss = model(np.random.default_rng(0))
        return graph, loss, nf.optimizers.SGD(0.01).minimize(loss)


@pytest.fixture
def small_shares(monkeypatch):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 200)
    store.clear()
    yield
    store.clear()


@pytest.mark.parametrize("model", [normalized, one_sequence])
def test_no_thread_count_and_no_order_of_the_shares_changes_a_bit(model, small_shares):
    graph, loss, train = training(model)

    def trained(threads):
        with nf.Session(graph, threads=threads) as session:
            first = run_poisoned(session, loss, targets=train)
            session.loop(train, 3)
            return [first, *state_of(session)]

    alone = trained(1)
    for threads, order in itertools.product((2, 5, 16), (iter, reversed)):
        with shares_in_turn(order):
            assert_identical(trained(threads), alone)
    assert_identical(trained(64), alone)


@pytest.mark.parametrize("count", [300, 20_000])
def test_threads_share_the_rows_of_a_scatter(count, small_shares, rng):
    ids, values = rng.integers(0, 37, count), rng.standard_normal((count, 40), "float32")
    with nf.Graph() as graph:
        x = nf.Variable(values)
        fetches = [nf.segment_sum(x, ids, 39), nf.segment_max(x, ids, 39), x[:39].at[ids].set(x)]
    with nf.Session(graph, threads=1) as alone, nf.Session(graph, threads=24) as session:
        assert_identical(run_poisoned(session, fetches), alone.run(fetches))


def test_shares_are_run_once_each_while_helpers_sleep_and_wake(small_shares):
    with nf.Graph() as graph:
        counts = [nf.Variable(np.zeros((rows, 64), "float32")) for rows in (10, 500)]
        steps = [count.assign_add(np.float32(1)) for count in counts]
    with nf.Session(graph, threads=23) as session:
        for _ in range(10):
            session.loop(nf.cycle(*steps), 40)
        for count in session.get(counts):
            assert set(count.ravel()) == {200}


def phases_of(graph, targets, threads):
    """The estimated cycles of each share of each phase."""
    found, phases = [], sections.Assembler.phases

    def noting(self, own, *others):
        found.extend([sum(task.cost for task in share) for share in phase] for phase in own)
        return phases(self, own, *others)

    with nf.Session(graph, threads=threads) as session, shares_in_turn(iter):
        with nf.Session(graph, threads=1) as alone:  # A missing kernel would add a dry run.
            alone.run(targets)
        session.get(graph.variables)
        with mock.patch.object(sections.Assembler, "phases", noting):
            session.run(targets)
    return found


def test_layers_over_one_sequence_share_a_meeting():
    with nf.Graph(seed=0) as graph:
        h = nf.Variable(np.ones((1, 2048, 64), "float32"))
        for _ in range(3):
            h += nf.nn.Dense(64)(nf.nn.relu(nf.nn.Dense(64)(h)))
    assert [len(phase) for phase in phases_of(graph, h, 16) if len(phase) > 1] == [16]


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.reshape(-1, 1024)[:12] @ x.reshape(-1, 1024)[:1024],
        lambda x: nf.sum(x, 0),
        lambda x: x[:, :8].T @ x,
        lambda x: nf.segment_sum(x, np.arange(32_768) % 1000, 1000),
    ],
    ids=[
        "a product with few rows",
        "a sum over rows",
        "a product with a small result",
        "a scatter",
    ],
)
def test_work_with_few_results_is_shared_evenly(work):
    with nf.Graph() as graph:
        result = work(nf.Variable(np.ones((32_768, 128), "float32")))
    phases = phases_of(graph, result, 32)
    assert sum(map(sum, phases)) > 12 * sum(map(max, phases))
