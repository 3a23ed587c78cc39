"""The streaming AUC, against the exact one."""

import numpy as np
import pytest
from support import ROOT

import numflow as nf

ROWS = 20_000


def exact(scores, truth, weights):
    _, places = np.unique(scores, return_inverse=True)
    negatives, positives = (np.bincount(places, weights * (truth == y)) for y in (0, 1))
    return positives @ (negatives.cumsum() - negatives / 2) / positives.sum() / negatives.sum()


@pytest.fixture(scope="module")
def streamed():
    with nf.Graph() as graph:
        inputs = [nf.placeholder("float64", [None]) for _ in range(3)]
        auc = nf.nn.metrics.AUC(*inputs[:2], weights=inputs[2])

    def measure(batch, *arrays):
        session.run(auc.reset)
        for start in range(0, len(arrays[0]), batch):
            parts = [x[start : start + batch] for x in arrays]
            session.run(auc.update, dict(zip(inputs, parts, strict=True)))
        return session.run(auc.value)

    with nf.Session(graph) as session:
        yield measure


SCORES = {
    "near -9.5": lambda z, rng: -9.5 + 1e-4 * z,
    "tiny": lambda z, rng: 1e-200 * z,
    "heavy tails": lambda z, rng: np.exp(40 * z),
    "few values": lambda z, rng: 100 + np.round(z),
    "infinities": lambda z, rng: np.where(abs(z) > 2, np.sign(z) * np.inf, z),
    "clusters": lambda z, rng: np.resize([1e6, -3, -3, 1e6], ROWS) + 1e-6 * z,
    "drifting": lambda z, rng: np.where(np.arange(ROWS) < ROWS / 4, z, 0.3 + 1e-8 * z),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("order", "batch"), [("given", ROWS), ("given", 100), ("label", 500), ("score", 500)]
)
def test_the_auc_is_close_at_any_scale_and_in_any_order(streamed, kind, order, batch, rng):
    truth = (rng.random(ROWS) < 0.1).astype(float)
    scores = SCORES[kind](rng.standard_normal(ROWS) + 2 * truth, rng)
    weights = rng.exponential(1, ROWS) * (rng.random(ROWS) < 0.7)
    rows = np.argsort({"given": 0 * truth, "label": truth, "score": scores}[order], kind="stable")
    arrays = scores[rows], truth[rows], weights[rows]
    assert streamed(batch, *arrays) == pytest.approx(exact(*arrays), abs=0.003)


@pytest.mark.parametrize("batch", [1, 100])
def test_the_auc_of_a_few_rows_is_exact(streamed, batch, rng):
    arrays = 50 + rng.integers(0, 60, 100) / 1e3, rng.integers(0, 2, 100), np.ones(100)
    assert streamed(batch, *arrays) == pytest.approx(exact(*arrays))


def test_a_nan_score_gives_nan_unless_it_has_no_weight(streamed):
    scores, truth = [1, np.nan, 2], [0, 1, 1]
    assert np.isnan(streamed(3, scores, truth, [1, 1, 1]))
    assert streamed(3, scores, truth, [1, 0, 1]) == 1


def test_a_checkpoint_with_fixed_bins_restores_and_goes_on(graph):
    """It holds the scores -2 and 1 with the target 0, and -1, 3 and 2 with the target 1."""
    x, y = nf.placeholder("float64", [None]), nf.placeholder("float64", [None])
    auc = nf.nn.metrics.AUC(x, y, bins=50)
    with nf.Session(graph) as session:
        session.run(auc.update, {x: [70, 80], y: [1, 0]})
        session.restore(ROOT / "tests" / "goldens" / "auc_checkpoint_v1.safetensors")
        assert session.run(auc.value) == pytest.approx(5 / 6)
        session.run(auc.update, {x: [2.5], y: [0]})
        assert session.run(auc.value) == pytest.approx(6 / 9)
