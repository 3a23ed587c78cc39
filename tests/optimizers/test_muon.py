"""Muon on a whole model: which variables it orthogonalizes, and how."""

import numpy as np
import pytest

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.optimizers import Accumulate, AdamW, Muon

SHAPES = {"kernel": (2, 2, 2, 3), "wide": (3, 8), "column": (8, 1), "bias": (3,), "scalar": ()}


def model(optimizer, sparse=True):
    random = np.random.default_rng(0)
    with nf.Graph(seed=0, dtype="float64") as graph:
        own = [nf.Variable(random.standard_normal(shape), name) for name, shape in SHAPES.items()]
        terms = [*own, nf.nn.Embedding(4, 3, sparse=sparse, name="table")([0, 2, 2])]
        return graph, optimizer.minimize(sum(nf.sum(nf.sin(x)) for x in terms))


def trained(optimizer, steps=3, sparse=True):
    graph, train = model(optimizer, sparse)
    with nf.Session(graph) as session:
        session.loop(train, steps)
        return session.get({x.name: x for x in graph.model_variables})


def by_equations(w, steps):
    """The iteration is a polynomial of the singular values."""
    velocity = 0
    for _ in range(steps):
        velocity = 0.95 * velocity + 0.05 * np.cos(w)
        direction = (0.95 * velocity + 0.05 * np.cos(w)).reshape(-1, w.shape[-1])
        u, s, vh = np.linalg.svd(direction / np.linalg.norm(direction), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        w = w * 0.999 - 0.1 * 0.2 * 8**0.5 * (u * s @ vh).reshape(w.shape)
    return w


def test_matrices_follow_the_equations_and_all_else_adamw():
    expected, start = trained(AdamW(0.1)), trained(AdamW(0.1), steps=0)
    expected |= {name: by_equations(start[name], 3) for name in ("kernel", "wide")}
    for optimizer in Muon(0.1), Accumulate(Muon(0.1), 2, weight=1.0):
        for name, value in trained(optimizer).items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-9, err_msg=name)


def test_an_ensembles_members_are_orthogonalized_apart():
    with nf.Graph(seed=0, dtype="float64") as graph:
        member = lambda: nf.nn.Sequential(nf.nn.Embedding(4, 3), nf.nn.Dense(8))  # noqa: E731
        (ensemble := nf.nn.Ensemble(member, 2))([0, 1])
        _, weights, _ = ensemble.variables
        Muon(0.1).minimize(sum(nf.sum(nf.sin(x)) for x in ensemble.variables))
        assert [x.shape for x in graph.variables if x.name.endswith("/velocity")] == [(2, 3, 8)]
        train = Muon(0.1).minimize(nf.sum(nf.sin(weights)))
    with nf.Session(graph) as session:
        expected = [by_equations(w, 2) for w in session.get(weights)]
        session.loop(train, 2)
        np.testing.assert_allclose(session.get(weights), expected, rtol=1e-9)


def test_the_state_shows_which_variables_are_orthogonalized():
    def chosen(**options):
        graph, _ = model(Muon(0.1, **options), sparse=False)
        return [x.name.split("/")[1] for x in graph.variables if x.name.endswith("/velocity")]

    assert chosen() == ["kernel", "wide"]
    assert chosen(orthogonalizes=lambda w: w.name != "wide") == ["kernel", "table"]
    with pytest.raises(InvalidArgumentError, match=r"table/weights.*sparse gradient"):
        model(Muon(0.1, orthogonalizes=lambda w: True))
    with pytest.raises(InvalidArgumentError, match="iterations must be"):
        Muon(0.1, iterations=0)


def test_a_resumed_job_changes_no_bit(tmp_path):
    for steps in 1, 2:
        graph, train = model(Muon(0.1))
        saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.StepHookTrigger(1))
        with nf.MonitoredSession(graph, [saver]) as session:
            session.loop(train, steps)
            found = session.get({x.name: x for x in graph.model_variables})
    np.testing.assert_equal(found, trained(Muon(0.1)))
