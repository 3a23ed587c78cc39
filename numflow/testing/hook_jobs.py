"""The small training jobs on which `check_hook` tries a hook."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow import data, nn, optimizers
from numflow.graph.core import Graph
from numflow.ops import api as ops
from numflow.runtime.requests import cycle

BATCHES = 24
PLAIN, ACCUMULATE, CYCLE = "one optimizer", "Accumulate", "a cycle of two optimizers"


class Regression:
    """A small regression with dropout, shuffled data and a second dataset.

    Args:
        kind: How it trains. Each kind has data for at least `BATCHES` steps.
        scale: A factor of the losses.
        rows: The number of examples. Batches have 4, and a short one takes time to compile.

    Attributes:
        train: The op that advances the step.
        targets: What to give to `loop`.
        failure: An op that would train, but fails a check.
        batch: Feeds for `loss`.
        variables: The graph's variables before any hook has added to them.
    """

    def __init__(self, kind: str = PLAIN, scale: float = 1.0, rows: int = 16) -> None:
        inputs = np.random.default_rng(0).standard_normal((rows, 3), np.float32)
        examples = data.Dataset((inputs, inputs[:, :1] - inputs[:, 1:2]))
        self.kind, self.scale = kind, scale
        with Graph(seed=0) as self.graph:
            self.model = model = nn.Sequential(nn.Dropout(0.25), nn.Dense(1))
            epochs = BATCHES // 4 if kind == PLAIN else BATCHES
            x, y = examples.shuffle().repeat(epochs).batch(4).next()
            errors = nn.squared_error(model(x, training=True), y)
            self.loss = ops.mean(scale * errors, name="loss")
            self.batch = {x: inputs[:4], y: inputs[:4, :1]}
            rule = optimizers.SGD(0.05 / scale)
            optimizer = optimizers.Accumulate(rule, 3) if kind == ACCUMULATE else rule
            self.train = optimizer.minimize(self.loss, name="train")
            self.targets: Any = self.train
            if kind == CYCLE:  # As a GAN's critic, this has its own weights, and makes no step.
                critic = nn.Dense(1)
                loss = ops.mean(nn.squared_error(critic(x), y), name="critic_loss")
                other = optimizers.SGD(0.05).minimize(loss, advance_step=False)
                self.targets = cycle(other, other, self.train)
            self.failure = ops.group(self.train, ops.check(self.loss < 0, "planted"))
            x, y = examples.batch(4).next()
            ops.mean(scale * nn.squared_error(model(x, training=False), y), name="val_loss")
        self.variables = self.graph.variables
