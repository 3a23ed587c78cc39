"""Everyday networks for images: a ResNet, a MobileNet and a U-Net."""

from dataclasses import dataclass

import numpy as np

from workloads import LONG_STEPS, STEP
from workloads.layers import Network


@dataclass(frozen=True, kw_only=True)
class Classifier(Network):
    side: int
    classes: int = 10
    # Batch norm leaves some gradients at the level of rounding, and Adam scales them up.
    tolerance: float = 5e-4

    def data(self, random):
        images = random.standard_normal((16 * self.batch, self.side, self.side, 3), np.float32)
        scores = images.mean((1, 2)) @ random.standard_normal((3, self.classes))
        return images, scores.argmax(1).astype(np.int32)


def normalized_conv(layers, x, inputs, outputs, *geometry):
    return layers.batch_norm(layers.conv(x, inputs, outputs, *geometry), outputs)


@dataclass(frozen=True, kw_only=True)
class Resnet(Classifier):
    """Stages of basic blocks. Each later stage halves the image, with a 1x1 shortcut."""

    widths: tuple[int, ...] = (16, 32, 64)
    blocks: int = 3

    def loss(self, layers, images, labels):
        width = self.widths[0]
        h = layers.relu(normalized_conv(layers, layers.images(images), 3, width, 3))
        for stage, new in enumerate(self.widths):
            for block in range(self.blocks):
                stride = 2 if stage and not block else 1
                y = layers.relu(normalized_conv(layers, h, width, new, 3, stride))
                y = normalized_conv(layers, y, new, new, 3)
                shortcut = h if stride == 1 else normalized_conv(layers, h, width, new, 1, stride)
                h, width = layers.relu(y + shortcut), new
        logits = layers.dense(layers.global_pool(h), width, self.classes)
        return layers.cross_entropy(logits, labels)


@dataclass(frozen=True, kw_only=True)
class Mobilenet(Classifier):
    """Inverted residual blocks, each of a width and a stride."""

    blocks: tuple[tuple[int, int], ...] = ((16, 1), (24, 2), (24, 1), (32, 2), (32, 1), (64, 2))
    expansion: int = 4

    def loss(self, layers, images, labels):
        width = self.blocks[0][0]
        h = layers.relu6(normalized_conv(layers, layers.images(images), 3, width, 3))
        for new, stride in self.blocks:
            wide = self.expansion * width
            y = layers.relu6(normalized_conv(layers, h, width, wide, 1))
            y = layers.relu6(normalized_conv(layers, y, wide, wide, 3, stride, wide))
            y = normalized_conv(layers, y, wide, new, 1)
            h, width = y + h if (new, stride) == (width, 1) else y, new
        logits = layers.dense(layers.global_pool(h), width, self.classes)
        return layers.cross_entropy(logits, labels)


@dataclass(frozen=True, kw_only=True)
class Unet(Network):
    """Two convolutions a level on the way down, and two on the way up. It predicts added noise."""

    side: int = 32
    widths: tuple[int, ...] = (32, 64, 128)

    def data(self, random):
        shape = 2, 16 * self.batch, self.side, self.side, 1
        image, noise = random.standard_normal(shape, np.float32)
        return image.cumsum(1) / 4 + noise, noise

    def loss(self, layers, images, noise):
        def block(h, inputs, outputs):
            for width in inputs, outputs:
                h = layers.conv(h, width, outputs, 3, bias=True)
                h = layers.silu(layers.group_norm(h, outputs, groups=8))
            return h

        h, width, skips = layers.images(images), 1, []
        for new in self.widths:
            h, width = block(layers.max_pool(h) if skips else h, width, new), new
            skips.append((h, width))
        for skip, new in skips[-2::-1]:
            h = layers.join(layers.conv_transpose(h, width, new), skip)
            h, width = block(h, 2 * new, new), new
        return layers.squared_error(layers.conv(h, width, 1, 1, bias=True), layers.images(noise))


WORKLOADS = {
    "resnet": Resnet(side=32, batch=64, targets={STEP: (1.25, 2)}, **LONG_STEPS),
    "mobilenet": Mobilenet(side=48, batch=32, targets={STEP: (1.25, 2.5)}, **LONG_STEPS),
    "unet": Unet(batch=16, targets={STEP: (1.25, 2)}, **LONG_STEPS),
}
