"""The hardware report: checks and times numflow on this machine, the most important things first.

It runs from a checkout, with no install and no network. Each result is written to OUT as it comes:
`report.md` to read, `results.jsonl` to process, and `log.txt` with the output of what went wrong.
"""

import argparse
import ctypes
import signal
import sys
import tempfile
import time
from pathlib import Path

from hardware_checks import pytest_pool
from hardware_checks.processes import CORES, Processes
from hardware_checks.report import Report, describe_machine

GPU_WORKLOADS = "tiny", "mnist", "wide"
EVERYDAY_WORKLOADS = (
    "resnet", "lstm", "ensemble", "recommender", "unet", "mobilenet", "llama", "encoder",
)  # fmt: skip
CPU_WORKLOADS = "mnist", "gpt", "wide", "lenet", "tiny", "pinn"
FIRST_TESTS = "tests/slow/test_cuda_against_cpu.py"
# The first tests take the place of this one, which would spend minutes on compiling.
REPLACED_TEST = "test_op_matches_its_reference_on_cuda"
FIRST_ROUND_SECONDS = 60  # A workload that has no result by then is taken to hang.
CLOSING_SECONDS = 2  # Kept back for ending processes and writing the report.


def check_ops(processes, report, deadline):
    """`numflow train digits` and every primitive, on the GPU against the CPU"""
    pytest_pool.run([FIRST_TESTS], processes, report, deadline)


def check_accumulators(processes, report, deadline):
    """The accumulators on the GPU: their rules, their bits and their bandwidth"""
    halfway = (time.monotonic() + deadline) / 2
    selection = ["-k", "cuda and accumulat"]
    pytest_pool.run(selection, processes, report, halfway)
    time_each("sums", ["bandwidth"], processes, report, deadline)


def time_gpu(processes, report, deadline):
    """Training steps on the GPU against JAX and PyTorch"""
    compile_together("gpu", GPU_WORKLOADS, processes, deadline)
    time_each("gpu", GPU_WORKLOADS, processes, report, deadline)


def time_everyday(processes, report, deadline):
    """The everyday models on the CPU at 1, 2, 4, 8 and 16 threads, beside eager PyTorch"""
    compile_together("cpu", EVERYDAY_WORKLOADS, processes, deadline)
    time_each("cpu", EVERYDAY_WORKLOADS, processes, report, deadline)


def time_cpu(processes, report, deadline):
    """The small models on the CPU at 1, 2, 4, 8 and 16 threads, beside eager PyTorch"""
    compile_together("cpu", CPU_WORKLOADS, processes, deadline)
    time_each("cpu", CPU_WORKLOADS, processes, report, deadline)


def check_rest(processes, report, deadline):
    """The rest of the CUDA tests"""
    selection = ["-k", f"(cuda or dlpack) and not accumulat and not {REPLACED_TEST}"]
    pytest_pool.run(selection, processes, report, deadline)


# In order of importance, each with its weight. A part may use its weight's share of the time that
# is left, so a hang cannot starve the later ones, and what it does not use passes on to them.
PARTS = {
    "ops": (check_ops, 5),
    "accumulators": (check_accumulators, 3),
    "gpu": (time_gpu, 5),
    "everyday": (time_everyday, 6),
    "cpu": (time_cpu, 4),
    "rest": (check_rest, 1),
}


def compile_together(kind, names, processes, deadline):
    """Fills the kernel cache for all workloads in parallel, before any of them is timed."""
    halfway = (time.monotonic() + deadline) / 2
    for process in [processes.start_timing(kind, name, 0) for name in names]:
        process.wait_until(halfway)  # A failure shows again when the workload is timed.


def time_each(kind, names, processes, report, deadline):
    """Times the workloads one after another, each with an equal share of the time that is left."""
    for done, name in enumerate(names):
        start = time.monotonic()
        if start >= deadline:
            report.add(name, "not run", "No time was left.")
            continue
        share = (deadline - start) / (len(names) - done)
        process = processes.start_timing(kind, name, 0.8 * share)
        # A slow first round may borrow from the later workloads, or none might finish one.
        status = process.wait_until(min(deadline, start + max(2 * share, FIRST_ROUND_SECONDS)))
        result = process.last_result()
        if status != 0 and not (status is None and result):  # Finished rounds stand.
            result |= {"status": "timed out" if status is None else "crashed"}
        report.add(name, **result, seconds=time.monotonic() - start, output=process.output())


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def parse(arguments):
    parts = "".join(f"\n  {name:14}{part.__doc__}" for name, (part, _) in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts:{parts}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the report")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--minutes", type=float, default=8, help="stop after this long (8)")
    parser.add_argument("--cache", type=Path, help="keep compiled kernels here, for the next run")
    parser.add_argument(
        "--stand-in", action="store_true", help="rehearse the GPU's parts on the tests' stand-in"
    )
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a number above 0")
    if options.stand_in and has_driver():
        parser.error("--stand-in is for a machine without NVIDIA's driver")
    return options


def main(arguments=None):
    """Returns 0 if all that could run on this machine has run and passed."""
    options = parse(arguments)
    end = time.monotonic() + 60 * options.minutes - CLOSING_SECONDS
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that no child outlives it.
    gpu = "stand-in" if options.stand_in else "real" if has_driver() else None
    report = Report(options.out, describe_machine(len(CORES), options.stand_in))
    chosen = [name for name in PARTS if name in options.only]
    weights = {name: PARTS[name][1] for name in chosen if gpu or name in ("everyday", "cpu")}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        Processes(Path(scratch), options.cache, gpu) as processes,
    ):
        for name in chosen:
            part, now = PARTS[name][0], time.monotonic()
            report.begin(name, part.__doc__)
            if name not in weights:
                report.add("all", "skipped", "This machine has no NVIDIA driver.")
                continue
            part(processes, report, now + (end - now) * weights[name] / sum(weights.values()))
            del weights[name]
    print(report.finish())
    return 0 if report.is_clean else 1


if __name__ == "__main__":
    sys.exit(main())
