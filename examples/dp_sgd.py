"""Differentially private SGD on scikit-learn's digits: `python examples/dp_sgd.py [SEED]`.

Each step samples every training row with the probability RATE, clips each row's gradient, and adds
Gaussian noise to their sum. The printed (epsilon, delta) bounds what the trained weights reveal
about adding or removing one training row, if the number of rows is public.

The bound is for exact arithmetic and secret, truly random draws. numflow's generator is not
cryptographic, its noise is floating-point, and anyone who knows the seed, which checkpoints hold,
can reproduce the noise. The bound also leaves out the choice of the settings, which were tuned on
this data, and the held-out rows. So this shows the method, and is not fit to protect real data.
"""

import math
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numflow as nf

RATE, CLIP, NOISE, STEPS, DELTA = 0.2, 1.0, 4.0, 200, 1e-5

images, labels = load_digits(return_X_y=True)
images = np.float32(images / 8 - 0.5)  # A fixed scale, since one fitted to the data would leak.
train_images, test_images, train_labels, test_labels = train_test_split(
    images, labels, test_size=0.2, random_state=0
)


def loss(weights, image, label):
    return nf.nn.softmax_cross_entropy(model.with_weights(weights)(image), label)


def clipped_gradient(image, label):
    """One row's gradient with a norm of at most CLIP, or zeros if the row is not sampled."""
    slopes = nf.grad(loss)(model.variables, image, label)
    norm = nf.sqrt(sum(nf.sum(nf.square(slope)) for slope in slopes))
    scale = nf.where(nf.random.uniform([]) < RATE, CLIP / nf.maximum(norm, CLIP), 0)
    return [slope * scale for slope in slopes]


def epsilon(order):
    """The epsilon that follows from the Rényi divergence of all steps, at an integer order."""
    terms = [
        math.log(math.comb(order, k) * RATE**k * (1 - RATE) ** (order - k))
        + (k * k - k) / (2 * NOISE**2)
        for k in range(order + 1)
    ]
    return (STEPS * np.logaddexp.reduce(terms) - math.log(DELTA)) / (order - 1)


with nf.Graph(seed=int(sys.argv[1]) if sys.argv[1:] else None) as graph:
    model = nf.nn.Sequential(nf.nn.Dense(32), nf.nn.tanh, nf.nn.Dense(10))
    predicted = nf.argmax(model(test_images), 1)
    clipped = nf.vmap(clipped_gradient)(nf.constant(train_images), nf.constant(train_labels))
    noisy = [nf.sum(g, 0) + nf.random.normal(g.shape[1:], scale=NOISE * CLIP) for g in clipped]
    means = [total / (RATE * len(train_images)) for total in noisy]
    train = nf.optimizers.SGD(0.7).apply_gradients(zip(means, model.variables, strict=True))

with nf.Session(graph) as session:
    session.loop(train, steps=STEPS)
    print(f"Held-out accuracy: {(session.run(predicted) == test_labels).mean():.2%}")
print(f"Epsilon: {min(map(epsilon, range(2, 64))):.2f}, for a delta of {DELTA}")
