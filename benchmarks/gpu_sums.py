"""The bandwidth of a dense accumulator's kernels on a GPU, against a copy within its memory.

Gradients and results are host arrays, so a whole `apply_grad` or `take_grad` also crosses the bus.
Those are timed too, by the bytes of the array.
"""

import argparse
import random
import statistics
import time

import numpy as np
from rich.console import Console
from rich.table import Table

import numflow as nf
from numflow.backends.cuda.driver import Queue, gpu
from numflow.backends.cuda.running_sums import dense_launch

TARGET = 0.9
COPY = "copy on the device"


def measure(size, rounds, repeats):
    """For each contestant, its GB/s in each round."""
    gradient = np.random.default_rng(0).standard_normal(size, np.float32)
    queue, accumulator = Queue(gpu(0)), nf.Accumulator("float32", device="cuda")
    total, out = buffers = [queue.gpu.allocate(gradient.nbytes, str) for _ in range(2)]
    arguments = gradient.dtype, size, out.value, total.value, 0.75
    add, divide = dense_launch("add", *arguments, False), dense_launch("average", *arguments)

    def apply_and_take():
        accumulator.apply_grad(gradient, weight=0.75)
        accumulator.take_grad(1)

    contestants = {  # The work, and how many arrays it reads or writes.
        COPY: (lambda: queue.copy(out.value, total.value, gradient.nbytes), 2, repeats),
        "add": (lambda: queue.launch(add), 3, repeats),
        "average with reset": (lambda: queue.launch(divide), 2, repeats),
        "apply_grad and take_grad, from and to the host": (apply_and_take, 2, 1),
    }
    for buffer in buffers:
        queue.upload(buffer.value, gradient)
    rates = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name in random.sample(list(contestants), len(contestants)):
            work, arrays, count = contestants[name]
            start = time.perf_counter()
            for _ in range(count):
                work()
            queue.wait()
            rates[name].append(
                count * arrays * gradient.nbytes / (time.perf_counter() - start) / 1e9
            )
    return {name: found[1:] for name, found in rates.items()}  # The first round compiles.


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=2**27)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--repeats", type=int, default=50)
    options = parser.parse_args(arguments)
    rates = measure(options.elements, options.rounds, options.repeats)
    table = Table(f"{options.elements:,} float32", "GB/s", "of a copy", "target")
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(found, rates[COPY], strict=True))
        verdict = f"{TARGET:.0%}, {'met' if ratio >= TARGET else 'MISSED'}"
        has_target = name in ("add", "average with reset")
        table.add_row(
            name, f"{statistics.median(found):,.1f}", f"{ratio:.0%}", verdict * has_target
        )
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
