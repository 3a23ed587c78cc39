"""A CNN on the CUDA back end against the CPU's."""

import gpus
import numpy as np
from support import state_of

import numflow as nf
from numflow import nn
from numflow.backends.cuda.codegen import jobs

small = gpus.fixture("simulator")


def test_a_cnn_trains_as_on_the_cpu(small, monkeypatch, rng):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)  # The registry test covers small products.
    images = rng.standard_normal((5, 6, 6, 1), np.float32)
    with nf.Graph(seed=0) as graph:
        x, y = nf.data.Dataset((images, np.arange(5) % 2)).repeat().batch(3).next()
        block = nn.Conv2D(2, 3, padding="same"), nn.BatchNorm(), nn.relu, nn.MaxPool2D()
        model = nn.Sequential(*block, nn.Conv2D(2, 2), nn.GlobalAvgPool())
        loss = nf.mean(nn.softmax_cross_entropy(model(x, training=True), y))
        train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2).minimize(loss)
    with nf.Session(graph) as cpu, nf.Session(graph, device="cuda") as cuda:
        assert cpu.loop(train, 1) == cuda.loop(train, 1) == 1
        for actual, expected in zip(state_of(cuda), state_of(cpu), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
