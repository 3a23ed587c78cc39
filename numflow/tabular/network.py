"""The network for a table, and its two graphs: one that trains, and one that is saved."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numflow import nn, optimizers
from numflow._memory import Array
from numflow.data import Dataset
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Operation, Tensor, Variable
from numflow.ops import api as ops
from numflow.runtime.session import Session
from numflow.saved.model import save as save_model
from numflow.tabular.columns.preprocessing import Preprocessing
from numflow.tabular.examples import Examples
from numflow.tabular.optimizer_choices import OPTIMIZERS

_FILTERS = 16, 32
_MAX_CHANNELS = 4
_EMBEDDING_WIDTH = 16
# From this many categories, a dense update of the embedding would take most of a step.
_SPARSE_FROM = 500
# Inputs are clipped at this many standard deviations, so that they cannot overflow the network.
_FARTHEST = 1e4
EVALUATION_BATCH = 512  # Evaluation uses the training batch size if that is larger.
_SAMPLE = 4096  # The number of training rows on which the training loss is measured.


@dataclass(frozen=True)
class Recipe:
    """The settings that identify a run, with every default resolved. run.json stores them."""

    model: str
    hidden: list[int]
    dropout: float
    optimizer: str
    learning_rate: float
    batch_size: int
    accumulate: int
    seed: int


class TrainingGraph(NamedTuple):
    """A graph that trains a network, and the parts of it that the trainer uses.

    Attributes:
        metrics: The loss, and for classes the accuracy, of each held-out row.
        train_loss: The loss of each row in a sample of the training rows, without dropout.
    """

    graph: Graph
    train: Operation
    metrics: dict[str, Tensor]
    train_loss: Tensor
    weights: dict[str, Variable]
    steps_per_epoch: int


class _Network:
    """The layers from encoded columns to logits, or to the standardised value of a regression.

    A missing number becomes 0 and sets a flag. Each category is looked up in one embedding table.
    """

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing) -> None:
        numbers, categories = preprocessing.numbers, preprocessing.categories
        starts = itertools.accumulate((column.size for column in numbers), initial=0)
        self._gaps = [at + i for at, x in zip(starts, numbers, strict=False) for i in x.gaps]
        rows = 1 + sum(len(column.ids) for column in categories)
        self._embedding = nn.Embedding(
            rows,
            _EMBEDDING_WIDTH,
            sparse=rows >= _SPARSE_FROM,
            weight_initializer=nn.initializers.normal(0.1),
        )
        layers: list[Any] = []
        if recipe.model == "cnn":
            if categories or [len(column.shape) for column in numbers] not in ([2], [3]):
                raise InvalidArgumentError(
                    "--model cnn takes one array of (rows, height, width) or (rows, height, width, "
                    "channels), and no other column; use --model mlp, or --ignore the others."
                )
            self._gaps, image = [], (-1, *[*numbers[0].shape, 1][:3])
            layers.append(lambda x: ops.reshape(x, image))
            if image[1] <= _MAX_CHANNELS < image[3]:  # Channels come first, as in PyTorch.
                layers.append(lambda x: ops.transpose(x, (0, 2, 3, 1)))
            for filters in _FILTERS:
                layers += nn.Conv2D(filters, 3, stride=2, padding="same"), nn.relu
            layers.append(nn.Flatten())
        for units in recipe.hidden:
            layers += nn.Dense(units), nn.relu, nn.Dropout(recipe.dropout)
        outputs = len(preprocessing.target.classes) or 1
        self._layers = nn.Sequential(*layers, nn.Dense(outputs))

    @property
    def weights(self) -> dict[str, Variable]:
        return {v.name: v for v in (*self._embedding.variables, *self._layers.variables)}

    def __call__(self, batch: Mapping[str, Tensor], training: bool) -> Tensor:
        parts = []
        if (x := batch.get("numbers")) is not None:
            parts.append(ops.where(ops.isnan(x), 0, ops.clip(x, -_FARTHEST, _FARTHEST)))
            if self._gaps:
                parts.append(ops.cast(ops.isnan(ops.take(x, self._gaps, 1)), "float32"))
        if (ids := batch.get("categories")) is not None:
            vectors = ops.where(ops.expand_dims(ids, -1) > 0, self._embedding(ids), 0)
            parts.append(ops.reshape(vectors, (-1, (ids.shape[1] or 0) * _EMBEDDING_WIDTH)))
        joined = ops.concatenate(parts, 1) if len(parts) > 1 else parts[0]
        outputs: Tensor = self._layers(joined, training=training)
        return outputs


def widths(recipe: Recipe, preprocessing: Preprocessing) -> list[int]:
    """Estimates the input width of the first dense layer, then lists each one's output width."""
    inputs = sum(column.size for column in preprocessing.numbers)
    if recipe.model == "cnn" and preprocessing.numbers:  # Each convolution halves both sides.
        pixels = math.prod(sorted(preprocessing.numbers[0].shape)[-2:])
        inputs = pixels * _FILTERS[-1] // 4 ** len(_FILTERS)
    inputs += len(preprocessing.categories) * _EMBEDDING_WIDTH
    return [inputs, *recipe.hidden, len(preprocessing.target.classes) or 1]


