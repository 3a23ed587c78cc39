"""Three MLPs with ReLU and softmax cross-entropy."""

import itertools
from dataclasses import dataclass

import numpy as np

from workloads import COLD_START, PER_CALL, ROWS, STEP, WARM_START, Workload


@dataclass(frozen=True)
class Mlp(Workload):
    """The parameters are weights, as (in, out), and biases in turn."""

    widths: tuple[int, ...]
    rows: int = ROWS
    activation: str = "relu"  # Or "tanh".

    def arrays(self, random):
        width, classes = self.widths[0], self.widths[-1]
        features = random.standard_normal((self.rows, width), np.float32)
        labels = (features @ random.standard_normal((width, classes))).argmax(1).astype(np.int32)
        parameters = []
        for before, after in itertools.pairwise(self.widths):
            weights = random.standard_normal((before, after), np.float32) * (2 / before) ** 0.5
            parameters += [weights, np.zeros(after, np.float32)]
        return features, labels, parameters

    def numflow(self, parameters, h, labels):
        import numflow as nf

        for i, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            layer = nf.nn.Dense(len(b), weight_initializer=w, bias_initializer=b, dtype=w.dtype)
            h = layer(self.numflow_activation(h) if i else h)
        return nf.mean(nf.nn.softmax_cross_entropy(h, labels))

    def pytorch(self, parameters, h, labels, compiled):
        import torch

        for i in range(0, len(parameters), 2):
            h = torch.addmm(
                parameters[i + 1], self.pytorch_activation(h) if i else h, parameters[i]
            )
        return torch.nn.functional.cross_entropy(h, labels)

    def jax(self, parameters, h, labels):
        import optax

        for i in range(0, len(parameters), 2):
            h = (self.jax_activation(h) if i else h) @ parameters[i] + parameters[i + 1]
        return optax.softmax_cross_entropy_with_integer_labels(h, labels).mean()

    def numflow_activation(self, h):
        import numflow as nf

        return nf.nn.relu(h) if self.activation == "relu" else nf.tanh(h)

    def pytorch_activation(self, h):
        return h.relu_() if self.activation == "relu" else h.tanh_()

    def jax_activation(self, h):
        import jax

        return getattr(jax.nn, self.activation)(h)


WORKLOADS = {
    "tiny": Mlp(
        (64, 64, 10),
        batch=32,
        chunk=1000,
        checked_steps=100,
        targets={STEP: (1.8, 3), PER_CALL: (3, 7)},
        gpu_chunk=2048,
        gpu_targets={STEP: (1.5, 3)},
    ),
    "mnist": Mlp(
        (784, 256, 128, 10),
        batch=128,
        chunk=40,
        checked_steps=10,
        targets={STEP: (1.1, 1.5), WARM_START: (1.5, 5), COLD_START: (1, 1.5)},
        gpu_chunk=512,
        gpu_targets={STEP: (0.75, 1.5)},
    ),
    "wide": Mlp(
        (1024, 1024, 1024, 10),
        batch=512,
        chunk=4,
        checked_steps=2,
        targets={STEP: (1, 1.3)},
        gpu_targets={STEP: (1, 1.15)},
    ),
}
