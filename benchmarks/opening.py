"""What it costs to get to a step of the tiny MLP, beside another checkout of numflow.

A trial builds the graph with a new rate and seed, opens a session, makes one step with `loop` and
one with `run`, and closes the session. The kernel cache is warm. Each round starts a new process
for each checkout, and a ratio is the median of the ratios within a round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
MEASURES = "import numflow", "process start to first step", "a graph seen before", "  its building"


def measure(started, trials):
    """The seconds for each of `MEASURES`, and the last loss."""
    import numpy as np

    before = time.perf_counter()
    import numflow as nf

    importing = time.perf_counter() - before
    random = np.random.default_rng(0)
    arrays = random.standard_normal((1024, 64), np.float32), random.integers(0, 10, 1024)
    data = nf.data.Dataset(arrays).shuffle().repeat().batch(32)

    def trial(number):
        before = time.perf_counter()
        with nf.Graph(seed=number) as graph:
            x, y = data.next()
            logits = nf.nn.Dense(10)(nf.nn.relu(nf.nn.Dense(64)(x)))
            loss = nf.mean(nf.nn.softmax_cross_entropy(logits, y))
            update = nf.optimizers.Adam(1e-3 + number * 1e-5).minimize(loss)
        building = time.perf_counter() - before
        with nf.Session(graph, threads=1) as session:
            session.loop(update, 1)
            stepped = time.time() - started
            last = float(session.run(loss, targets=update))
        return stepped, time.perf_counter() - before, building, last

    first, *later = map(trial, range(1 + trials))
    _, whole, building, losses = zip(*later, strict=True)  # Means, so that collections count.
    return [importing, first[0], statistics.mean(whole), statistics.mean(building), losses[-1]]


def in_new_process(root, cache, trials):
    environment = os.environ | {"PYTHONPATH": str(root), "NUMFLOW_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = sys.executable, __file__, "--trials", str(trials), "--started", str(time.time())
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--cache", help="a kernel cache to use in place of a new one")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.started:
        print(json.dumps(measure(options.started, options.trials)))
        return
    roots = [ROOT, *filter(None, [options.against])]
    with tempfile.TemporaryDirectory() as new:
        _, *rounds = (  # The first round compiles.
            [in_new_process(root, options.cache or new, options.trials) for root in roots]
            for _ in range(1 + options.rounds)
        )
    if abs(rounds[0][0][-1] - rounds[0][-1][-1]) > 1e-4:
        sys.exit("The checkouts' losses differ.")
    for i, what in enumerate(MEASURES):
        ours, theirs = ([each[side][i] for each in rounds] for side in (0, -1))
        line = f"{what:28}{statistics.median(ours) * 1e3:8.1f} ms"
        if options.against:
            ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
            line += f", against {statistics.median(theirs) * 1e3:6.1f} ms: {ratio:.2f}x as fast"
        print(line)


if __name__ == "__main__":
    main()
