"""What hooks cost on the tiny MLP, and a hook on every step beside TensorFlow's MonitoredSession.

Contestants are timed in shuffled rounds, and a ratio is the median of the ratios within a round.
"""

import argparse
import contextlib
import itertools
import logging
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from workloads import B1, B2, BATCHES, EPS, RATE, SHUFFLE_SEED, read_inputs, write_inputs
from workloads.mlp import WORKLOADS

import numflow as nf

TINY = WORKLOADS["tiny"]
MAX_IDLE_COST, MIN_SPEED_UP, LOSS_TOLERANCE = 0.03, 8, 1e-3
MAX_PERIODS_COST = 2
MAX_GUARD_COST = 0.05
MAX_AVERAGING_COST = 0.15


class LossFetcher(nf.hooks.Hook):
    def __init__(self):
        self.losses = []

    def before_session_run(self):
        return nf.hooks.SessionRunArgs(self.loss)

    def begin(self, graph):
        self.loss = graph["loss"]

    def after_session_run(self, run_result):
        self.losses.append(run_result.values)


class Recorder(nf.hooks.TriggeredHook):
    def __init__(self, name, trigger):
        super().__init__(trigger)
        self.fetches, self.values = name, {}

    def on_trigger(self, step, elapsed, run_result, session):
        self.values[step] = run_result.values


class ScaledLoss(Recorder):
    """Records a tensor that no other hook fetches."""

    def __init__(self, factor, every):
        super().__init__(None, nf.hooks.StepHookTrigger(every))
        self.factor = factor

    def begin(self, graph):
        self.fetches = graph["loss"] * self.factor


def numflow(inputs, hooks, per_call=False):
    with nf.Graph() as graph:
        data = nf.data.Dataset((inputs.features, inputs.labels))
        h, labels = data.shuffle(SHUFFLE_SEED).repeat().batch(TINY.batch).next()
        for i, (w, b) in enumerate(zip(*[iter(inputs.parameters)] * 2, strict=True)):
            layer = nf.nn.Dense(len(b), weight_initializer=w, bias_initializer=b)
            h = layer(nf.nn.relu(h) if i else h)
        loss = nf.mean(nf.nn.softmax_cross_entropy(h, labels), name="loss")
        nf.mean(nf.argmax(h, axis=1) == labels, name="accuracy")
        update = nf.optimizers.Adam(RATE, B1, B2, EPS).minimize(loss)
    session = nf.MonitoredSession(graph, hooks, plugins=False)

    def train(steps):
        if not per_call:
            session.loop(update, steps)
        for _ in range(steps if per_call else 0):
            session.run(update)

    return train


def tensorflow(inputs, losses, threads, with_xla):
    import tensorflow.compat.v1 as tf

    class Fetcher(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs(loss)

        def after_run(self, run_context, run_values):
            losses.append(run_values.results)

    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        parameters = [tf.Variable(p) for p in inputs.parameters]
        rows = tf.gather(inputs.batches, step % BATCHES)
        h, labels = tf.gather(inputs.features, rows), tf.gather(inputs.labels, rows)
        with tf.xla.experimental.jit_scope() if with_xla else contextlib.nullcontext():
            for i in range(0, len(parameters), 2):
                h = tf.nn.bias_add((tf.nn.relu(h) if i else h) @ parameters[i], parameters[i + 1])
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=h)
            loss = tf.reduce_mean(each)
            update = tf.train.AdamOptimizer(RATE, B1, B2, EPS).minimize(loss, step)
        config = tf.ConfigProto(
            intra_op_parallelism_threads=1, inter_op_parallelism_threads=threads
        )
        config.use_per_session_threads = threads > 0  # With -1, ops run on the caller's thread.
        session = tf.train.MonitoredSession(
            tf.train.ChiefSessionCreator(config=config), [Fetcher()]
        )

    def train(steps):
        for _ in range(steps):
            session.run(update)

    return train


def race(contestants, steps, rounds):
    """For each contestant, its microseconds per step in each round."""
    times = {name: [] for name in contestants}
    for train in contestants.values():
        train(steps)
    for _ in range(rounds):
        for name in random.sample(list(contestants), len(contestants)):
            start = time.perf_counter()
            contestants[name](steps)
            times[name].append((time.perf_counter() - start) / steps * 1e6)
    for name, own in times.items():
        print(f"  {name:<40}{statistics.median(own):8.1f} µs a step")
    return times


def ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def verdict(is_met):
    return "met" if is_met else "MISSED"


