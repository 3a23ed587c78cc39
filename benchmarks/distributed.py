"""Steps of the wide MLP on Ray, against PyTorch's DistributedDataParallel on gloo.

Each side has four worker processes of one thread, and they take turns. numflow's times include
fetching the state for the hook that ends each turn.
It all runs in a network namespace with no way out, because Ray probes cloud metadata addresses.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
import timeit

import numpy as np
from workloads import B1, B2, EPS, RATE
from workloads.mlp import WORKLOADS

WIDE, WORKERS, SLOWDOWN = WORKLOADS["wide"], 4, 10
TURN, SLOW_TURN = 20, 3  # Steps timed at once; fewer where each waits for the straggler.
CHECKED_STEPS = 2


def isolate():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        unshare = ["unshare", "-n", *["-r"] * bool(os.geteuid())]
        shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*unshare, *shell, sys.executable, *sys.argv])


def pytorch_worker(rank, batch, store, pipe):
    import torch

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=WORKERS, rank=rank)
    features, labels, parameters = WIDE.arrays(np.random.default_rng(0))
    features, labels = (torch.tensor(x[rank::WORKERS]) for x in (features, labels.astype(np.int64)))
    batches = itertools.cycle(zip(features.split(batch), labels.split(batch), strict=True))

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.tensor, parameters))

        def forward(self, x, y):
            return WIDE.pytorch(self.weights, x, y, compiled=False)

    model = torch.nn.parallel.DistributedDataParallel(
        Loss(), gradient_as_bucket_view=True, static_graph=True
    )
    adam = torch.optim.Adam(model.parameters(), RATE, (B1, B2), EPS, fused=True)
    for steps, delay in iter(pipe.recv, None):
        torch.distributed.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            time.sleep(delay * (rank == 0))
            adam.zero_grad()
            model(*next(batches)).backward()
            adam.step()
        pipe.send(
            ((time.perf_counter() - start) / steps, model.module.weights[-2].detach().numpy())
        )
    torch.distributed.destroy_process_group()


@contextlib.contextmanager
def pytorch(batch):
    """Gives a function that runs steps, and returns one's time and the last layer's weights."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(WORKERS)]

    def run(steps, delay):
        for ours, _ in pipes:
            ours.send((steps, delay))
        times, weights = zip(*(ours.recv() for ours, _ in pipes), strict=True)
        return max(times), weights[0]

    with tempfile.TemporaryDirectory() as folder:
        workers = [
            context.Process(
                target=pytorch_worker, args=(rank, batch, f"{folder}/store", theirs), daemon=True
            )
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for worker, (_, theirs) in zip(workers, pipes, strict=True):
            worker.start()
            theirs.close()
        yield run
        for worker, (ours, _) in zip(workers, pipes, strict=True):
            ours.send(None)
            worker.join()


def build_loss(arrays, batch, index, workers):
    import numflow as nf

    features, labels, parameters = arrays
    with nf.Graph(seed=0):
        data = nf.data.Dataset((features, labels)).shard(index, workers).repeat().batch(batch)
        return WIDE.numflow(parameters, *data.next())


def build(*arguments):
    import numflow as nf

    with (loss := build_loss(*arguments)).graph:
        return nf.optimizers.Adam(RATE, B1, B2, EPS).minimize(loss)


def race(model, peer, rounds, delay):
    """For each round: numflow's step time, PyTorch's, and the chief's CPU time in a step."""
    import numflow as nf

    class Straggle(nf.hooks.Hook):
        def before_session_run(self):
            time.sleep(delay)

    class Check(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            ours = session.get([x for x in session.graph.variables if x.trainable][-2])
            apart = np.abs(ours - peer(CHECKED_STEPS, 0)[1]).mean()
            assert apart < RATE / 100, f"The two sides' weights are {apart} apart."

        def next_due(self, step):
            return CHECKED_STEPS if step < CHECKED_STEPS else None

    class Turns(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            now = np.array([time.perf_counter(), time.thread_time()])
            theirs, _ = peer(SLOW_TURN if delay else TURN, delay)
            if elapsed:  # The first turn warms both up.
                ours, chief = (now - self.start) / TURN
                times.append((ours, theirs, chief))
            self.start = np.array([time.perf_counter(), time.thread_time()])

    times, trigger = [], nf.hooks.StepHookTrigger(TURN)
    hooks = [Turns(trigger), nf.hooks.StopAtStep((rounds + 1) * TURN)]
    nf.distributed.train(
        model,
        WORKERS,
        backup_workers=int(delay > 0),
        hooks=hooks if delay else [Check(trigger, False), *hooks],
        worker_hooks=(lambda index: [Straggle()] * (index == 0)) if delay else None,
        plugins=False,
    ).close()
    return times


def gradient_seconds(loss):
    """The time of one worker's forward and backward pass, on one thread."""
    import numflow as nf

    with loss.graph:
        gradients = nf.gradients(loss, [x for x in loss.graph.variables if x.trainable])
    with nf.Session(loss.graph, threads=1) as session:
        return statistics.median(timeit.repeat(lambda: session.run(gradients), number=1, repeat=8))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=WIDE.batch, help="each worker's")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    isolate()
    arrays = WIDE.arrays(np.random.default_rng(0))
    model = functools.partial(build, arrays, options.batch)
    compute = gradient_seconds(build_loss(arrays, options.batch, 0, WORKERS))
    delay = (SLOWDOWN - 1) * compute
    with pytorch(options.batch) as peer:
        even, slow = (race(model, peer, options.rounds, x) for x in (0, delay))
    print("| Case | numflow, ms | PyTorch, ms | PyTorch's time over ours | Target |")
    print("|---|---|---|---|---|")
    for case, times, target in ("No straggler", even, 1 / 1.5), ("One straggler", slow, 3):
        ours, theirs, _ = 1e3 * np.median(times, axis=0)
        ratio = statistics.median(theirs / ours for ours, theirs, _ in times)
        verdict = f"{target:.2f}x: {'met' if ratio >= target else 'MISSED'}"
        print(f"| {case} | {ours:.0f} | {theirs:.0f} | {ratio:.2f}x | {verdict} |")
    call = statistics.median(chief for *_, chief in even) / (2 * WORKERS + 1)
    print(
        f"\nCosts in ms: gradients {1e3 * compute:.1f}, a call by the chief {1e3 * call:.2f}. "
        f"The straggler sleeps {1e3 * delay:.0f} a step."
    )


if __name__ == "__main__":
    main()
