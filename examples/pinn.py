"""Finds a damped oscillator's stiffness from 8 positions, and its motion where there are none."""

import numpy as np

import numflow as nf

DAMPING, STIFFNESS = 1.0, 36.0  # u'' + DAMPING u' + STIFFNESS u = 0


def exact(t):
    return np.exp(-DAMPING * t / 2) * np.cos(np.sqrt(STIFFNESS - DAMPING**2 / 4) * t)


seen, times = np.linspace(0, 0.7, 8)[:, None], np.linspace(0, 2, 201)[:, None]

with nf.Graph(seed=0, dtype="float64") as graph:
    dense = nf.nn.Dense
    model = nf.nn.Sequential(lambda t: 3 * t - 3, dense(32), nf.tanh, dense(32), nf.tanh, dense(1))
    stiffness = nf.exp(nf.Variable(2.0))
    t = nf.constant(np.linspace(0, 2, 128)[:, None])
    u = model(t)
    [velocity] = nf.gradients(u, [t], mode="forward")
    [acceleration] = nf.gradients(velocity, [t], mode="forward")
    physics = nf.mean((acceleration + DAMPING * velocity + stiffness * u) ** 2)
    loss = nf.mean((model(seen) - exact(seen)) ** 2) + 1e-3 * physics
    start = nf.optimizers.Adam(5e-3).minimize(loss)
    finish = nf.optimizers.LBFGS(history=50).minimize(loss)
    error = nf.max(abs(model(times) - exact(times)))

with nf.Session(graph) as session:
    for name, train, steps in ("Adam", start, 5000), ("L-BFGS", finish, 3000):
        session.loop(train, steps)
        print(f"After {steps} steps of {name}")
        print(f"  Stiffness: {session.run(stiffness):.4f} (it is {STIFFNESS:g})")
        print(f"  Largest error up to t = 2: {session.run(error):.6f}")