def idle_hooks(inputs, rounds):
    every = nf.hooks.StepHookTrigger(1000)
    five = [
        nf.hooks.LossLogger(every),
        nf.hooks.StepRateLogger(every),
        nf.hooks.TensorLogger({"accuracy": "accuracy"}, every),
        nf.hooks.TensorLogger({"scale": "adam/lr_scale", "bias": "dense_1/bias"}, every),
        nf.hooks.StopOnLossChange(every, relative=0),
    ]
    names = "loss", "accuracy", "adam/lr_scale", "dense/bias", "dense_1/bias"
    sets = {
        "no hooks": [],
        "five hooks that record": [Recorder(name, every) for name in names],
        "five hooks, four of which log to a file": five,
        "NanGuard": [nf.hooks.NanGuard()],
    }
    times = race({name: numflow(inputs, hooks) for name, hooks in sets.items()}, 1000, 20 * rounds)
    for name in list(sets)[1:]:
        cost = ratio(times[name], times["no hooks"]) - 1
        most = MAX_GUARD_COST if name == "NanGuard" else MAX_IDLE_COST
        print(f"The cost of {name}: {cost:.1%} (target under {most:.0%}: {verdict(cost < most)}).")


def many_periods(inputs, rounds):
    for count in 10, 100:
        same, different = f"{count} hooks, every 10 steps", f"{count} hooks, every 10, 11, … steps"
        sets = {
            "no hooks": [],
            same: [ScaledLoss(i + 2, 10) for i in range(count)],
            different: [ScaledLoss(i + 2, 10 + i) for i in range(count)],
        }
        times = race({name: numflow(inputs, hooks) for name, hooks in sets.items()}, 500, rounds)
        for a, b in zip(sets[same], sets[different], strict=True):
            if any(a.values[step] != b.values[step] for step in a.values.keys() & b.values.keys()):
                sys.exit("The hooks saw different values.")
        added = {
            name: [x - plain for x, plain in zip(times[name], times["no hooks"], strict=True)]
            for name in (same, different)
        }
        cost = ratio(times[different], times[same])
        print(
            f"With {count} hooks of different periods, a step takes {cost:.2f}x as long as with "
            f"one (target {MAX_PERIODS_COST}x: {verdict(cost <= MAX_PERIODS_COST)}). The hooks' "
            f"own share is {ratio(added[different], added[same]):.2f}x as large."
        )


def averaged_weights(inputs, rounds):
    sets = {"no hooks": [], "AverageWeights": [nf.hooks.AverageWeights()]}
    times = race({name: numflow(inputs, hooks) for name, hooks in sets.items()}, 1000, 20 * rounds)
    cost = ratio(times["AverageWeights"], times["no hooks"]) - 1
    target = f"target under {MAX_AVERAGING_COST:.0%}: {verdict(cost < MAX_AVERAGING_COST)}"
    print(f"The cost of AverageWeights: {cost:.1%} ({target}).")


def every_step(inputs, rounds):
    contestants, losses = {}, {}
    for name in "numflow loop", "numflow run":
        hook = LossFetcher()
        contestants[name], losses[name] = numflow(inputs, [hook], "run" in name), hook.losses
    for threads, with_xla in itertools.product((-1, 1, os.cpu_count()), (False, True)):
        name = f"TensorFlow inter_op={threads} xla={with_xla}"
        contestants[name] = tensorflow(inputs, losses.setdefault(name, []), threads, with_xla)
    times = race(contestants, 300, rounds)
    checked = {name: own[TINY.checked_steps] for name, own in losses.items()}
    if any(abs(loss / checked["numflow loop"] - 1) > LOSS_TOLERANCE for loss in checked.values()):
        sys.exit(f"The losses differ: {checked}")
    for ours in "numflow loop", "numflow run":
        speed_up = min(ratio(times[name], times[ours]) for name in times if "Tensor" in name)
        print(
            f"With the loss fetched on every step, {ours} is {speed_up:.1f}x as fast as TensorFlow "
            f"(target {MIN_SPEED_UP}x: {verdict(speed_up >= MIN_SPEED_UP)})."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(TINY, path := Path(folder, "tiny.npz"))
        inputs = read_inputs(path)
        logging.getLogger("numflow").addHandler(logging.FileHandler(Path(folder, "log")))
        idle_hooks(inputs, rounds)
        many_periods(inputs, rounds)
        averaged_weights(inputs, rounds)
        every_step(inputs, rounds)


if __name__ == "__main__":
    main()
