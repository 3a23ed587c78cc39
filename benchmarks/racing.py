"""Timing contestants against each other. Linux only.

Contestants are live processes. They are timed in shuffled rounds, and a ratio is the median of the
ratios within a round, because a machine's speed drifts between rounds.
"""

import argparse
import compileall
import contextlib
import dataclasses
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import results
from workloads import write_inputs

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))
OURS = "numflow loop"
DROPOUT_TOLERANCE = 0.25  # Between losses with different masks.
SETTLE_SECONDS = 0.03  # Lets the last contestant's spinning threads go to sleep.


class Setting(NamedTuple):
    entrant: str  # A library, and a way to use it.
    options: str
    threads: int

    @property
    def family(self):
        return self.entrant.split()[0]

    def __str__(self):
        return f"{self.entrant}, threads={self.threads} {self.options}".strip()


class Answer(NamedTuple):
    seconds: float
    loss: float
    peak_kibibytes: float


class Contestant:
    """A process that can train any workload with `setting`.

    XLA has no reliable setting for its threads, so everyone is limited by affinity. What a peer
    compiles depends on that limit, so each of its thread counts has its own cache.
    """

    def __init__(self, setting, cache, script="contestants.py", cores=None):
        names = "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"
        environment = os.environ | {name: f"{cache}/{name}-{setting.threads}" for name in names}
        environment["NUMFLOW_CACHE_DIR"] = f"{cache}/numflow"
        environment |= {"OMP_NUM_THREADS": str(setting.threads), "OPENBLAS_NUM_THREADS": "1"}
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, HERE / script, setting.family, str(setting.threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=environment,
        )
        os.sched_setaffinity(self._process.pid, cores or CORES[-setting.threads :])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._errors, self._process:
            self._process.kill()

    def ask(self, setting, inputs, steps):
        words = f"{setting.entrant} {setting.options}".split()[1:]
        print(json.dumps([str(inputs), words, steps]), file=self._process.stdin, flush=True)

    def answer(self):
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            sys.exit(f"{self._process.args[2:]} failed:\n{self._errors.read()}")
        return Answer(*map(float, line.split()))

    def train(self, setting, inputs, steps):
        self.ask(setting, inputs, steps)
        return self.answer()


def settings_of(entrants, peers, counts=None):
    return [
        Setting(entrant, options, threads)
        for entrant, choices in entrants.items()
        if entrant.split()[0] in ("numflow", *peers)
        for options in choices
        for threads in counts or sorted({1, len(CORES)})
    ]


@contextlib.contextmanager
def started(settings, cache):
    """A contestant for each setting. Importing is slow, so those that can share a process do."""
    processes, live = {}, {}
    with contextlib.ExitStack() as stack:
        for s in settings:
            apart = s.options if "compiled" in s.entrant else "no-ynnpack" in s.options
            if (key := (s.family, s.threads, apart)) not in processes:
                processes[key] = stack.enter_context(Contestant(s, cache))
            live[s] = processes[key]
        yield live


def all_at_once(live, inputs, steps):
    for setting, contestant in live.items():
        contestant.ask(setting, inputs, steps)
    return {setting: contestant.answer() for setting, contestant in live.items()}


def checked_losses(live, inputs, steps, tolerance):
    """Stops the benchmark unless all agree with the first, which is numflow."""
    losses = {s: answer.loss for s, answer in all_at_once(live, inputs, steps).items()}
    ours = next(iter(losses.values()))
    for setting, loss in losses.items():
        if not abs(loss / ours - 1) < tolerance:
            sys.exit(f"On {inputs.stem}, {setting} has the loss {loss}, and numflow {ours}.")
    return losses


def tolerance_of(workload):
    return DROPOUT_TOLERANCE if workload.dropout else workload.tolerance


def is_stepwise(setting):
    """Whether Python is called for each step."""
    return "scan" not in setting.entrant


def is_tried(setting, workload):
    """Whether `setting` could be a library's best on `workload`."""
    if "rbg" in setting.options and not workload.dropout:
        return False
    is_slower_twin = setting.entrant == "PyTorch compiled" and "cpp" not in setting.options
    is_for_long_steps = setting.threads == len(CORES) and is_stepwise(setting)
    return not workload.is_long or (is_for_long_steps and not is_slower_twin)


