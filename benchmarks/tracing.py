"""Whether a trace is truthful, and what tracing costs: the mnist MLP on one thread.

Contestants are timed in shuffled rounds, and a ratio is the median of the ratios within a round.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from workloads import B1, B2, EPS, RATE, SHUFFLE_SEED, read_inputs, write_inputs
from workloads.mlp import WORKLOADS

import numflow as nf

MNIST = WORKLOADS["mnist"]
MAX_ERROR, TRACES = 0.10, 10


def build(inputs):
    with nf.Graph() as graph:
        data = nf.data.Dataset((inputs.features, inputs.labels))
        h, labels = data.shuffle(SHUFFLE_SEED).repeat().batch(MNIST.batch).next()
        for i, (w, b) in enumerate(zip(*[iter(inputs.parameters)] * 2, strict=True)):
            layer = nf.nn.Dense(len(b), weight_initializer=w, bias_initializer=b)
            h = layer(nf.nn.relu(h) if i else h)
        loss = nf.mean(nf.nn.softmax_cross_entropy(h, labels))
        return graph, nf.optimizers.Adam(RATE, B1, B2, EPS).minimize(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=51)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(MNIST, path := Path(folder, "mnist.npz"))
        graph, update = build(read_inputs(path))
        idle = nf.hooks.Profiler(folder, nf.hooks.StepHookTrigger(10**9))
        profiled = nf.MonitoredSession(graph, [idle], plugins=False, threads=1)
    session = nf.MonitoredSession(graph, plugins=False, threads=1)
    options, metadata = nf.RunOptions(trace_level="FULL_TRACE"), nf.RunMetadata()

    def untraced(session):
        session.loop(update, 1)  # Brings its weights into the cache.
        start = time.perf_counter()
        session.loop(update, MNIST.chunk)
        return (time.perf_counter() - start) / MNIST.chunk * 1e6

    def traced():
        session.loop(update, 1)
        start = time.perf_counter()
        session.run(update, options=options, run_metadata=metadata)
        return (time.perf_counter() - start) * 1e6

    def kernels():
        traced()
        return sum(x.all_end_rel_nanos for x in metadata.step_stats.dev_stats[0].node_stats) / 1e3

    contestants = {
        "untraced step": lambda: untraced(session),
        "with an idle Profiler": lambda: untraced(profiled),
        "sum of traced kernels": lambda: statistics.mean(kernels() for _ in range(TRACES)),
        "traced run, in all": traced,
    }
    times = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name in random.sample(list(contestants), len(contestants)):
            times[name].append(contestants[name]())
    for name, own in times.items():
        print(f"  {name:<25}{statistics.median(own[1:]):8.0f} µs")

    def excess(name):
        pairs = zip(times[name][1:], times["untraced step"][1:], strict=True)
        return statistics.median(a / b for a, b in pairs) - 1

    error = excess("sum of traced kernels")
    target = f"target within {MAX_ERROR:.0%}: {'met' if abs(error) < MAX_ERROR else 'MISSED'}"
    print(f"Kernel times add up to the untraced step {error:+.1%} ({target}).")
    print(f"An idle Profiler costs {excess('with an idle Profiler'):+.1%}.")


if __name__ == "__main__":
    main()
