"""Row-wise updates and a transformer block on CUDA, against the CPU."""

import gpus
import numpy as np
import pytest
from optimizers.test_sparse_updates import job
from support import state_of

import numflow as nf
from numflow.optimizers import Accumulate, Adagrad, AdamW

device = gpus.fixture("simulator")


def assert_follows_the_cpu(graph, train, steps):
    with nf.Session(graph) as cpu, nf.Session(graph, device="cuda") as cuda:
        assert cuda.loop(train, steps) == cpu.loop(train, steps) == steps
        for actual, expected in zip(state_of(cuda), state_of(cpu), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "make", [lambda: AdamW(0.1, clip_norm=0.1), lambda: Accumulate(Adagrad(0.1), 2)]
)
def test_sparse_updates(device, make):
    j = job(make, batch=3)
    assert_follows_the_cpu(j.graph, j.train, 1)


def test_step_targets_see_the_updated_rows(device):
    j, states = job(lambda: Accumulate(Adagrad(0.1), 2), batch=3), []
    for name in "cpu", "cuda":
        with nf.MonitoredSession(j.graph, [nf.hooks.AverageWeights(0.5)], device=name) as session:
            session.loop(j.train, 1)
            states.append(state_of(session))
    for expected, actual in zip(*states, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


def test_a_transformer_block(device, graph, rng):
    ids = nf.data.Dataset(rng.integers(0, 5, (4, 3))).batch(2).next()
    x = nf.nn.Embedding(5, 4, weight_initializer=nf.nn.initializers.normal(1))(ids)
    x = x + nf.nn.MultiHeadAttention(2, causal=True)(nf.nn.LayerNorm()(x))
    loss = nf.mean(nf.nn.softmax_cross_entropy(nf.nn.gelu(nf.nn.Dense(5)(x)), ids))
    assert_follows_the_cpu(graph, nf.optimizers.SGD(0.1).minimize(loss), 1)
