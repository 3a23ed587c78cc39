"""Trains the models in workloads/ in numflow, PyTorch and JAX, side by side. Linux only.

Every setting of every library is a live process. They are timed in shuffled rounds, and a ratio is
the median of the ratios within a round, because a machine's speed drifts between rounds.
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from workloads import COLD_START, PER_CALL, STEP, WARM_START, find_workloads, write_inputs

OURS, OURS_PER_CALL = "numflow loop", "numflow per-call"
# Each entrant is reported at the best of its settings and thread counts.
ENTRANTS = {
    OURS: [""],
    OURS_PER_CALL: [""],
    "PyTorch eager": [""],
    "PyTorch compiled": ["", "cpp"],
    "JAX jit": ["", "no-ynnpack"],
    "JAX scan": ["", "no-ynnpack", "unrolled", "unrolled no-ynnpack"],
}
GPU_ENTRANTS = {
    OURS: ["cuda"],
    OURS_PER_CALL: ["cuda"],
    "PyTorch eager": ["cuda"],
    "PyTorch graph": ["cuda"],
    "JAX jit": ["cuda"],
    "JAX scan": ["cuda", "cuda unrolled"],
}
WORKLOADS = find_workloads()
LOSS_TOLERANCE = 1e-4
START_ROUNDS = 3
SETTLE_SECONDS = 0.03  # Lets the last contestant's spinning threads go to sleep.


class Setting(NamedTuple):
    entrant: str
    options: str
    threads: int


class Answer(NamedTuple):
    seconds: float
    loss: float
    peak_kibibytes: float


class Start(NamedTuple):
    cold: float
    warm: float
    peak_kibibytes: float


@contextlib.contextmanager
def contestant(setting, inputs, cache):
    """Yields a function that has the contestant train some steps."""
    family, mode = setting.entrant.split()
    script = Path(__file__).with_name("contestants.py")
    command = [sys.executable, script, inputs, family, str(setting.threads), mode]
    caches = "NUMFLOW_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"
    environment = os.environ | {name: f"{cache}/{name}" for name in caches}
    environment |= {"OMP_NUM_THREADS": str(setting.threads), "OPENBLAS_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*command, *setting.options.split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
        ) as process,
    ):

        def train(steps):
            print(steps, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                errors.seek(0)
                sys.exit(f"{setting} failed:\n{errors.read()}")
            return Answer(*map(float, line.split()))

        yield train


def race(workload, settings, inputs, cache, rounds):
    """For each setting, its checked loss and its microseconds per step in each round."""
    with contextlib.ExitStack() as stack:
        live = {s: stack.enter_context(contestant(s, inputs, cache)) for s in settings}
        losses = {s: train(workload.checked_steps).loss for s, train in live.items()}
        for setting, loss in losses.items():
            if not abs(loss / losses[settings[0]] - 1) < LOSS_TOLERANCE:
                sys.exit(f"{setting} has the loss {loss}, and numflow {losses[settings[0]]}.")
        for train in live.values():
            train(workload.chunk)
        times = {setting: [] for setting in settings}
        for _ in range(rounds):
            for setting in random.sample(settings, len(settings)):
                time.sleep(SETTLE_SECONDS)
                times[setting].append(live[setting](workload.chunk).seconds / workload.chunk * 1e6)
    return losses, times


def start_up(setting, inputs):
    """Seconds from process start to the first step: with an empty cache, then the best warm."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + START_ROUNDS):
            start = time.perf_counter()
            with contestant(setting, inputs, cache) as train:
                answer = train(1)
                seconds.append(time.perf_counter() - start)
    return Start(seconds[0], min(seconds[1:]), answer.peak_kibibytes)


def paired_ratio(theirs, ours):
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def measure(name, entrants, folder, options, console):
    """Prints a workload's table, and returns numflow's ratios to the fastest peer."""
    inputs = folder / f"{name}.npz"
    workload, counts = WORKLOADS[name], sorted({1, len(os.sched_getaffinity(0))})
    if options.device == "cuda":
        workload, counts = dataclasses.replace(workload, chunk=workload.gpu_chunk), counts[-1:]
    write_inputs(workload, inputs)
    settings = [Setting(e, *s) for e in entrants for s in itertools.product(entrants[e], counts)]
    losses, times = race(workload, settings, inputs, folder, options.rounds)
    best = {
        entrant: min(own, key=lambda setting: statistics.median(times[setting]))
        for entrant, own in itertools.groupby(settings, lambda setting: setting.entrant)
    }
    starts = {} if options.no_start else {e: start_up(s, inputs) for e, s in best.items()}

    headings = "best setting", "µs a step", "over numflow", "loss", "cold s", "warm s", "peak MiB"
    table = Table(name, *headings)
    for entrant, setting in best.items():
        start = starts.get(entrant)
        table.add_row(
            entrant,
            f"threads={setting.threads} {setting.options}",
            f"{statistics.median(times[setting]):,.1f}",
            f"{paired_ratio(times[setting], times[best[OURS]]):.2f}x",
            f"{losses[setting]:.6f}",
            *([f"{start.cold:.2f}", f"{start.warm:.2f}"] if start else []),
            *([f"{start.peak_kibibytes / 1024:.0f}"] if start else []),
        )
    console.print(table)

    peers = [setting for setting in settings if not setting.entrant.startswith("numflow")]
    stepwise = [setting for setting in peers if "scan" not in setting.entrant]
    ratios = {}
    for what, ours, rivals in (STEP, OURS, peers), (PER_CALL, OURS_PER_CALL, stepwise):
        if rivals:
            ratios[what] = min(paired_ratio(times[r], times[best[ours]]) for r in rivals)
    if others := [start for entrant, start in starts.items() if not entrant.startswith("numflow")]:
        ratios[WARM_START] = min(s.warm for s in others) / starts[OURS].warm
        ratios[COLD_START] = min(s.cold for s in others) / starts[OURS].cold
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: all with targets"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=["PyTorch", "JAX"], default=["PyTorch", "JAX"]
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-start", action="store_true", help="skip start-up time and memory")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    known = GPU_ENTRANTS if on_gpu else ENTRANTS
    targets = {name: w.gpu_targets if on_gpu else w.targets for name, w in WORKLOADS.items()}
    entrants = {e: known[e] for e in known if e.split()[0] in ("numflow", *options.peers)}
    console = Console(width=130)
    summary = Table("workload", "measure", "fastest peer over numflow", "target")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads or filter(targets.get, targets):
            for what, ratio in measure(name, entrants, Path(folder), options, console).items():
                target = targets[name].get(what)
                verdict = target and f"{target}x, {'met' if ratio >= target else 'MISSED'}"
                summary.add_row(name, what, f"{ratio:.2f}x", verdict)
    console.print(summary)


if __name__ == "__main__":
    main()
