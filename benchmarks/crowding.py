"""What numflow's threads cost when there are more of them than cores.

In each scene some processes train at once, with many threads each and then with one. The ratio is
of the times until the last has finished, in paired rounds. The target is 1.5x at most.
"""

import contextlib
import random
import subprocess
import sys
import time
from typing import NamedTuple

import racing
import results
from workloads import find_workloads, write_inputs

CORES = len(racing.CORES)
TARGET = 1.5
SECONDS = 0.4  # For each measurement: many of the scheduler's time slices.


class Scene(NamedTuple):
    processes: int
    threads: int
    hogs: int = 0  # Other programs, which compute without a pause.

    def __str__(self):
        return f"{self.processes} x threads={self.threads}" + f", {self.hogs} hogs" * bool(
            self.hogs
        )


SCENES = (
    Scene(1, 4 * CORES),
    Scene(CORES, CORES),
    Scene(3 * CORES, CORES),
    Scene(CORES, 4 * CORES),
    Scene(1, CORES, hogs=CORES - 1),
    Scene(1, CORES, hogs=2 * CORES),
)


def measure(scene, inputs, workload, cache, rounds):
    with contextlib.ExitStack() as stack:
        groups = {}
        for threads in 1, scene.threads:
            setting = racing.Setting(racing.OURS, "", threads)
            groups[setting] = []
            for _ in range(scene.processes):
                contestant = racing.Contestant(setting, cache, cores=racing.CORES)
                groups[setting].append(stack.enter_context(contestant))
                contestant.train(setting, inputs, 2)
        for _ in range(scene.hogs):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)

        def seconds(setting, steps):
            start = time.perf_counter()
            for contestant in groups[setting]:
                contestant.ask(setting, inputs, steps)
            for contestant in groups[setting]:
                contestant.answer()
            return time.perf_counter() - start

        single, many = groups
        steps = max(round(workload.chunk * SECONDS / seconds(single, workload.chunk)), 2)
        times = {setting: [] for setting in groups}
        for _ in range(rounds):
            for setting in random.sample(list(groups), 2):
                times[setting].append(seconds(setting, steps))
    return racing.paired_ratio(times[many], times[single])


def main():
    workloads = find_workloads()
    parser = racing.parser(__doc__, rounds=9, peers=False)
    chosen = {"choices": workloads, "metavar": "WORKLOAD"}
    parser.add_argument("--workloads", nargs="+", default=["mnist", "lenet"], **chosen)
    options = parser.parse_args()
    if CORES < 2:
        parser.error("this needs two cores")
    with racing.folders(options) as (folder, cache):
        for name in options.workloads:
            write_inputs(workloads[name], inputs := folder / f"{name}.npz")
            ratios = {}
            for scene in SCENES:
                ratio = measure(scene, inputs, workloads[name], cache, options.rounds)
                verdict = "met" if ratio <= TARGET else "MISSED"
                print(f"{name:8}{scene!s:28}{ratio:.2f}x of one thread each, {verdict}", flush=True)
                ratios[str(scene)] = ratio
            results.save(options.save, "crowding", name, {"ratios": ratios})


if __name__ == "__main__":
    main()
