"""LeNet on 28x28: two 5x5 convolutions with ReLU and max pooling, then three dense layers."""

import math

import numpy as np

from workloads import ROWS, STEP, Workload

SHAPES = (5, 5, 1, 6), (5, 5, 6, 16), (256, 120), (120, 84), (84, 10)


def layers(parameters):
    """The (weights, bias) of the convolutions, and those of the dense layers."""
    pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
    return pairs[:2], pairs[2:]


class Lenet(Workload):
    def arrays(self, random):
        images = random.standard_normal((ROWS, 28, 28, 1), np.float32)
        scores = images.reshape(ROWS, -1) @ random.standard_normal((784, 10))
        parameters = []
        for shape in SHAPES:
            scale = (2 / math.prod(shape[:-1])) ** 0.5
            weights = random.standard_normal(shape, np.float32) * scale
            parameters += [weights, np.zeros(shape[-1], np.float32)]
        return images, scores.argmax(1).astype(np.int32), parameters

    def numflow(self, parameters, h, labels):
        import numflow as nf

        convolutions, dense = layers(parameters)
        for w, b in convolutions:
            h = nf.nn.Conv2D(len(b), 5, weight_initializer=w, bias_initializer=b)(h)
            h = nf.nn.MaxPool2D(2)(nf.nn.relu(h))
        h = nf.nn.Flatten()(h)
        for i, (w, b) in enumerate(dense):
            layer = nf.nn.Dense(len(b), weight_initializer=w, bias_initializer=b)
            h = layer(nf.nn.relu(h) if i else h)
        return nf.mean(nf.nn.softmax_cross_entropy(h, labels))

    def pytorch_layout(self, parameters):
        """Channels last, with the axes in PyTorch's order."""
        return [
            p.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2) if p.ndim == 4 else p
            for p in parameters
        ]

    def pytorch(self, parameters, h, labels, compiled):
        import torch
        from torch.nn import functional

        convolutions, dense = layers(parameters)
        h = h.permute(
            0, 3, 1, 2
        )  # Channels last in memory, so neither this nor its undoing copies.
        for w, b in convolutions:
            h = functional.max_pool2d(functional.conv2d(h, w, b).relu_(), 2)
        h = h.permute(0, 2, 3, 1).flatten(1)
        for i, (w, b) in enumerate(dense):
            h = torch.addmm(b, h.relu_() if i else h, w)
        return functional.cross_entropy(h, labels)

    def jax(self, parameters, h, labels):
        import jax
        import optax

        convolutions, dense = layers(parameters)
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        for w, b in convolutions:
            h = jax.lax.conv_general_dilated(h, w, (1, 1), "VALID", dimension_numbers=axes)
            h = jax.nn.relu(h + b)
            h = jax.lax.reduce_window(h, -np.inf, jax.lax.max, window, window, "VALID")
        h = h.reshape(len(h), -1)
        for i, (w, b) in enumerate(dense):
            h = (jax.nn.relu(h) if i else h) @ w + b
        return optax.softmax_cross_entropy_with_integer_labels(h, labels).mean()


WORKLOADS = {"lenet": Lenet(batch=128, chunk=10, checked_steps=5, targets={STEP: (1.5, 4)})}
