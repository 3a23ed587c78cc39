"""Times accumulators beside TensorFlow's, their kernels, `Accumulate` and `SyncReplicas`.

Contestants are timed in shuffled rounds, and a ratio is the median of the ratios within a round.
"""

import argparse
import functools
import itertools
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from rich.console import Console
from rich.table import Table
from workloads import RATE
from workloads.mlp import WORKLOADS

import numflow as nf

SIZES = {10**2: 300, 10**4: 200, 10**7: 1}  # Elements, and how many rounds are timed at once.
LARGE = max(SIZES)
APPLIES, EVERY = 4, 4
FRESH = 2**62  # A step that is never stale.
SPEED_UP_TARGETS = {10**2: 5.0, LARGE: 2.0}
WORKER_SECONDS = 0.005
BANDWIDTH_TARGET = 0.8
SETTLE_SECONDS = 0.01  # Lets the last contestant's spinning threads go to sleep.
CORES = len(os.sched_getaffinity(0))


def race(contestants, rounds, repeats=1):
    """Each contestant's seconds a call, in each round. One is a call, or (set-up, call)."""
    times = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, entry in random.sample(list(contestants.items()), len(contestants)):
            prepare, call = entry if isinstance(entry, tuple) else (tuple, entry)
            prepare()
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: seconds[1:] for name, seconds in times.items()}


def paired_ratio(theirs, ours):
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def numflow_round(gradients):
    accumulator = nf.Accumulator("float32", gradients[0].shape)

    def play():
        for gradient in gradients:
            accumulator.apply_grad(gradient, FRESH)
        return accumulator.take_grad(APPLIES)

    return play


def eager_round(tf, gradients):
    """The gradients are tensors already, and the mean stays one."""
    ops = tf.raw_ops
    name = f"eager_{gradients[0].size}"
    handle = ops.ResourceConditionalAccumulator(
        dtype=tf.float32, shape=gradients[0].shape, shared_name=name
    )
    tensors = [tf.constant(gradient) for gradient in gradients]
    step, count = tf.constant(FRESH, tf.int64), tf.constant(APPLIES)

    def play():
        for tensor in tensors:
            ops.ResourceAccumulatorApplyGradient(handle=handle, local_step=step, gradient=tensor)
        return ops.ResourceAccumulatorTakeGradient(
            handle=handle, num_required=count, dtype=tf.float32
        )

    return play


def session_rounds(tf, gradients, threads):
    """The gradients are in the session already, and operations run on the calling thread."""
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    v1 = tf.compat.v1
    with tf.Graph().as_default():
        accumulator = v1.ConditionalAccumulator(tf.float32, gradients[0].shape)
        fed = v1.placeholder(tf.float32, gradients[0].shape)
        held = [v1.Variable(fed, use_resource=False) for _ in gradients]
        applies = [accumulator.apply_grad(variable, FRESH) for variable in held]
        take = accumulator.take_grad(APPLIES)
        config = v1.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1
        )
        session = v1.Session(config=config)
    for variable, gradient in zip(held, gradients, strict=True):
        session.run(variable.initializer, {fed: gradient})
    options = [CallableOptions(target=[op.name]) for op in applies]
    options.append(CallableOptions(fetch=[take.name]))
    ways = {
        "Session.run": [functools.partial(session.run, op) for op in (*applies, take)],
        "make_callable": [session.make_callable(op) for op in (*applies, take)],
        "private callable": [session._make_callable_from_options(option) for option in options],
    }

    def play(calls):
        for call in calls:
            result = call()
        return result

    return {f"{way}, threads={threads}": functools.partial(play, ways[way]) for way in ways}


def against_tensorflow(rounds, console):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "true"  # Or the first session's count holds.
    import tensorflow as tf

    for size, repeats in SIZES.items():
        generator = np.random.default_rng(0)
        gradients = [generator.standard_normal(size, np.float32) for _ in range(APPLIES)]
        peers = {"eager raw ops": eager_round(tf, gradients)}
        for threads in sorted({1, CORES}):
            peers |= session_rounds(tf, gradients, threads)
        ours = numflow_round(gradients)
        for name, play in peers.items():
            if not np.array_equal(np.ravel(play()), ours()):
                sys.exit(f"{name} and numflow have different means of {size} elements.")
        times = race({"numflow": ours} | peers, rounds, repeats)
        ratios = {name: paired_ratio(times[name], times["numflow"]) for name in times}
        table = Table(f"{APPLIES} applies and a take of {size:,}", "µs", "over numflow")
        for name, seconds in times.items():
            table.add_row(name, f"{statistics.median(seconds) * 1e6:,.1f}", f"{ratios[name]:.2f}x")
        console.print(table)
        best = min(ratios[name] for name in peers)
        yield f"TensorFlow's best over numflow, {size:,}", best, SPEED_UP_TARGETS.get(size)


