"""The same layers in each library, so that a network is written once.

A network is a function of a `layers` object and a batch. Each layer takes its weights from the
workload's parameters, in the order of the calls. Images are channels-last in memory everywhere.
"""

import abc
import math
from dataclasses import dataclass, fields

import numpy as np

from workloads import Workload


class InitialValues:
    """Layers that compute nothing, and make the parameters that the real ones will take."""

    def __init__(self, random):
        self._random, self.parameters = random, []

    def _weights(self, shape, inputs, biases=None):
        self.parameters.append(self._random.standard_normal(shape, np.float32) * inputs**-0.5)
        if biases:
            self.parameters.append(np.zeros(biases, np.float32))
        return 0

    def _norm(self, x, width, **_):
        self.parameters += [np.ones(width, np.float32), np.zeros(width, np.float32)]
        return 0

    batch_norm = group_norm = layer_norm = _norm

    def rms_norm(self, x, width):
        self.parameters.append(np.ones(width, np.float32))
        return 0

    def dense(self, x, inputs, outputs, bias=True):
        return self._weights((inputs, outputs), inputs, bias and outputs)

    def stacked_dense(self, x, members, inputs, outputs):
        return self._weights((members, inputs, outputs), inputs, (members, 1, outputs))

    def conv(self, x, inputs, outputs, size, stride=1, groups=1, bias=False):
        shape = size, size, inputs // groups, outputs
        return self._weights(shape, math.prod(shape[:-1]), bias and outputs)

    def conv_transpose(self, x, inputs, outputs):
        """Doubles the height and the width, with a 2x2 kernel."""
        return self._weights((2, 2, outputs, inputs), inputs, outputs)

    def embedding(self, ids, rows, width):
        return self._weights((rows, width), width)

    def sparse_embedding(self, ids, column, rows, width):
        """Looks up `ids[:, column]`. See `Workload.tables`."""
        return self._weights((rows, width), width)

    def positions(self, x, length, width):
        return self._weights((length, width), width)

    def attention(self, x, width, heads, key_heads, bias, **_):
        self.dense(x, width, width + 2 * key_heads * (width // heads), bias)
        return self.dense(x, width, width, bias)

    def recurrent(self, x, kind, inputs, units):
        gates = {"lstm": 4, "gru": 3}[kind] * units
        self.dense(x, inputs, gates)
        return self.dense(x, units, gates)

    def __getattr__(self, layer_without_weights):
        return lambda *_, **__: 0


@dataclass(frozen=True, kw_only=True)
class Network(Workload):
    """A workload that is written in these layers."""

    def __str__(self):
        common = {field.name for field in fields(Workload)} - {"batch"}
        own = (f"{key} {value}" for key, value in vars(self).items() if key not in common)
        return f"{type(self).__name__}: {', '.join(own)}"

    @abc.abstractmethod
    def data(self, random):
        """The features and the labels."""

    @abc.abstractmethod
    def loss(self, layers, features, labels):
        """The mean loss of a batch."""

    def arrays(self, random):
        self.loss(initial := InitialValues(random), 0, 0)
        return *self.data(random), initial.parameters

    def numflow(self, parameters, features, labels):
        from workloads.layers.in_numflow import Layers

        return self.loss(Layers(parameters, self.dropout), features, labels)

    def pytorch_layout(self, parameters):
        """Kernels have their channels last, and their axes in PyTorch's order."""
        return [
            p.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2) if p.ndim == 4 else p
            for p in parameters
        ]

    def pytorch(self, parameters, features, labels, compiled):
        from workloads.layers.in_pytorch import Layers

        return self.loss(Layers(parameters, self.dropout), features, labels)

    def jax(self, parameters, features, labels, key=None):
        from workloads.layers.in_jax import Layers

        return self.loss(Layers(parameters, self.dropout, key), features, labels)
