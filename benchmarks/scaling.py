"""How each workload's step divides among many threads, and the speed-up on this machine's cores.

For each thread count, the step is divided as it would be on a machine with so many cores, and then
one core runs and times every share. That gives:

- the meetings: how often in a step the threads start shares and wait for all of them;
- the serial share: the part of the work that only the calling thread does;
- the bound: one thread's time over the serial work plus each meeting's longest share.

The bound is not a measurement. It takes meetings to be free, and every core to have its own caches
and memory bandwidth. The last column is measured, where the machine has the cores.
"""

import argparse
import collections
import contextlib
import ctypes
import functools
import itertools
import statistics
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
from rich.console import Console
from rich.table import Table
from workloads import RATE, find_workloads

import numflow as nf
from numflow import _system
from numflow.backends.cpu import device
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.interpreter import INSTRUCTION_WORDS, Opcode
from numflow.backends.cpu.run.thread_team import ThreadTeam
from numflow.backends.cpu.run.timed import TimerKernel

THREADS = 2, 8, 16, 64


class Division(NamedTuple):
    """One step's meetings, and its nanoseconds: serial, in all, and along its longest shares."""

    meetings: float
    serial: float
    work: float
    span: float


def words_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(int(address)))


class Stopwatches:
    """Puts a timer around every launch in a linked program's instructions."""

    def __init__(self, program):
        self._log, self._tables, self._samples = np.zeros(1, np.int64), {}, []
        self.serial, self.forks = [], {}  # Timers; and by a fork's table, each share's timers.
        padded = np.frombuffer(program._instructions, np.int64)
        for row in padded.reshape(-1, INSTRUCTION_WORDS):
            if row[0] == Opcode.CALL and row[1]:
                self.serial.append(self._around(row[1:3]))
            elif row[0] == Opcode.FORK and row[1] not in self.forks:
                shares = (words_at(at + WORD, 2 * words_at(at, 1)[0]) for at in words_at(*row[1:3]))
                self.forks[row[1]] = [list(map(self._around, x.reshape(-1, 2))) for x in shares]

    def _around(self, launch):
        """Replaces a (kernel, table) pair by a timer's. Returns its count and its nanoseconds."""
        table = np.array([*launch, 0, self._log.ctypes.data, 0, 0], np.int64)
        self._tables[table.ctypes.data] = table
        launch[:] = loader.address(TimerKernel(0)), table.ctypes.data
        return table[4:]

    def sample(self, step):
        """Times the launches of one call of `step`."""
        for table in self._tables.values():
            table[4:] = 0
        step()
        self._samples.append([table[4:].tolist() for table in self._tables.values()])

    def division(self):
        """From each launch's best sample, which other programs have disturbed the least."""
        tables, found = self._tables.values(), self._samples
        for table, (first, *others) in zip(tables, zip(*found, strict=True), strict=True):
            # An epoch's short last batch has other launches.
            table[4:] = min([first, *(other for other in others if other[0] == first[0])])
        serial = sum(ns for _, ns in self.serial)
        forks = self.forks.values()
        times = [[sum(ns for _, ns in share) for share in shares] for shares in forks]
        meetings = sum(next(itertools.chain(*shares), (0,))[0] for shares in forks)
        work, span = (serial + sum(map(total, times)) for total in (sum, max))
        return Division(meetings, serial, work, span)


def build(workload):
    features, labels, parameters = workload.arrays(np.random.default_rng(0))
    with nf.Graph(seed=0) as graph:
        batch = nf.data.Dataset((features, labels)).shuffle(0).repeat().batch(workload.batch)
        update = nf.optimizers.Adam(RATE).minimize(workload.numflow(parameters, *batch.next()))
    return graph, update


def divide(graph, update, counts, samples):
    """The `Division` for each thread count. No helper starts, so the caller runs all shares."""
    programs, link = [], device.CpuDevice.link

    def noting(*arguments, **options):
        programs.append(link(*arguments, **options))
        return programs[-1]

    with (
        mock.patch.object(device, "THREADS_PER_CORE", max(counts)),
        mock.patch.object(ThreadTeam, "start_helpers"),
        mock.patch.object(device.CpuDevice, "link", noting),
        contextlib.ExitStack() as stack,
    ):
        steps, watches = {}, {}
        for count in counts:
            session = stack.enter_context(nf.Session(graph, threads=count))
            steps[count] = functools.partial(session.loop, update, 1)
            programs.clear()
            steps[count]()
            watches[count] = Stopwatches(max(programs, key=lambda x: len(x._instructions)))
        # The thread counts take turns, because a machine's speed drifts.
        for _, count in itertools.product(range(samples), counts):
            watches[count].sample(steps[count])
        return {count: watch.division() for count, watch in watches.items()}


def real_speed_ups(graph, update, counts, steps, rounds):
    """By thread count, the median over the rounds of one thread's time over that count's."""
    times = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        sessions = {n: stack.enter_context(nf.Session(graph, threads=n)) for n in (1, *counts)}
        for _, (count, session) in itertools.product(range(rounds), sessions.items()):
            session.loop(update, 1)  # Wakes its helpers.
            start = time.perf_counter()
            session.loop(update, steps)
            times[count].append(time.perf_counter() - start)
            time.sleep(0.002)  # Until they sleep again.
    return {n: statistics.median(np.divide(times[1], times[n])) for n in counts}


def main():
    workloads = {name: w for name, w in find_workloads().items() if w.targets}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--threads", nargs="+", type=int, default=THREADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-bounds", action="store_true", help="measure no real speed-up")
    options = parser.parse_args()
    table = Table("workload", "threads", "meetings", "serial share", "bound", "measured speed-up")
    table.caption = "A bound follows from the shares' times on one core. It is not a measurement."
    for name in options.workloads:
        job, chunk = build(workloads[name]), workloads[name].chunk
        counts = [n for n in options.threads if n <= _system.cores() and not options.only_bounds]
        real = real_speed_ups(*job, counts, chunk, options.rounds) if counts else {}
        divisions = divide(*job, {1, *options.threads}, min(chunk, 20) * options.rounds)
        for threads in options.threads:
            found = divisions[threads]
            # Smaller shares may fit the cache better, which many cores would not all gain from.
            bound = min(divisions[1].work, found.work) / found.span
            figures = f"{found.meetings:.0f}", f"{found.serial / found.work:.1%}", f"{bound:.1f}x"
            speed_up = f"{real[threads]:.2f}x" if threads in real else ""
            table.add_row(name, str(threads), *figures, speed_up)
        table.add_section()
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