def against_memory(rounds, console):
    """The machine's bandwidth is the best of NumPy's copy and in-place add, on one or all cores.

    Bytes are those read and written by the program: 8 an element to copy or divide, 12 to add.
    """
    source, target = np.ones(LARGE, np.float32), np.ones(LARGE, np.float32)
    accumulator, pool = nf.Accumulator("float32"), ThreadPoolExecutor(CORES)
    apply = functools.partial(accumulator.apply_grad, source, FRESH)
    take = functools.partial(accumulator.take_grad, 1)

    def stream(function, threads):
        first, *rest = zip(*(np.array_split(x, threads) for x in (target, source)), strict=True)
        futures = [pool.submit(function, *part) for part in rest]
        function(*first)
        for future in futures:
            future.result()

    entries = {
        "first apply": (8, (lambda: (apply(), take()), apply)),
        "later apply": (12, (apply, apply)),
        "take": (8, (apply, take)),
    }
    kernels = list(entries)
    streams = {"copy": (8, np.copyto), "add": (12, lambda a, b: np.add(a, b, out=a))}
    for (name, (size, function)), threads in itertools.product(streams.items(), {1, CORES}):
        call = functools.partial(stream, function, threads)
        entries[f"NumPy {name}, threads={threads}"] = size, (call, call)
    times = race({name: entry for name, (_, entry) in entries.items()}, rounds)
    speeds = {name: [entries[name][0] * LARGE / s / 1e9 for s in times[name]] for name in times}
    table = Table(f"{LARGE:,} elements", "GB/s")
    for name, speed in speeds.items():
        table.add_row(name, f"{statistics.median(speed):.1f}")
    console.print(table)
    for name in kernels:
        share = min(paired_ratio(speeds[name], speeds[s]) for s in speeds if s not in kernels)
        yield f"{name} over the machine's bandwidth", share, BANDWIDTH_TARGET


def model(workload, optimizer):
    generator = np.random.default_rng(0)
    features = generator.standard_normal((4096, workload.widths[0]), np.float32)
    labels = generator.integers(workload.widths[-1], size=len(features))
    with nf.Graph(seed=0) as graph:
        x, y = nf.data.Dataset((features, labels)).shuffle().repeat().batch(workload.batch).next()
        for width in workload.widths[1:-1]:
            x = nf.nn.relu(nf.nn.Dense(width)(x))
        logits = nf.nn.Dense(workload.widths[-1])(x)
        train = optimizer.minimize(nf.mean(nf.nn.softmax_cross_entropy(logits, y)))
    return graph, train


def training(workload, optimizer, updates):
    graph, train = model(workload, optimizer)
    return functools.partial(nf.Session(graph).loop, train, updates)


def against_a_plain_step(rounds, console):
    table = Table(f"windows of {EVERY}", "µs a plain step", "µs a micro-batch")
    rules = nf.optimizers.SGD, nf.optimizers.Adam
    for (name, workload), rule in itertools.product(WORKLOADS.items(), rules):
        accumulating = nf.optimizers.Accumulate(rule(RATE), EVERY)
        contestants = {
            "plain": training(workload, rule(RATE), workload.chunk),
            "micro": training(workload, accumulating, workload.chunk // EVERY),
        }
        times, what = race(contestants, rounds), f"{name}, {rule.__name__}"
        medians = (statistics.median(s) / workload.chunk * 1e6 for s in times.values())
        table.add_row(what, *(f"{median:,.1f}" for median in medians))
        yield f"plain step over micro-batch, {what}", paired_ratio(*times.values()), 1.0
    console.print(table)


class Delay(nf.hooks.Hook):
    """Stands for a worker's computing, which five workers cannot all do at once on few cores."""

    def __init__(self, seconds):
        self.seconds = seconds

    def before_session_run(self):
        time.sleep(self.seconds)


def seconds_an_update(needed, slowness, updates=40):
    graph, train = model(
        WORKLOADS["tiny"], nf.optimizers.SyncReplicas(nf.optimizers.Adam(RATE), needed, 5)
    )
    delays = [WORKER_SECONDS * factor for factor in (1, 1, 1, 1, slowness)]
    sessions = [nf.MonitoredSession(graph, [Delay(delay)], threads=1) for delay in delays]
    with ThreadPoolExecutor(len(sessions)) as pool:
        for steps in 2, updates:
            start = time.perf_counter()
            loops = [pool.submit(session.loop, train, steps) for session in sessions]
            loops[0].result()
            seconds = time.perf_counter() - start
            for loop in loops:
                loop.result()
    for session in sessions:
        session.close()
    return seconds / updates


def against_a_straggler(rounds, console):
    teams = {
        "no straggler": (4, 1),
        "a straggler, a backup": (4, 10),
        "a straggler, no backup": (5, 10),
    }
    times = {name: [] for name in teams}
    for _ in range(max(rounds // 3, 1)):
        for name in random.sample(list(teams), len(teams)):
            times[name].append(seconds_an_update(*teams[name]))
    table = Table("5 workers", "ms an update")
    for name, seconds in times.items():
        table.add_row(name, f"{statistics.median(seconds) * 1e3:.2f}")
    console.print(table)
    speed = paired_ratio(times["no straggler"], times["a straggler, a backup"])
    yield "speed with a straggler and a backup over none", speed, round(1 / 1.3, 2)


PARTS = {
    "tensorflow": against_tensorflow,
    "memory": against_memory,
    "step": against_a_plain_step,
    "straggler": against_a_straggler,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=21)
    options, console = parser.parse_args(), Console(width=130)
    summary = Table("measure", "ratio", "target")
    for part in options.parts:
        for what, ratio, target in PARTS[part](options.rounds, console):
            verdict = target and f"{target}x, {'met' if ratio >= target else 'MISSED'}"
            summary.add_row(what, f"{ratio:.2f}x", verdict)
    console.print(summary)


if __name__ == "__main__":
    main()
