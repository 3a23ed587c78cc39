"""Thirty seeded random classifiers, which nobody has tuned for: MLPs and, one in three, CNNs.

random_networks.py continues the numbering.
"""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from workloads.lenet import Lenet
from workloads.mlp import Mlp

COUNT = 30
MOST_FLOP = 2e9  # For each step, to keep the sweep short.


class Convolution(NamedTuple):
    size: int
    filters: int
    stride: int
    is_padded: bool  # By half the size, on each side.
    is_pooled: bool

    @property
    def padding(self):
        return self.size // 2 * self.is_padded

    def output_side(self, side):
        """Before any pooling."""
        return (side + 2 * self.padding - self.size) // self.stride + 1

    def __str__(self):
        notes = "/2" * (self.stride == 2) + " same" * self.is_padded + " pool" * self.is_pooled
        return f"{self.size}x{self.size}:{self.filters}{notes}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape(Mlp):
    """Square images go through the convolutions, if there are any, and then the MLP."""

    dtype: str
    image: tuple[int, ...] = ()
    convolutions: tuple[Convolution, ...] = ()

    def __str__(self):
        front = ["x".join(map(str, self.image)), *self.convolutions] if self.image else []
        layers = ", ".join(map(str, [*front, "-".join(map(str, self.widths))]))
        return f"{layers}, {self.activation}, batch {self.batch}, {self.dtype}"

    def arrays(self, random):
        features, labels, dense = super().arrays(random)
        parameters = []
        if self.image:
            features, channels = random.standard_normal((self.rows, *self.image)), self.image[-1]
            scores = random.standard_normal((math.prod(self.image), self.widths[-1]))
            labels = (features.reshape(self.rows, -1) @ scores).argmax(1).astype(np.int32)
        for size, filters, *_ in self.convolutions:
            weights = random.standard_normal((size, size, channels, filters))
            parameters += [weights * (2 / (size * size * channels)) ** 0.5, np.zeros(filters)]
            channels = filters
        return (
            features.astype(self.dtype),
            labels,
            [p.astype(self.dtype) for p in parameters + dense],
        )

    def _parted(self, parameters):
        """Each convolution with its weights and bias, and the MLP's parameters."""
        cut = 2 * len(self.convolutions)
        own = zip(self.convolutions, parameters[:cut:2], parameters[1:cut:2], strict=True)
        return own, parameters[cut:]

    def numflow(self, parameters, h, labels):
        import numflow as nf

        convolutions, dense = self._parted(parameters)
        for c, w, b in convolutions:
            settings = {"weight_initializer": w, "bias_initializer": b, "dtype": self.dtype}
            h = nf.nn.Conv2D(c.filters, c.size, stride=c.stride, padding=c.padding, **settings)(h)
            h = self.numflow_activation(h)
            h = nf.nn.MaxPool2D(2, dtype=self.dtype)(h) if c.is_pooled else h
        return super().numflow(dense, nf.reshape(h, (-1, self.widths[0])), labels)

    pytorch_layout = Lenet.pytorch_layout

    def pytorch(self, parameters, h, labels, compiled):
        from torch.nn import functional

        convolutions, dense = self._parted(parameters)
        if self.image:
            h = h.permute(0, 3, 1, 2)
            for c, w, b in convolutions:
                h = self.pytorch_activation(functional.conv2d(h, w, b, c.stride, c.padding))
                h = functional.max_pool2d(h, 2) if c.is_pooled else h
            h = h.permute(0, 2, 3, 1).flatten(1)
        return super().pytorch(dense, h, labels, compiled)

    def jax(self, parameters, h, labels):
        from jax import lax

        convolutions, dense = self._parted(parameters)
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        for c, w, b in convolutions:
            strides, padding = [c.stride] * 2, [(c.padding, c.padding)] * 2
            h = lax.conv_general_dilated(h, w, strides, padding, dimension_numbers=axes)
            h = self.jax_activation(h + b)
            h = (
                lax.reduce_window(h, -np.inf, lax.max, window, window, "VALID")
                if c.is_pooled
                else h
            )
        return super().jax(dense, h.reshape(len(h), -1), labels)


def choosers(seed):
    """Two functions that draw: an integer `between` two others, and a `chance`."""
    generator = random.Random(seed)

    def between(low, high):
        """Even on a logarithmic scale. Only `random` is the same in every version of Python."""
        return int(low * ((high + 1) / low) ** generator.random())

    def chance(probability):
        return generator.random() < probability

    return between, chance


def draw(number):
    between, chance = choosers(number)
    is_cnn = number % 3 == 2
    batch = {0: 1, 1: 1024, 2: 1, 5: 1024}.get(number) or between(2, 1024)
    while True:
        image, convolutions, products, first = (), [], 0, between(4, 1000)
        if is_cnn:
            image = side, _, channels = (*[between(8, 40)] * 2, between(1, 4))
            for _ in range(between(1, 3)):
                size = 5 if chance(0.3) else 3 if chance(0.85) else 1
                layer = Convolution(size, between(4, 64), 1 + chance(0.25), chance(0.5), False)
                if (side := layer.output_side(side)) < 1:
                    break
                products += side**2 * size**2 * channels * layer.filters
                convolutions.append(layer._replace(is_pooled=side >= 4 and chance(0.6)))
                side, channels = side // (1 + convolutions[-1].is_pooled), layer.filters
            first = side**2 * channels
        hidden = [between(8, 1000) for _ in range(between(1, 3 if is_cnn else 5) - is_cnn)]
        widths = first, *hidden, between(2, 100)
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        flop = 6 * batch * (products + weights)
        if (not is_cnn or side >= 1) and flop <= MOST_FLOP:
            break
    seconds = 5e-6 + flop / 40e9 + weights * 1e-9  # Only to size the chunk.
    return Shape(
        widths,
        rows=-(-2048 // batch) * batch,  # The peers are given only whole batches.
        activation="tanh" if chance(0.3) else "relu",
        dtype="float64" if number % 4 == 3 else "float32",
        image=image,
        convolutions=tuple(convolutions),
        batch=batch,
        chunk=min(max(round(0.02 / seconds), 3), 500),
        checked_steps=3,
    )


WORKLOADS = {f"shape{number:02}": draw(number) for number in range(COUNT)}