def build(recipe: Recipe, examples: Examples, worker: int = 0, workers: int = 1) -> TrainingGraph:
    """Builds the training graph for one of several `workers`, on that worker's shard."""
    target, batch_size = examples.preprocessing.target, recipe.batch_size

    def losses(batch: dict[str, Tensor], training: bool) -> tuple[Tensor, Tensor]:
        outputs = network(batch, training)
        if target.classes:
            return outputs, nn.softmax_cross_entropy(outputs, batch["target"])
        return outputs, nn.squared_error(outputs[:, 0], batch["target"])

    def once(arrays: dict[str, Array], name: str) -> Any:
        return Dataset(arrays, name=name).batch(max(batch_size, EVALUATION_BATCH)).next()

    with Graph(seed=recipe.seed) as graph:
        network = _Network(recipe, examples.preprocessing)
        data = Dataset(examples.training).shard(worker, workers)
        batch = data.shuffle().repeat().batch(batch_size).next()
        loss = ops.mean(losses(batch, True)[1], name="loss")
        optimizer: Any = OPTIMIZERS[recipe.optimizer].make(recipe.learning_rate)
        if recipe.accumulate > 1:
            optimizer = optimizers.Accumulate(optimizer, recipe.accumulate)
        train = optimizer.minimize(loss)

        sample = {name: array[:_SAMPLE] for name, array in examples.training.items()}
        train_loss = losses(once(sample, "sample"), False)[1]
        batch = once(examples.held_out, "held_out")
        outputs, held_out_loss = losses(batch, False)
        metrics = {"val_loss": held_out_loss}
        if target.classes:
            is_right = ops.equal(ops.argmax(outputs, 1), batch["target"])
            metrics["val_accuracy"] = ops.cast(is_right, "float32")
    steps_per_epoch = -(-examples.training_rows // (batch_size * recipe.accumulate * workers))
    return TrainingGraph(graph, train, metrics, train_loss, network.weights, steps_per_epoch)


def save(
    path: Path, recipe: Recipe, preprocessing: Preprocessing, weights: dict[str, Array]
) -> None:
    """Saves a model for prediction. Its inputs and outputs are in the file's own units."""
    numbers, target = preprocessing.numbers, preprocessing.target
    with Graph(seed=0) as graph:
        network, inputs, batch = _Network(recipe, preprocessing), {}, {}
        if numbers:
            mean = np.concatenate([np.broadcast_to(x.mean, x.size) for x in numbers])
            scale = np.concatenate([np.broadcast_to(x.scale, x.size) for x in numbers])
            inputs["numbers"] = ops.placeholder("float64", [None, len(mean)], name="numbers")
            batch["numbers"] = ops.cast((inputs["numbers"] - mean) / scale, "float32")
        if width := len(preprocessing.categories):
            ids = ops.placeholder("int32", [None, width], name="categories")
            inputs["categories"] = batch["categories"] = ids
        result = network(batch, False)
        if target.classes:
            outputs = {"probabilities": nn.softmax(result)}
        else:
            outputs = {"value": ops.cast(result[:, 0], "float64") * target.scale + target.mean}
    with Session(graph, threads=1) as session:
        session.set({variable: weights[name] for name, variable in network.weights.items()})
        save_model(path, session, inputs, outputs, preprocessing=preprocessing.to_json())
