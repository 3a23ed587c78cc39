"""Scans that the CPU assembles whole, against the same plans run call by call."""

import numpy as np
import pytest
from support import assert_identical, run_poisoned

import numflow as nf
from numflow.backends.cpu.run import partition, scans
from numflow.compiler import store


def padded_gru(xs, w):
    rows, lengths = nf.swapaxes(xs, 0, 1), nf.arange(xs.shape[1]) % 6
    return nf.nn.GRU(w.shape[0], return_sequences=True, reverse=True)(rows, lengths=lengths)


def noisy(xs, w):
    """Scalars change from step to step: the key of the noise, and a carry."""

    def step(carry, x):
        h, scale = carry
        h = nf.nn.softmax(h @ w + x / scale.astype("float32") + nf.random.uniform(x.shape))
        return (h, scale + 2), h

    (_, scale), hs = nf.scan(step, (xs[0], 1), xs)
    return hs + scale.astype("float32")


def centred(xs, w):
    """Each row needs all rows of the step before."""
    return nf.scan(lambda h, x: (nf.tanh((h - nf.mean(h, 0)) @ w + x),) * 2, xs[0], xs)[1]


def mirrored(xs, w):
    return nf.scan(lambda h, x: (nf.tanh(h @ w + x)[::-1], h), xs[0], xs)[1]


def results(model, shape, threads):
    store.clear()
    random = np.random.default_rng(0)
    with nf.Graph(seed=0) as graph:
        xs = nf.Variable(random.standard_normal(shape, np.float32))
        w = nf.Variable(random.standard_normal((shape[2],) * 2, np.float32) / shape[2] ** 0.5)
        y = model(xs, w)
        slopes = nf.gradients(y * y, [x for x in graph.variables if x.dtype.kind == "f" and x.ndim])
    with nf.Session(graph, threads=threads) as session:
        fetches = [y, *(x for x in slopes if x is not None)]
        first = session.run(fetches)
        session.set({w: -session.get(w)})  # A factor must be packed again in each run.
        return [*first, *run_poisoned(session, fetches)]


@pytest.mark.parametrize(
    ("model", "shape", "shares"),
    [
        (padded_gru, (5, 7, 100), 3),
        (noisy, (5, 7, 100), 3),
        (centred, (5, 7, 100), 1),
        (mirrored, (5, 7, 100), 1),
        (centred, (2, 7, 600), 1),  # Several blocks of depth and of columns.
    ],
)
def test_threads_take_rows_through_the_steps_only_if_no_bit_changes(
    monkeypatch, model, shape, shares
):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 1)
    monkeypatch.setattr(scans, "_STRETCH_CYCLES", 20_000)
    with monkeypatch.context() as patch:
        patch.setattr(scans, "groups_of", lambda stage: None)
        expected = results(model, shape, threads=1)
    chosen, choose = [], scans._Scan._row_shares
    monkeypatch.setattr(
        scans._Scan, "_row_shares", lambda *given: chosen.append(choose(*given)) or chosen[-1]
    )
    assert_identical(results(model, shape, threads=1), expected)
    chosen.clear()
    assert_identical(results(model, shape, threads=3), expected)
    assert set(chosen) == {shares}
    store.clear()


def test_a_bad_index_in_another_threads_rows_fails_the_run(graph, monkeypatch):
    monkeypatch.setattr(partition, "MIN_SHARE_CYCLES", 1)
    ids, table = nf.placeholder("int64", (5, 7)), nf.ones((3, 1000))
    total, _ = nf.scan(lambda h, i: (nf.tanh(h + table[i]), None), nf.zeros((7, 1000)), ids)
    given = np.zeros((5, 7), int)
    given[3, 6] = 9
    with nf.Session(graph, threads=3) as session:
        with pytest.raises(nf.errors.InvalidArgumentError, match="9"):
            session.run(total, {ids: given})
        assert session.run(total, {ids: given % 3}).min() > 0.9
