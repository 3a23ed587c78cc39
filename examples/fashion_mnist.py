"""Trains a 784-256-128-10 MLP on Fashion-MNIST (Xiao, Rasul and Vollgraf; Zalando Research).

The argument is the folder of its four IDX files. The default is where Debian's package
dataset-fashion-mnist puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import numflow as nf

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")


def read(name, header_bytes):
    content = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)


images, test_images = (read(f"{p}-images-idx3", 16).reshape(-1, 784) for p in ("train", "t10k"))
labels, test_labels = (read(f"{p}-labels-idx1", 8) for p in ("train", "t10k"))
data = nf.data.Dataset((images, labels)).shuffle().repeat(15).batch(128)
steps = 15 * data.steps_per_epoch

with nf.Graph(seed=0) as graph:
    x, y = data.next()
    model = nf.nn.Sequential(
        nf.nn.Dense(256), nf.nn.relu, nf.nn.Dense(128), nf.nn.relu, nf.nn.Dense(10)
    )
    logits = model(x / 255)
    loss = nf.mean(nf.nn.softmax_cross_entropy(logits, y))
    train = nf.optimizers.Adam(lambda step: 2e-3 * (1 - step / steps)).minimize(loss)

logger = nf.hooks.TensorLogger({"loss": loss}, nf.hooks.StepHookTrigger(data.steps_per_epoch))
with nf.MonitoredSession(graph, hooks=[logger]) as session:
    session.loop(train)
    predicted = session.run(logits, {x: test_images}).argmax(1)

print(f"Held-out accuracy: {(predicted == test_labels).mean():.2%}")
