"""Sharing a stage's jobs among threads. Threads meet after each phase, and nowhere else."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from numflow.backends.cpu.kernels import matmul
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run.tasks import Job
from numflow.compiler.plan import Order

Phase = list[list[Job]]  # For each share, its jobs in order.

# Below this, meeting and fetching data from another core's cache cost more than a share saves.
MIN_SHARE_CYCLES = 20_000
# A slice of rows should fit in the second-level cache, and far outweigh what each slice rereads.
SLICE_BYTES = 512 * 1024
_MOST_COMMON_BYTES = 64 * 1024
_MOST_SLICES = 32  # Each has tables to assemble.


def _shares(jobs: Sequence[Job], threads: int) -> int:
    return max(min(int(sum(job.cost for job in jobs) // MIN_SHARE_CYCLES), threads), 1)


def _is_wide_product(job: Job) -> bool:
    """Split by rows, each thread would pack all of a B that is larger than its part of A."""
    return job.own_axes == 2 and len(job.shape) == 2 and job.shape[1] >= job.shape[0]


def _split(job: Job, shares: int) -> list[Job]:
    """The job alone in up to `shares` parts, along the axis that suits it."""
    if shares == 1:
        return [job]
    job = job.merged()
    last = len(job.shape) - 1
    unit = matmul.TILE_VECTORS * processor.vector_bytes() // 4
    pieces = [*job.shape[:last], -(-job.shape[last] // unit)]
    ample = [axis for axis, count in enumerate(pieces) if count >= 4 * shares or count == shares]
    if _is_wide_product(job) and last in ample:
        axis = last
    else:
        axis = ample[0] if ample else pieces.index(max(pieces))
    shares = min(shares, pieces[axis])
    return [job.part(axis, share, shares, unit if axis == last else 1) for share in range(shares)]


def _alone(job: Job, threads: int) -> Phase:
    return [[part] for part in _split(job, _shares([job], threads))]


def _sliced(jobs: list[Job]) -> Iterator[Job]:
    """Row-local jobs in slices of rows, so that each finds the results of the last in the cache."""
    for is_light, group in itertools.groupby(jobs, lambda j: j.common_bytes <= _MOST_COMMON_BYTES):
        run, count = list(group), 1
        if is_light and len(run) > 1:
            rows = min(job.shape[0] for job in run)
            row_bytes = max(sum(abs(x.strides[0]) for x in job.arrays) for job in run)
            count = max(min(rows * row_bytes // SLICE_BYTES, rows, _MOST_SLICES), 1)
        yield from (job.part(0, i, count) for i in range(count) for job in run)


def _by_rows(jobs: list[Job], threads: int) -> list[Phase]:
    phases: list[Phase] = []
    for apart, group in itertools.groupby(
        jobs, lambda job: _is_wide_product(job) and _shares([job], 2) > 1
    ):
        run = list(group)
        shares = _shares(run, threads)
        if apart or min(job.shape[0] for job in run) < shares:
            phases += [_alone(job, threads) for job in run]
        else:
            parts = ([job.part(0, i, shares) for job in run] for i in range(shares))
            phases.append([list(_sliced(jobs)) for jobs in parts])
    return phases


def _side_by_side(jobs: list[Job], threads: int) -> Phase:
    """Independent jobs: large ones are split, and each part goes to the least loaded share."""
    phase: Phase = [[] for _ in range(_shares(jobs, threads))]
    loads = [0.0] * len(phase)
    for job in sorted(jobs, key=lambda job: -job.cost):
        parts = _split(job, _shares([job], len(phase)))
        # In the order of the shares, so that a thread keeps the same part from phase to phase.
        shares = sorted(sorted(range(len(phase)), key=loads.__getitem__)[: len(parts)])
        for share, part in zip(shares, parts, strict=True):
            phase[share].append(part)
            loads[share] += part.cost
    return phase


def make_phases(order: Order, jobs: list[Job], threads: int) -> list[Phase]:
    jobs = [job for job in jobs if 0 not in job.shape]
    if order is Order.ROWS:
        return _by_rows(jobs, threads)
    if order is Order.COMMIT:
        return [_side_by_side(jobs, threads)]
    return [_alone(job, threads) for job in jobs]
