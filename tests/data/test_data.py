"""Datasets and random ops, and when their counters advance."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import examples

import numflow as nf
from numflow.errors import InvalidArgumentError, OutOfRangeError


def drain(dataset, seed=0):
    with nf.Graph(seed=seed) as graph:
        batch = dataset.next()
    batches = []
    with nf.Session(graph) as session:
        while True:
            try:
                batches.append(session.run(batch))
            except OutOfRangeError:
                return batches


@examples(4)
@given(
    rows=st.integers(0, 150),
    batch=st.integers(1, 40),
    epochs=st.integers(0, 3),
    shard=st.sampled_from([(0, 1), (0, 2), (2, 3)]),
    shuffles=st.booleans(),
    drops=st.booleans(),
)
def test_each_epoch_holds_each_row_once(rows, batch, epochs, shard, shuffles, drops):
    own = list(range(rows))[shard[0] :: shard[1]]
    sizes = [batch] * (len(own) // batch) + [len(own) % batch] * (len(own) % batch and not drops)
    data = nf.data.Dataset(np.arange(rows)).shard(*shard).batch(batch, drops)
    data = (data.shuffle() if shuffles else data).repeat(epochs if sizes else 1)
    batches = drain(data)
    assert data.steps_per_epoch == len(sizes)
    assert [len(b) for b in batches] == sizes * epochs
    for start in range(0, len(batches), len(sizes) or 1):
        epoch = np.concatenate(batches[start : start + len(sizes)]).tolist()
        assert len(set(epoch) & set(own)) == sum(sizes)
        assert shuffles or epoch == own[: sum(sizes)]


def test_the_order_is_new_each_epoch_and_follows_the_seed():
    data = nf.data.Dataset(np.arange(50)).batch(50).repeat(2)
    first, second = drain(data.shuffle())
    assert first.tolist() != second.tolist()
    assert np.array_equal(drain(data.shuffle()), [first, second])
    assert not np.array_equal(drain(data.shuffle(), seed=1), [first, second])
    assert np.array_equal(drain(data.shuffle(7), seed=1), drain(data.shuffle(7), seed=2))


def test_shuffling_is_even():
    orders = drain(nf.data.Dataset(np.arange(4)).shuffle().batch(4).repeat(4800))
    counts = np.array(list(collections.Counter(map(tuple, orders)).values()))
    assert len(counts) == 24
    assert np.sum((counts - 200) ** 2 / 200) < 50  # Chi-squared with 23 degrees: p = 0.001.
    [order] = drain(nf.data.Dataset(np.arange(100_000)).shuffle().batch(100_000))
    for other in np.arange(100_000), np.roll(order, 1), np.roll(order, 512):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.015


def test_arrays_may_be_nested_strided_mapped_or_narrow(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(24, dtype="uint8").reshape(4, 2, 3))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    arrays = {"x": mapped, "more": (np.arange(8, dtype="int16")[::2], [0.5, 1, 2, 3])}
    data = nf.data.Dataset(arrays)
    assert np.shares_memory(data._source.arrays["x"], mapped)
    _, last = drain(data.batch(3))
    assert np.array_equal(last["x"], mapped[3:])
    assert [(a.tolist(), a.dtype) for a in last["more"]] == [([6], "int32"), ([3], "float32")]
    assert [row["x"].shape for row in drain(data)] == [(2, 3)] * 4


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda d: d((np.ones(3), np.ones(4))), r"different lengths: \[3, 4\]"),
        (lambda d: d(()), "no arrays"),
        (lambda d: d(np.float32(1)), "scalar"),
        (lambda d: d([np.ones(3), np.ones(3)]), "as a tuple"),
        (lambda d: d(np.array(["a"])), "<U1"),
        (lambda d: d(np.ones(3)).batch(0), "at least 1"),
        (lambda d: d(np.ones(3)).batch(2).batch(2), "already batched"),
        (lambda d: d(np.ones(3)).shard(2, 2), "at most 1"),
        (lambda d: d(np.ones(3), name="few").repeat().batch(4, True), "'few' repeats.*drops all 3"),
        (lambda d: d(np.ones(0), name="none").repeat().batch(4), "'none' repeats.*no rows"),
    ],
)
def test_a_bad_dataset_is_refused(graph, make, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make(nf.data.Dataset).next()


def test_training_data_advances_only_in_training_runs(graph):
    data = nf.data.Dataset(np.arange(5)).batch(2)
    x, total = data.next(), nf.Variable(0)
    assert x.shape == (None,)
    train = total.assign_add(nf.sum(x))
    with nf.Session(graph) as session:
        assert [session.run(x).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
        assert session.run(x, targets=train).tolist() == [0, 1]
        assert session.run(train, {x: [10, 10, 10]}) == 31
        assert session.run(x, targets=train).tolist() == session.run(x).tolist() == [2, 3]
        assert session.run(x, targets=nf.Variable(0).assign_add(1)).tolist() == [2, 3]
        assert session.loop(train) == 1
        with pytest.raises(OutOfRangeError, match="'dataset' has no batch left"):
            session.run(train)
        assert (session.run(x).tolist(), session.get(total)) == ([4], 40)
        session.rewind(data)
        assert session.loop(train) == 3


def test_two_datasets_with_short_batches_run_in_one_loop(graph):
    a, b = (nf.data.Dataset(np.arange(n)).repeat(e).batch(2).next() for n, e in ((3, None), (5, 4)))
    total = nf.Variable(0)
    with nf.Session(graph) as session:
        assert session.loop(total.assign_add(nf.sum(a) * 100 + nf.sum(b))) == 12
        assert session.get(total) == 6 * 300 + 4 * 10


def test_a_draw_that_training_uses_advances_only_with_it(graph):
    trained, free = nf.random.normal([3]), nf.random.normal([3])
    train = nf.Variable(np.zeros(3, "float32")).assign_add(trained)
    with nf.Session(graph) as session:
        first = session.run(trained, targets=train)
        assert np.array_equal(session.run(trained), first)
        assert not np.array_equal(session.run(trained, targets=train), first)
        assert not np.array_equal(session.run(free), session.run(free))


def test_a_draw_depends_on_the_seed_and_not_on_other_ops():
    def draws(seed, crowded=False, session_seed=None):
        with nf.Graph(seed=seed) as graph:
            others = (
                [nf.random.uniform([2]), nf.nn.Dense(2, name="other")([[1.0]])] if crowded else []
            )
            wanted = nf.random.uniform([4], name="noise"), nf.nn.Dense(4)([1.0])
        with nf.Session(graph, seed=session_seed) as session:
            return np.array(session.run([wanted, others])[0]).tolist()

    assert draws(1) == draws(1, crowded=True) == draws(5, session_seed=1)
    assert draws(1) != draws(2)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(graph, dtype):
    x = nf.placeholder(dtype, [None, 1000])
    uniform = nf.random.uniform(nf.shape(x), low=-1, high=3, dtype=dtype)
    normal = nf.random.normal(nf.shape(x), loc=1, scale=2, dtype=dtype)
    with nf.Session(graph) as session:
        u, n = session.run([uniform, normal], {x: np.zeros((400, 1000))})
    assert (u.dtype, n.dtype, u.shape) == (dtype, dtype, (400, 1000))
    assert -1 <= u.min() < u.max() < 3
    np.testing.assert_allclose(np.quantile(u, [0.1, 0.5, 0.9]), [-0.6, 1, 2.6], atol=0.015)
    np.testing.assert_allclose(np.quantile(n, [0.02275, 0.5, 0.84134]), [-3, 1, 3], atol=0.03)
    assert abs(np.corrcoef(u.ravel(), n.ravel())[0, 1]) < 0.01
