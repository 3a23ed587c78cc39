"""Each kernel of a workload beside this machine's limit, on one thread.

The limit is the longer of two times: the kernel's multiply-adds at the processor's peak, and its
bytes at the speed of a copy of that size. Both are measured here, between the traced steps. A
product that skips zeros can pass 100%, and maps with much arithmetic cannot reach it.
"""

import argparse
import collections
import functools
import math
import time
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from workloads import RATE, find_workloads

import numflow as nf
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.llvm_ir.values import fma
from numflow.compiler.request import Request
from numflow.graph.op import Kind
from numflow.runtime.session import engine_of

SUMS, TURNS = 12, 100_000


class PeakKernel(NamedTuple):
    """Independent multiply-adds on registers. Its table is room for a vector for each sum."""

    def emit(self, code):
        places = [code.table + i * code.vector_bytes for i in range(SUMS)]
        load = functools.partial(code.load, dtype=np.dtype("f4"), lanes=code.vector_bytes // 4)
        factor, sums = load(code.table), [code.cell(load(place)) for place in places]
        with code.range(TURNS):
            for total in sums:
                total.set(fma(factor, factor, total.get()))
        for place, total in zip(places, sums, strict=True):
            code.store(place, total.get())


def nanoseconds(function, *arguments):
    start = time.perf_counter_ns()
    function(*arguments)
    return time.perf_counter_ns() - start


@functools.cache
def bytes_per_nanosecond(power):
    """Of a copy that touches 2**power bytes, or 256 KiB if that is more, to outweigh the call."""
    source, target = np.ones((2, 2 ** (max(power, 18) - 1)), np.uint8)
    return 2 * source.size / min(nanoseconds(np.copyto, target, source) for _ in range(20))


def moved_bytes(call):
    def touched(view):
        axes = [(n, abs(s)) for n, s in zip(view.shape, view.strides, strict=True) if s]
        count = min(math.prod(n for n, _ in axes), 1 + sum((n - 1) * s for n, s in axes))
        return count * view.dtype.itemsize

    read = call.outputs if call.kind is Kind.GATHER else (*call.inputs, *call.operands)
    written = call.inputs[:1] if call.node.op.name == "put" else call.outputs
    return sum(map(touched, (*read, *written)))


def products(call):
    """A call's multiply-adds. Winograd's kernel makes fewer than its convolution counts."""
    if call.kind is Kind.COMPOSITE and (cost := call.node.op.cost):
        return cost(call.outputs[0].shape, *(view.shape for view in call.inputs)) // 2
    if call.kind is not Kind.MATMUL:
        return 0
    return math.prod(call.outputs[0].shape) * call.inputs[1].shape[-2]


def label(call):
    names = [call.node.op.name] * (call.kind not in (Kind.MAP, Kind.REDUCE))
    names += [step.function for step in call.formula.instructions]
    depth = f" from {call.inputs[1].shape[-2]}" if call.kind is Kind.MATMUL else ""
    return "x".join(map(str, call.outputs[0].shape)) + depth, " ".join(names or ["copy"])[:50]


def report(name, workload, rounds, top):
    features, labels, parameters = workload.arrays(np.random.default_rng(0))
    with nf.Graph() as graph:
        batch = nf.data.Dataset((features, labels)).shuffle(0).repeat().batch(workload.batch)
        update = nf.optimizers.Adam(RATE).minimize(workload.numflow(parameters, *batch.next()))
    peak, room = loader.function(PeakKernel()), np.zeros(SUMS * processor.vector_bytes(), np.uint8)
    fastest, best = math.inf, collections.defaultdict(lambda: math.inf)
    repeats = {}  # A call in a scan runs at each step.
    with nf.Session(graph, threads=1) as session:
        step = engine_of(session).plans.executable(
            ((Request(graph, (), (update,)), 1),), (), timed=True
        )
        for _ in range(rounds):
            fastest = min(fastest, nanoseconds(peak, room.ctypes.data))
            step.run(())
            step.run(())
            for (call,), spans, repeats[call], *_ in step.timings()[1]:
                best[call] = min(best[call], sum(span.end - span.start for span in spans))
    rate = SUMS * TURNS * processor.vector_bytes() / fastest  # Bytes of products in a nanosecond.
    rows = collections.defaultdict(lambda: np.zeros(3))
    for call, taken in best.items():
        size, computing = moved_bytes(call), products(call) * call.node.dtype.itemsize / rate
        limit = max(computing, size / bytes_per_nanosecond(int(size).bit_length()))
        rows[label(call)] += 1, taken, limit * repeats[call]
    table = Table("results", "kernel", "calls", "µs", "limit, µs", "of the limit")
    table.title = f"{name}; the float32 peak is {rate / 2:.0f} GFLOP/s"
    largest = sorted(rows.items(), key=lambda row: row[1][2] - row[1][1])[:top]
    for words, (calls, taken, limit) in *largest, (("", "all"), sum(rows.values())):
        times = f"{taken / 1e3:,.1f}", f"{limit / 1e3:,.1f}"
        table.add_row(*words, f"{calls:.0f}", *times, f"{limit / taken:.0%}")
    Console(width=130).print(table)


def main():
    workloads = find_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=workloads, metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--top", type=int, default=8, help="kernels to list, by their loss")
    options = parser.parse_args()
    for name in options.workloads:
        report(name, workloads[name], options.rounds, options.top)


if __name__ == "__main__":
    main()
