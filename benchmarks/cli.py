"""Peak memory and time of `numflow train` and `predict`, on CSV files of 50 columns.

The targets: a million rows train in under 2 GB, ten times the rows take about ten times as long
per epoch, and predicting takes no more memory for them. It writes 1.1 GB to a temporary folder.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

SIZES, EPOCHS, PART = (100_000, 1_000_000), 3, 20_000


def write_table(path, rows):
    """45 numbers with all of float64's digits, four categories and the label."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, PART):
            numbers = random.standard_normal((45, PART))
            columns = {
                f"x{i}": pa.array(x, mask=random.random(PART) < 0.01 * (i % 9 == 8))
                for i, x in enumerate(numbers)
            }
            for size in 3, 10, 50, 200:
                columns[f"kind{size}"] = np.char.add(
                    "k", random.integers(size, size=PART).astype(str)
                )
            columns["label"] = np.where(numbers[0] * numbers[1] + numbers[2] > 0, "yes", "no")
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def numflow(*arguments):
    """The CPU seconds at the end of each epoch and in all, and the peak resident memory in GB."""
    command = [sys.executable, "-m", "numflow", *map(str, arguments), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        clock = psutil.Process(process.pid).cpu_times
        epochs = [sum(clock()[:2]) for line in process.stdout if line.startswith("step ")]
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return epochs, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main():
    print(
        "| Rows | CSV, GB | `train`, CPU s | An epoch, s | Peak GB | `predict`, CPU s | Peak GB |"
    )
    print("|---:|---:|---:|---:|---:|---:|---:|")
    figures = []
    # A child's peak counts its parent's, so another process makes the data.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        for i, rows in enumerate((PART, *SIZES)):  # The first only fills the kernel cache.
            data, run = Path(folder, "table.csv"), Path(folder, f"run{rows}")
            writer.submit(write_table, data, rows).result()
            job = "train", data, "--target", "label", "--out", run, "--epochs", EPOCHS
            ends, seconds, peak = numflow(*job)
            epoch = (ends[-1] - ends[0]) / (EPOCHS - 1)
            _, later, flat = numflow("predict", run, data, "--out", Path(folder, "out.csv"))
            if i:
                figures.append((epoch, peak, flat))
                cells = data.stat().st_size / 1e9, seconds, epoch, peak, later, flat
                print(f"| {rows:,} | {' | '.join(f'{x:.2f}' for x in cells)} |", flush=True)
    small, large = figures
    print(f"Ten times the rows take {large[0] / small[0]:.1f} times as long per epoch.")
    return large[1] < 2 and large[0] < 13 * small[0] and large[2] < 1.25 * small[2]


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
