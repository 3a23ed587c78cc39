"""What a streamed batch adds to a training step, beyond the time of the iterable that makes it.

The same model trains on the same batches from arrays and from a generator, on one thread. The
figures are medians of interleaved rounds, in microseconds of wall-clock time.
"""

import itertools
import time

import numpy as np
from rich.console import Console
from rich.table import Table

import numflow as nf

TARGET = 15  # For the first case, in microseconds.
ROUNDS, ROUND_SECONDS, BATCHES = 7, 0.06, 64
CASES = {
    "32 rows of 16": {},
    "128 rows of 784": {"rows": 128, "width": 784},
    "From float64": {"dtype": "float64"},
    "A slow generator": {"work": 5000},
    "Accumulate(4), finite": {"every": 4},
    "A new shape at each step": {"varies": True},
    "prefetch=2": {"prefetch": 2},
    "One session.run a step": {"singly": True},
}


def trainer(data, every, singly):
    """A function that makes a number of runs on `data`."""
    with nf.Graph(seed=0) as graph:
        x, y = data.repeat(10**9 if every else None).next()
        logits = nf.nn.Sequential(nf.nn.Dense(32), nf.nn.relu, nf.nn.Dense(2))(x)
        optimizer = nf.optimizers.Adam(1e-3)
        optimizer = nf.optimizers.Accumulate(optimizer, every) if every else optimizer
        train = optimizer.minimize(nf.mean(nf.nn.softmax_cross_entropy(logits, y)))
    session = nf.Session(graph, threads=1)
    if singly:
        return lambda runs: [session.run(train) for _ in range(runs)]
    return lambda runs: session.loop(train, runs // (every or 1))


def measure(
    rows=32, width=16, dtype="float32", work=0, every=None, varies=False, singly=False, **options
):
    """The time of a step on arrays, of making one batch, and of a step on the stream."""
    random = np.random.default_rng(0)
    x = random.standard_normal((BATCHES * rows, width)).astype(dtype)
    y = random.integers(0, 2, len(x))

    def batches():
        for number in range(BATCHES):
            sum(range(work))
            part = slice(number * rows, (number + 1) * rows - varies * (number % 2))
            yield x[part], y[part]

    def make(count):
        for _ in itertools.islice(itertools.chain.from_iterable(iter(batches, None)), count):
            pass

    spec = ("float32", (None, width)), ("int64", (None,))
    arrays = nf.data.Dataset((x.astype("float32"), y)).batch(rows)
    stream = nf.data.Dataset.from_iterable(batches, spec, **options)
    jobs = trainer(arrays, every, singly), make, trainer(stream, every, singly)

    def seconds(job, count):
        start = time.perf_counter()
        job(count)
        return (time.perf_counter() - start) / count

    for job in jobs:
        job(4 * BATCHES)
    count = max(int(ROUND_SECONDS / seconds(jobs[-1], 8 * BATCHES)), 8 * BATCHES)
    return np.median([[seconds(job, count) for job in jobs] for _ in range(ROUNDS)], 0) * 1e6


def main():
    table = Table("µs a step", "On arrays", "The generator", "On the stream", "Added")
    added = []
    for name, options in CASES.items():
        on_arrays, making, streamed = times = measure(**options)
        added.append(streamed - on_arrays - making)
        table.add_row(name, *(f"{x:,.1f}" for x in (*times, added[-1])))
    Console(width=130).print(table)
    print(f"Target: under {TARGET} µs added. {'Met' if added[0] < TARGET else 'Missed'}.")


if __name__ == "__main__":
    main()
