"""A mean carries its weight to whatever averages it again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.nn import weighted_mean
from numflow.optimizers import SGD, Accumulate, SyncReplicas

# Two batches of one row: 1 token of value 1, then 10 of value 0. The rest is padding.
VALUES = np.float32([[1] + [7] * 9, [0] * 10])
MASK = np.float32([[1] + [0] * 9, [1] * 10])


def tokens(index=0, workers=1):
    """A variable at 1, the tokens' values times it, and their mask."""
    values, mask = nf.data.Dataset((VALUES, MASK)).shard(index, workers).batch(1).next()
    w = nf.Variable(1.0, "w")
    return w, w * values, mask


def doubled(x, mask):
    return nf.cond(nf.sum(mask) > 0, lambda: 2 * weighted_mean(x, mask), lambda: nf.mean(x))


def moved(graph, train):
    with nf.Session(graph) as session:
        assert session.loop(train) == 1
        return 1 - session.get("w")


@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        (lambda w, x, mask: weighted_mean(x, mask), 1 / 11),
        (lambda w, x, mask: nf.identity(3 * weighted_mean(x, mask) + w * w), 3 / 11 + 2),
        (lambda w, x, mask: nf.sum(x * mask) / nf.maximum(nf.sum(mask), 1), 1 / 11),
        (lambda w, x, mask: w * nf.mean(x * mask) / nf.mean(mask), 2 / 11),
        (lambda w, x, mask: weighted_mean(x, mask > 0) + weighted_mean(x, mask > 0), 2 / 11),
        (
            lambda w, x, mask: nf.mean(nf.stack([weighted_mean(x, mask), nf.mean(x), w])),
            (1 / 11 + 3.2 + 1) / 3,
        ),
        (lambda w, x, mask: nf.remat(weighted_mean)(x, mask), 1 / 11),
        (
            lambda w, x, mask: nf.mean(nf.vmap(lambda k: weighted_mean(k * x, mask))(nf.ones(2))),
            1 / 11,
        ),
        (
            lambda w, x, mask: nf.cond(nf.sum(mask) > 0, lambda: weighted_mean(x, mask), lambda: 0),
            1 / 11,
        ),
        (lambda w, x, mask: nf.cond(nf.sum(mask) > 1, weighted_mean, doubled, x, mask), 2 / 11),
    ],
    ids=[
        "plain",
        "scaled and regularised",
        "by hand",
        "of means",
        "twice",
        "stacked",
        "remat",
        "vmap",
        "a branch",
        "branches",
    ],
)
def test_accumulate_weighs_a_batch_by_its_total_weight(graph, loss, gradient):
    train = Accumulate(SGD(1), 2).minimize(loss(*tokens()))
    assert moved(graph, train) == pytest.approx(gradient, rel=1e-5)


def test_a_branch_that_adds_means_of_different_weights_is_refused(graph):
    w, x, mask = tokens()
    loss = nf.cond(w > 0, lambda: weighted_mean(x, mask) + nf.mean(x), lambda: 0)
    with pytest.raises(InvalidArgumentError, match="add them outside"):
        Accumulate(SGD(1), 2).minimize(loss)


def test_gradients_that_are_applied_by_hand_have_their_own_losss_weight(graph):
    (w, x, mask), optimizer = tokens(), Accumulate(SGD(1), 2)
    [gradient] = nf.gradients(weighted_mean(x, mask), [w])
    [penalty] = nf.gradients(w * w, [w])
    optimizer.compute_gradients(nf.mean(x))
    train = optimizer.apply_gradients([(gradient + penalty, w)])
    assert moved(graph, train) == pytest.approx(1 / 11 + 2, rel=1e-5)


def test_a_mean_over_sequences_of_any_length_counts_its_elements(graph):
    x, w = nf.placeholder("float32", [None, None]), nf.Variable(0.0)
    loss = nf.mean(w * x)
    train, mean = Accumulate(SGD(1), 2).minimize(loss), nf.nn.metrics.Mean(nf.mean(x))
    with nf.Session(graph) as session:
        for batch in np.ones((1, 1)), np.zeros((2, 5)):
            session.run([train, mean.update], {x: batch})
        assert session.run([-w, mean.value]) == pytest.approx([1 / 11] * 2)


@pytest.mark.parametrize("of_rows", [True, False])
def test_plain_means_over_other_axes_or_other_data_count_apart(graph, of_rows):
    (x, y), w = (nf.placeholder("float32", [None, None]) for _ in "xy"), nf.Variable(0.0)
    train = Accumulate(SGD(1), 2).minimize(
        nf.mean(w * x) + nf.mean(w * (x[:, 0] if of_rows else y))
    )
    with nf.Session(graph) as session:
        session.run(train, {x: np.ones((1, 1)), y: np.ones((2, 1))})
        session.run(train, {x: np.zeros((2, 5)), y: np.zeros((4, 1))})
        assert session.get(w) == pytest.approx(-(1 / 11 + 1 / 3))


