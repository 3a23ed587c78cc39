"""Trains a CNN with two convolutions on Fashion-MNIST (Xiao, Rasul and Vollgraf; Zalando Research).

The argument is the folder of its four IDX files. The default is where Debian's package
dataset-fashion-mnist puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import numflow as nf
from numflow import nn

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")


def read(part):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28, 1), labels


def block(filters):
    convolution = nn.Conv2D(filters, 3, padding="same", use_bias=False)
    return nn.Sequential(convolution, nn.MaxPool2D(2), nn.BatchNorm(), nn.relu)


EPOCHS = 2
data = nf.data.Dataset(read("train")).shuffle().repeat(EPOCHS).batch(64)
steps = EPOCHS * data.steps_per_epoch

with nf.Graph(seed=0) as graph:
    x, y = data.next()
    model = nn.Sequential(
        block(16), block(32), nn.Flatten(), nn.Dense(128), nn.BatchNorm(), nn.relu, nn.Dense(10)
    )
    loss = nf.mean(nn.softmax_cross_entropy(model(x / 255, training=True), y))
    train = nf.optimizers.Adam(lambda step: 4e-3 * (1 - step / steps)).minimize(loss)
    predicted = nf.argmax(model(x / 255, training=False), 1)

logger = nf.hooks.TensorLogger({"loss": loss}, nf.hooks.StepHookTrigger(data.steps_per_epoch))
with nf.MonitoredSession(graph, hooks=[logger]) as session:
    session.loop(train)
    images, labels = read("t10k")
    guesses = np.concatenate([session.run(predicted, {x: part}) for part in np.split(images, 50)])

print(f"Held-out accuracy: {(guesses == labels).mean():.2%}")