def _stands_in(rival, setting):
    """Whether no ratio needs `setting` if `rival` is faster."""
    if "numflow" in (rival.family, setting.family):
        return rival.entrant == setting.entrant
    return is_stepwise(rival) or not is_stepwise(setting)


def race(settings, measure, rounds):
    """For each setting, its time in each round that it ran.

    A setting leaves once another has beaten it in every round by a margin, which shrinks as the
    evidence grows: 3x after one round, 1.5x after two, 1.22x after three. Its times still count.
    """
    times, running = {setting: [] for setting in settings}, list(settings)
    for done in range(1, rounds + 1):
        for setting in random.sample(running, len(running)):
            time.sleep(SETTLE_SECONDS)
            times[setting].append(measure(setting))
        running = [
            setting
            for setting in running
            if not any(
                min(_ratios(times[setting], times[rival])) > 1 + 2 / done**2
                for rival in running
                if _stands_in(rival, setting)
            )
        ]
    return times


def race_steps(live, inputs, workload, rounds):
    """The checked losses, and the microseconds per step.

    Each library draws its own dropout masks. So a model with dropout is checked closely without
    it, in one setting of each library, and roughly with it.
    """
    live = {s: contestant for s, contestant in live.items() if is_tried(s, workload)}
    if workload.dropout:
        plain = inputs.with_stem(f"{inputs.stem}-without-dropout")
        write_inputs(dataclasses.replace(workload, dropout=0), plain)
        firsts = {s.family: s for s in reversed(live)}.values()
        chosen = {s: live[s] for s in live if s in firsts}
        checked_losses(chosen, plain, workload.checked_steps, workload.tolerance)
    losses = checked_losses(live, inputs, workload.checked_steps, tolerance_of(workload))
    if rounds:
        all_at_once(live, inputs, workload.chunk)

    def measure(setting):
        return live[setting].train(setting, inputs, workload.chunk).seconds / workload.chunk * 1e6

    return losses, race(list(live), measure, rounds)


def _ratios(theirs, ours):
    return [a / b for a, b in zip(theirs, ours, strict=False)]


def paired_ratio(theirs, ours):
    return statistics.median(_ratios(theirs, ours))


def best_settings(times):
    """Each entrant's. numflow's is one that lasted; a peer's does best against that one."""
    best = {}
    for entrant in dict.fromkeys(setting.entrant for setting in times):
        own = [setting for setting in times if setting.entrant == entrant]
        if own[0].family == "numflow":
            best[entrant] = min(own, key=lambda s: (-len(times[s]), statistics.median(times[s])))
        else:
            ours = times[next(iter(best.values()))]
            best[entrant] = min(own, key=lambda s, ours=ours: paired_ratio(times[s], ours))
    return best


def first_step(setting, inputs, cache, then=1):
    """Seconds from process start to the first step, and peak MiB after `then` more steps."""
    start = time.perf_counter()
    with Contestant(setting, cache) as contestant:
        answer = contestant.train(setting, inputs, 1)
        seconds = time.perf_counter() - start
        answer = contestant.train(setting, inputs, then) if then > 1 else answer
    return seconds, answer.peak_kibibytes / 1024


def parser(description, rounds, peers=True):
    """With the options that all of these benchmarks have."""
    made = argparse.ArgumentParser(description=description)
    if peers:
        both = ["PyTorch", "JAX"]
        made.add_argument("--peers", nargs="*", choices=both, default=both)
    made.add_argument("--rounds", type=int, default=rounds, help="0 only fills the caches")
    made.add_argument("--cache", type=Path, help="keep what the contestants compile in this folder")
    made.add_argument(
        "--save",
        nargs="?",
        type=Path,
        const=results.FOLDER,
        metavar="FOLDER",
        help="add the results to those in this folder (default: benchmarks/results)",
    )
    return made


@contextlib.contextmanager
def folders(options):
    """One for the inputs, and one for the compilers' caches."""
    # pip has compiled the peers' Python. In a checkout, nothing may have compiled numflow's.
    compileall.compile_dir(Path(importlib.util.find_spec("numflow").origin).parent, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), (options.cache or Path(folder)).resolve()
