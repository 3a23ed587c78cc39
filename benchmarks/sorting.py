"""`sort` and `top_k` against NumPy's, with equal results. The target is a ratio of at most 1.5.

    python benchmarks/sorting.py [WORD ...]

Each time is the best of several calls from Python, with the feed and the result's copy included.
NumPy's `top_k` is `argpartition`, and then a sort of the k. Words select the cases whose
description has them all.
"""

import sys
import time

import numpy as np

import numflow as nf

TARGET = 1.5
SHAPES = (1, 1_000_000), (20, 50_257), (250, 4096), (1000, 1000), (10_000, 100), (60_000, 16)
DTYPES = "float32", "float64", "int32", "int64"
KS = 1, 5, 50, 2000


def numpy_top_k(x, k):
    places = np.argpartition(x, -k)[:, -k:]
    values = np.take_along_axis(x, places, -1)
    order = np.argsort(values)[:, ::-1]
    return np.take_along_axis(values, order, -1), np.take_along_axis(places, order, -1)


def best_times(functions, rounds=7):
    """The least milliseconds of each function. They take turns, so that noise hits all alike."""
    times = np.empty((rounds, len(functions)))
    for turn, i in np.ndindex(times.shape):
        start = time.perf_counter()
        functions[i]()
        times[turn, i] = time.perf_counter() - start
    return 1e3 * times.min(0)


def measure(array, k):
    """The times of NumPy, of one thread, and of the default threads. `k=None` sorts."""
    with nf.Graph() as graph:
        x = nf.placeholder(array.dtype, array.shape)
        fetches = nf.top_k(x, k) if k else [nf.sort(x)]

    def peer():
        return numpy_top_k(array, k) if k else [np.sort(array)]

    with nf.Session(graph, threads=1) as one, nf.Session(graph) as every:
        own = [lambda session=session: session.run(fetches, {x: array}) for session in (one, every)]
        for values, *places in (run() for run in own):
            assert np.array_equal(values, peer()[0])
            assert not k or np.array_equal(np.take_along_axis(array, *places, -1), values)
        return best_times([peer, *own])


def main(words):
    rng, worst = np.random.default_rng(0), 0
    print(f"{'':40}{'NumPy':>10}{'one thread':>19}{'default threads':>19}")
    for shape in SHAPES:
        for dtype in DTYPES:
            array = (rng.standard_normal(shape) * 1e6).astype(dtype)
            for k in None, *(k for k in KS if k <= shape[1]):
                case = f"{f'top_k({k})' if k else 'sort'} {dtype} {shape[0]}x{shape[1]}"
                if all(word in case for word in words):
                    peer, *own = measure(array, k)
                    worst = max(worst, max(own) / peer)
                    cells = "".join(f"{ms:9.2f} ms {ms / peer:5.2f}x" for ms in own)
                    print(f"{case:40}{peer:7.2f} ms{cells}")
    print(f"The worst ratio is {worst:.2f}; the target is {TARGET}.")
    return worst > TARGET


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
