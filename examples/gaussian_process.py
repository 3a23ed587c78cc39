"""Fits a Gaussian process by its marginal likelihood, and predicts with error bars.

The made-up data has three inputs, of which the last does not matter, and noise of size 0.1.
"""

import numpy as np

import numflow as nf
from numflow import linalg


def sample(rows, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (rows, 3))
    return x, np.sin(3 * x[:, 0]) + x[:, 1] ** 2 / 2 + 0.1 * random.standard_normal(rows)


(x, y), (test_x, test_y) = sample(300, seed=0), sample(1000, seed=1)

with nf.Graph(dtype="float64") as graph:
    lengths = nf.exp(nf.Variable(np.zeros(3), "log_lengths"))
    signal, noise = (nf.exp(nf.Variable(0.0, name)) for name in ("log_signal", "log_noise"))

    def covariance(a, b):
        return signal**2 * nf.exp(-nf.sum(nf.square((a[:, None] - b) / lengths), -1) / 2)

    factor = linalg.cholesky(covariance(x, x) + noise**2 * nf.eye(len(x)))
    whitened = linalg.solve_triangular(factor, y, lower=True)
    loss = nf.mean(whitened**2 / 2 + nf.log(linalg.diagonal(factor)))
    train = nf.optimizers.Adam(0.1).minimize(loss)

    new_x = nf.placeholder("float64", [None, 3])
    weights = linalg.solve_triangular(factor, covariance(x, new_x), lower=True)
    mean = whitened @ weights
    spread = nf.sqrt(signal**2 + noise**2 - nf.sum(weights**2, 0))

with nf.Session(graph) as session:
    session.loop(train, 200)
    predicted, sigma = session.run([mean, spread], {new_x: test_x})
    print("Length scales: {:.2f} {:.2f} {:.2f}".format(*session.run(lengths)))
    print(f"Noise: {session.run(noise):.3f}")

print(f"Test error: {np.sqrt(np.mean((predicted - test_y) ** 2)):.3f}")
print(f"Within the 95% interval: {np.mean(abs(predicted - test_y) < 1.96 * sigma):.1%}")