def two_terms(index=0, workers=1):
    """A loss whose gradient on the joined batch is 1/11 + 3.2."""
    _, x, mask = tokens(index, workers)
    return weighted_mean(x, mask) + nf.mean(x)


def test_accumulate_weighs_each_term_of_a_loss_by_itself(graph):
    train = Accumulate(SGD(1), 2).minimize(two_terms())
    assert moved(graph, train) == pytest.approx(1 / 11 + 3.2, rel=1e-5)


def test_altered_gradients_of_several_terms_need_a_weight(graph):
    pairs = [(2 * g, w) for g, w in SGD(1).compute_gradients(two_terms())]
    with pytest.raises(InvalidArgumentError, match=r"(?s)different weights.*weight="):
        Accumulate(SGD(1), 2).apply_gradients(pairs)
    train = Accumulate(SGD(1), 2, weight=1).apply_gradients(pairs)
    assert moved(graph, train) == pytest.approx(2 * (0.5 + 3.2), rel=1e-5)


def test_a_window_of_two_terms_opens_from_a_checkpoint_of_version_1(graph):
    optimizer = Accumulate(SGD(1), 2)
    optimizer.minimize(two_terms())
    with nf.Session(graph) as session:
        session.restore(ROOT / "tests/goldens/window_checkpoint_v1.safetensors")
        session.run(optimizer.flush)
        assert 1 - session.get("w") == pytest.approx(1 + 6.4)  # The one batch that it held.


def test_a_ratio_of_sums_may_have_a_negative_divisor(graph):
    _, x, mask = tokens()
    train = Accumulate(SGD(1), 2).minimize(nf.sum(x * mask) / nf.sum(-mask))
    assert moved(graph, train) == pytest.approx(-1 / 11, rel=1e-5)


def test_a_streaming_mean_weighs_each_term_of_a_sum_by_itself(graph):
    w, x, mask = tokens()
    loss = weighted_mean(x, mask)
    means = [nf.nn.metrics.Mean(y) for y in (loss, 2 * (loss - nf.mean(x)) + w)]
    with nf.Session(graph) as session:
        session.loop([mean.update for mean in means])
        values = session.run([mean.value for mean in means])
    assert values == pytest.approx([1 / 11, 2 * (1 / 11 - 3.2) + 1])


def test_a_mean_of_two_terms_keeps_its_value_from_a_checkpoint_of_version_1(graph):
    x, mask = nf.placeholder("float32", [None]), nf.placeholder("float32", [None])
    mean = nf.nn.metrics.Mean(weighted_mean(x, mask) + nf.mean(x))
    with nf.Session(graph) as session:
        session.restore(ROOT / "tests/goldens/mean_checkpoint_v1.safetensors")
        assert session.run(mean.value) == 3


def one_term(index, workers):
    _, x, mask = tokens(index, workers)
    return weighted_mean(x, mask)


@pytest.mark.parametrize(("loss", "gradient"), [(one_term, 1 / 11), (two_terms, 1 / 11 + 3.2)])
def test_workers_count_by_their_total_weights(loss, gradient):
    def worker(index, workers, optimizer=None):
        with nf.Graph(seed=0):
            return (optimizer or SGD(1)).minimize(loss(index, workers))

    with nf.distributed.train(worker, 2, address="threads") as session:
        assert session.get("w") == pytest.approx(1 - gradient)
    trains = [worker(i, 2, SyncReplicas(SGD(1), 2, 2)) for i in range(2)]
    with nf.Session(trains[0].graph) as a, nf.Session(trains[1].graph) as b:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(nf.Session.run, (a, b), trains))
        assert a.get("w") == pytest.approx(1 - gradient)


def test_terms_may_share_a_sparse_table_or_leave_one_out():
    def worker(index, workers, batch=1, optimizer=None):
        with nf.Graph(seed=0):
            data = nf.data.Dataset((VALUES.astype("int64"), MASK)).shard(index, workers)
            ids, mask = data.batch(batch).next()
            shared, own = (nf.nn.Embedding(8, 1, sparse=True, name=x)(ids)[..., 0] for x in "ab")
            loss = weighted_mean(shared, mask) + nf.mean(shared * own)
            return (optimizer or SGD(1, clip_norm=0.1)).minimize(loss)

    def tables(session):
        return np.array(session.get([w.name for w in session.graph.variables if w.trainable]))

    results = []
    for train in worker(0, 1, 2), worker(0, 1, 1, Accumulate(SGD(1, clip_norm=0.1), 2)):
        with nf.Session(train.graph) as session:
            session.loop(train)
            results.append(tables(session))
    with nf.distributed.train(worker, 2, address="threads", servers=2) as session:
        results.append(tables(session))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)
