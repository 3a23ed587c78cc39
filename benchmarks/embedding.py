"""The time of a step on an embedding, by the rows that it has and the rows that it touches.

One thread; the figures are the least processor time of several interleaved rounds.
"""

import time

import numpy as np
from rich.console import Console
from rich.table import Table

import numflow as nf
from numflow.optimizers import SGD, Accumulate, Adam

WIDTH, ROUNDS, RUNS = 32, 5, 64
OPTIMIZERS = {
    "SGD": lambda: SGD(0.1),
    "Adam": lambda: Adam(1e-3),
    "Accumulate(Adam, 4)": lambda: Accumulate(Adam(1e-3), 4),
}
# Rows, rows in a batch, and whether the updates are sparse.
CASES = (10**4, 256, True), (10**6, 256, True), (10**6, 4096, True), (10**6, 256, False)


def trainer(optimizer, rows, batch, sparse):
    """A function that makes some runs, and gives the microseconds of each."""
    with nf.Graph(seed=0) as graph:
        ids = np.random.default_rng(0).integers(0, rows, 2**20)
        table = nf.nn.Embedding(rows, WIDTH, sparse=sparse)
        found = table(nf.data.Dataset(ids).repeat().batch(batch).next())
        train = optimizer.minimize(nf.mean(nf.square(found - 1)))
    session = nf.Session(graph, threads=1)
    runs = RUNS if sparse else 4

    def measure():
        start = time.process_time()
        session.loop(train, runs // 4 if isinstance(optimizer, Accumulate) else runs)
        return (time.process_time() - start) / runs * 1e6

    return measure


def main():
    headings = (f"{n:,} of {rows:,}{'' if sparse else ', dense'}" for rows, n, sparse in CASES)
    table = Table("µs a run", *headings)
    for name, make in OPTIMIZERS.items():
        trainers = [trainer(make(), *case) for case in CASES]
        rounds = [[measure() for measure in trainers] for _ in range(ROUNDS)]
        table.add_row(name, *(f"{least:,.0f}" for least in np.min(rounds, 0)))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
