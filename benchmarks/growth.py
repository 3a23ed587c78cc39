"""What ten and a hundred times the rows, the batch, the width or the depth cost numflow.

Each model is an MLP in a process of its own, on one thread. The figures are the step, the time from
process start to the first step with an empty cache and a warm one, and the peak memory. A growth is
flagged if it is half as much again as the job's own: that of its arithmetic or of its arrays.
"""

import contextlib
import itertools
import statistics
import tempfile

import racing
import results
from workloads import write_inputs
from workloads.mlp import Mlp

SETTING = racing.Setting(racing.OURS, "", 1)
MARGIN = 1.5
# For each axis: its sizes, and how much more work and memory ten times the size needs.
AXES = {
    "rows": ((16_000, 160_000, 1_600_000), 1, 10),
    "batch": ((100, 1000, 10_000), 10, 10),
    "width": ((30, 300, 3000), 100, 100),
    "depth": ((3, 30, 300), 10, 10),
}


def model(rows=20_000, batch=100, width=64, depth=3):
    """With tanh, because a kernel may skip ReLU's zeros, and their share changes with the size."""
    widths = 64, *[width] * depth, 10
    flop = 6 * batch * sum(a * b for a, b in itertools.pairwise(widths))
    chunk = max(round(2e9 / flop), 2)
    return Mlp(widths, rows, "tanh", batch=batch, chunk=chunk, checked_steps=1)


def measure(axis, folder, rounds):
    """A row of figures for each size."""
    rows, live, times = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for size in AXES[axis][0]:
            workload, inputs = model(**{axis: size}), folder / f"{axis}{size}.npz"
            write_inputs(workload, inputs)
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            cold, _ = racing.first_step(SETTING, inputs, cache)
            warm, peak = racing.first_step(SETTING, inputs, cache, workload.chunk)
            rows[size] = {"cold_seconds": cold, "warm_seconds": warm, "peak_mib": peak}
            contestant = stack.enter_context(racing.Contestant(SETTING, cache))
            contestant.train(SETTING, inputs, 2)
            live[size], times[size] = (contestant, inputs, workload.chunk), []
        for _, size in itertools.product(range(rounds), live):
            contestant, inputs, chunk = live[size]
            times[size].append(contestant.train(SETTING, inputs, chunk).seconds / chunk * 1e6)
    return {size: {"microseconds": statistics.median(times[size]), **rows[size]} for size in rows}


def main():
    parser = racing.parser(__doc__, rounds=7, peers=False)
    parser.add_argument("--axes", nargs="+", choices=AXES, default=list(AXES))
    options = parser.parse_args()
    print(f"{'':16}" + "".join(f"{x:>22}" for x in ("µs a step", "cold s", "warm s", "peak MiB")))
    with racing.folders(options) as (folder, _):
        for axis in options.axes:
            rows, (_, work, memory) = measure(axis, folder, options.rounds), AXES[axis]
            before, superlinear = None, []
            for size, row in rows.items():
                line = f"{axis:6}{size:10,}"
                for what, value in row.items():
                    growth = value / before[what] if before else 1
                    line += f"{value:13,.2f}" + (f" ({growth:5.1f}x)" if before else " " * 9)
                    if growth > MARGIN * (work if what == "microseconds" else memory):
                        superlinear.append(f"{what} at {size:,}")
                print(line, flush=True)
                before = row
            print(f"{'':6}superlinear: {', '.join(superlinear) or 'nothing'}")
            results.save(options.save, "growth", axis, {"sizes": rows, "superlinear": superlinear})


if __name__ == "__main__":
    main()
