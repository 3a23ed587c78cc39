"""L-BFGS against SciPy's and PyTorch's: the iterations and the time to reach a given loss.

All run in float64 on one thread, from the same point and with the same history. Times are the
least of several rounds, and leave out compiling.
"""

import time

import numpy as np
import scipy.optimize
import torch
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_limits

import numflow as nf

HISTORY, ROUNDS, MOST = 20, 3, 5000
random = np.random.default_rng(0)
X = random.standard_normal((2000, 100)) * np.geomspace(1, 0.01, 100)
SIGNS = np.sign(X @ random.standard_normal(100) + 0.1 * random.standard_normal(2000))
T = np.linspace(-1, 1, 128)[:, None]


def rosenbrock(xp, w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def logistic(xp, w):
    return xp.log1p(xp.exp(-xp.asarray(SIGNS) * (xp.asarray(X) @ w))).mean() + 1e-6 * (w * w).sum()


def network(xp, w):
    hidden = xp.tanh(xp.asarray(T) * w[:32] + w[32:64])
    hidden = xp.tanh(hidden @ w[96:].reshape(32, 32) / 6)
    return ((hidden @ w[64:96] / 6 - xp.asarray(np.sin(6 * T[:, 0]))) ** 2).mean()


# The first point, and how far above the least loss to stop.
PROBLEMS = {
    rosenbrock: (np.tile([-1.2, 1], 50), 1e-10),
    logistic: (np.zeros(100), 1e-10),
    network: (random.standard_normal(96 + 32 * 32), 1e-5),
}


def with_numflow(f, start):
    """Each contestant makes so many iterations, and gives the loss and its evaluations."""
    with nf.Graph(dtype="float64") as graph:
        loss, optimizer = f(nf, nf.Variable(start)), nf.optimizers.LBFGS(history=HISTORY)
        train = optimizer.minimize(loss)
    session = nf.Session(graph, threads=1)
    first = session.get({v.name: v for v in graph.variables})

    def run(iterations):
        session.set(first)
        session.loop(train, iterations)
        return session.run(loss), iterations + session.get(optimizer.evaluations)

    return run


def with_scipy(f, start):
    """SciPy gets the loss and the gradient from numflow, the fastest source at hand."""
    with nf.Graph(dtype="float64") as graph:
        loss = f(nf, w := nf.placeholder("float64", start.shape))
        both = loss, *nf.gradients(loss, w)
    session = nf.Session(graph, threads=1)

    def run(iterations):
        options = {"maxcor": HISTORY, "maxiter": iterations, "ftol": 0, "gtol": 0}
        found = scipy.optimize.minimize(
            lambda x: session.run(both, {w: x}), start, method="L-BFGS-B", jac=True, options=options
        )
        return found.fun, found.nfev

    return run


def with_pytorch(f, start):
    def run(iterations):
        w = torch.tensor(start, requires_grad=True)
        optimizer = torch.optim.LBFGS([w], 1, iterations, 10**9, 0, 0, HISTORY, "strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := f(torch, w)).backward()
            return loss

        optimizer.step(closure)
        return f(torch, w).item(), optimizer.state[w]["func_evals"]

    return run


def iterations_for(run, goal):
    """The fewest iterations that reach `goal`, within 3%, or else `MOST`."""
    low, high = 1, 64
    while high < MOST and run(high)[0] > goal:
        low, high = high, min(2 * high, MOST)
    while high - low > max(1, 0.03 * high):
        middle = (low + high) // 2
        low, high = (middle, high) if run(middle)[0] > goal else (low, middle)
    return high


def main():
    torch.set_num_threads(1)
    table = Table("Problem", "Contestant", "Iterations", "Evaluations", "Loss", "ms")
    for f, (start, gap) in PROBLEMS.items():
        least = with_scipy(f, start)(MOST)[0] if f is logistic else 0
        for contestant in with_numflow, with_scipy, with_pytorch:
            count, seconds = iterations_for(run := contestant(f, start), least + gap), []
            for _ in range(ROUNDS):
                began = time.process_time()
                loss, evaluations = run(count)
                seconds.append(time.process_time() - began)
            row = count, evaluations, f"{loss - least:.1e}", f"{1000 * min(seconds):.1f}"
            table.add_row(f.__name__, contestant.__name__.removeprefix("with_"), *map(str, row))
    Console().print(table)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
