"""Everyday networks for tables: an ensemble of MLPs, and a recommender with two embeddings."""

import itertools
from dataclasses import dataclass

import numpy as np

from workloads import LONG_STEPS, ROWS, STEP
from workloads.layers import Network


@dataclass(frozen=True, kw_only=True)
class Ensemble(Network):
    """MLPs with stacked weights, which share their batches."""

    members: int = 32
    widths: tuple[int, ...] = (100, 128, 128, 1)

    def data(self, random):
        features = random.standard_normal((ROWS, self.widths[0]), np.float32)
        return features, np.tanh(features[:, :4].sum(1, keepdims=True))

    def loss(self, layers, h, labels):
        for i, sizes in enumerate(itertools.pairwise(self.widths)):
            h = layers.dropout(layers.relu(h)) if i else h
            h = layers.stacked_dense(h, self.members, *sizes)
        return layers.squared_error(h, labels)


@dataclass(frozen=True, kw_only=True)
class Recommender(Network):
    """An MLP that predicts a click from a user's and an item's embeddings."""

    tables: int = 2
    rows: int = 100_000
    widths: tuple[int, ...] = (128, 128, 64, 1)

    def data(self, random):
        ids = random.integers(0, self.rows, (256 * self.batch, 2), np.int32)
        return ids, (ids.sum(1, keepdims=True) % 2).astype(np.float32)

    def loss(self, layers, ids, labels):
        user, item = (
            layers.sparse_embedding(ids, column, self.rows, self.widths[0] // 2)
            for column in (0, 1)
        )
        h = layers.join(user, item)
        for i, sizes in enumerate(itertools.pairwise(self.widths)):
            h = layers.dense(layers.relu(h) if i else h, *sizes)
        return layers.binary_cross_entropy(h, labels)


WORKLOADS = {
    "ensemble": Ensemble(
        batch=256, dropout=0.1, targets={STEP: (1.25, 2.5)}, **LONG_STEPS | {"chunk": 5}
    ),
    "recommender": Recommender(batch=1024, chunk=40, checked_steps=5, targets={STEP: (1.25, 3)}),
}
