"""Trains a diffusion model, a small U-Net, to draw a chosen digit. It needs scikit-learn.

The data is that library's copy of the UCI handwritten digits (Alpaydin and Kaynak), of 8x8 pixels.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import numflow as nf
from numflow import nn

LEVELS, WIDTH, STEPS = 50, 32, 2000


class Block(nn.Layer):
    """Two convolutions beside a shortcut. The noise level and the digit shift the channels."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2D(width, 3, padding="same") for _ in range(2))
        self.shortcut, self.shift, self.norm = nn.Conv2D(width, 1), nn.Dense(width), nn.GroupNorm(4)

    def call(self, x, wish):
        h = self.norm(self.first(x)) + self.shift(wish)[:, None, None]
        return self.shortcut(x) + self.second(nn.silu(h))


class UNet(nn.Layer):
    """Estimates the clean image from a noisy one."""

    def __init__(self):
        super().__init__()
        self.levels, self.digits = nn.Embedding(LEVELS + 1, WIDTH), nn.Embedding(10, WIDTH)
        self.down, self.middle, self.up = Block(WIDTH), Block(2 * WIDTH), Block(WIDTH)
        self.grow, self.last = nn.ConvTranspose2D(WIDTH, 2, stride=2), nn.Conv2D(1, 1)

    def call(self, x, level, digit):
        wish = 20 * (self.levels(level) + self.digits(digit))
        fine = self.down(x, wish)
        coarse = self.middle(nn.AvgPool2D(2)(fine), wish)
        return self.last(self.up(nf.concatenate([self.grow(coarse), fine], -1), wish))


def shares(level):
    """How much of the image and of the noise a level has."""
    angle = nf.reshape(level * (np.pi / 2 / LEVELS), (-1, 1, 1, 1))
    return nf.cos(angle), nf.sin(angle)


digits = load_digits()
images = (digits.images[..., None] / 8 - 1).astype("float32")

with nf.Graph(seed=0) as graph:
    clean, digit = nf.data.Dataset((images, digits.target)).shuffle().repeat().batch(32).next()
    level = nf.random.integers(nf.shape(digit), low=1, high=LEVELS + 1)
    signal, noise = shares(level)
    model = UNet()
    estimate = model(signal * clean + noise * nf.random.normal(nf.shape(clean)), level, digit)
    train = nf.optimizers.Adam(2e-3).minimize(nf.mean(nf.square(estimate - clean)))

    wanted = nf.tile(nf.arange(10), 20)

    def denoise(x, level):
        """One step of DDIM (Song, Meng and Ermon, 2021)."""
        estimate = nf.clip(model(x, nf.broadcast_to(level, wanted.shape), wanted), -1, 1)
        (signal, noise), (next_signal, next_noise) = shares(level), shares(level - 1)
        return next_signal * estimate + next_noise * (x - signal * estimate) / noise, None

    drawn, _ = nf.scan(denoise, nf.random.normal((200, 8, 8, 1)), nf.arange(LEVELS, 0, -1))

average = nf.hooks.AverageWeights(0.99)
with nf.MonitoredSession(graph, hooks=[average]) as session:
    session.loop(train, STEPS)
    with average.applied(session):
        drawn, wanted = session.run([drawn, wanted])

for row in np.hstack(drawn[:10, :, :, 0]):
    print("".join(" .+#"[int(np.clip(2 * pixel + 2, 0, 3))] for pixel in row))
reader = KNeighborsClassifier().fit(images.reshape(-1, 64), digits.target)
print(f"Read as the digit that was asked for: {reader.score(drawn.reshape(-1, 64), wanted):.1%}")
spreads = [
    np.mean([x[y == n].std(0) for n in range(10)])
    for x, y in [(drawn, wanted), (images, digits.target)]
]
print(f"Variety within a digit, against the real ones': {spreads[0] / spreads[1]:.1%}")
