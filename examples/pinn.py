"""Finds a damped oscillator's stiffness from 8 positions, and its motion where there are none."""

import numpy as np

import numflow as nf

DAMPING, STIFFNESS = 1.0, 36.0  # u'' + DAMPING u' + STIFFNESS u = 0


def exact(t):
    return np.exp(-DAMPING * t / 2) * np.cos(np.sqrt(STIFFNESS - DAMPING**2 / 4) * t)


seen = np.linspace(0, 0.7, 8)[:, None]

with nf.Graph(seed=0) as graph:
    dense = nf.nn.Dense
    model = nf.nn.Sequential(lambda t: 3 * t - 3, dense(32), nf.tanh, dense(32), nf.tanh, dense(1))
    stiffness = nf.exp(nf.Variable(2.0))
    t = nf.random.uniform((128, 1), high=2)
    u = model(t)
    [velocity] = nf.gradients(u, [t], mode="forward")
    [acceleration] = nf.gradients(velocity, [t], mode="forward")
    physics = nf.mean((acceleration + DAMPING * velocity + stiffness * u) ** 2)
    fit = nf.mean((model(seen) - exact(seen).astype("float32")) ** 2)
    rate = 5e-3 * nf.exp(graph.global_step.astype("float32") / -8000)
    train = nf.optimizers.Adam(rate).minimize(fit + 1e-3 * physics)
    times = np.linspace(0, 2, 201)[:, None]
    predicted = model(times)

with nf.Session(graph) as session:
    session.loop(train, 40_000)
    print(f"Stiffness: {session.run(stiffness):.2f} (it is {STIFFNESS:g})")
    print(f"Largest error up to t = 2: {np.abs(session.run(predicted) - exact(times)).max():.4f}")
