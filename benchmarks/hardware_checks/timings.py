"""One timed check of the hardware report. It prints its result anew after every round.

The method is that of racing.py, with two changes for a machine that is lent for minutes: the rounds
go on for a given time, and a contestant that fails is reported while the others carry on.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import racing
from racing import OURS, Setting, paired_ratio
from training import GPU_ENTRANTS, WORKLOADS
from workloads import write_inputs

from hardware_checks.processes import RESULT_MARK
from hardware_checks.rehearsal import standing_in

THREADS = 1, 2, 4, 8, 16
MAX_ROUNDS = 15
CPU_PEER = "PyTorch eager"  # torch.compile would need minutes for each thread count.
_PEER_MODULES = {"PyTorch": ["torch"], "JAX": ["jax", "optax"]}


def publish(table, faults=(), note=""):
    result = {"status": "failed" if faults else "passed", "table": table}
    print(RESULT_MARK + json.dumps(result | {"note": " ".join([note, *faults]).strip()}))


class Race:
    """Contestants that train one workload, each in a process of its own."""

    def __init__(self, live, inputs, workload):
        self._live, self._inputs, self._workload = live, inputs, workload
        self._tolerance = racing.tolerance_of(workload)
        self.faults, self.times = [], {setting: [] for setting in live}

    def train(self, steps, together=False):
        """The answer of each contestant that survives `steps` more steps."""
        answers, order = {}, random.sample(list(self._live), len(self._live))
        for group in [order] if together else [[setting] for setting in order]:
            time.sleep(racing.SETTLE_SECONDS)
            for setting in group:
                with contextlib.suppress(BrokenPipeError):  # Its answer says why.
                    self._live[setting].ask(setting, self._inputs, steps)
            for setting in group:
                try:
                    answers[setting] = self._live[setting].answer()
                except SystemExit as failure:
                    print(failure)
                    self._drop(setting, f"{setting} crashed.")
        return answers

    def check_losses(self, answers):
        """Drops the peers whose loss is not numflow's, which must not depend on its threads."""
        ours = {answer.loss for s, answer in answers.items() if s.family == "numflow"}
        if len(ours) > 1:
            self.faults.append(f"numflow's losses differ among its settings: {sorted(ours)}.")
        for setting, answer in answers.items():
            if ours and not abs(answer.loss / min(ours) - 1) < self._tolerance:
                self._drop(setting, f"{setting} has the loss {answer.loss}, numflow {min(ours)}.")

    def time_round(self):
        for setting, answer in self.train(self._workload.chunk).items():
            self.times[setting].append(answer.seconds / self._workload.chunk * 1e6)

    def _drop(self, setting, fault):
        self.faults.append(fault)
        del self._live[setting], self.times[setting]


def gpu_table(times):
    ours = next((found for setting, found in times.items() if setting.entrant == OURS), None)
    return [
        {"entrant": f"{s.entrant} {s.options.removeprefix('cuda')}".strip()}
        | {"µs a step": round(statistics.median(found), 1)}
        | ({"over numflow": round(paired_ratio(found, ours), 2)} if ours else {})
        for s, found in times.items()
    ]


def cpu_table(times):
    table = []
    for threads in sorted({setting.threads for setting in times}):
        alone, ours, theirs = (
            times.get(Setting(entrant, "", count))
            for entrant, count in ((OURS, 1), (OURS, threads), (CPU_PEER, threads))
        )
        row = {"threads": threads}
        if ours:
            row["numflow, µs a step"] = round(statistics.median(ours), 1)
        if ours and alone:
            row["gain over one thread"] = round(paired_ratio(alone, ours), 2)
        if theirs:
            row[f"{CPU_PEER}, µs a step"] = round(statistics.median(theirs), 1)
        if ours and theirs:
            row["over numflow"] = round(paired_ratio(theirs, ours), 2)
        table.append(row)
    return table


def settings_for(options, peers):
    if options.kind == "cpu":
        counts = [count for count in THREADS if count <= len(racing.CORES)]
        # A long step of the peer on few threads would use up the time for numflow's rounds.
        theirs = counts[-1:] if WORKLOADS[options.name].is_long else counts
        ours = racing.settings_of({OURS: [""]}, peers, counts)
        return ours + racing.settings_of({CPU_PEER: [""]}, peers, theirs)
    settings = racing.settings_of(GPU_ENTRANTS, peers, [len(racing.CORES)])
    if not options.stand_in:
        return settings
    return [  # The peers cannot use the stand-in, so they rehearse on the CPU.
        s if s.family == "numflow" else s._replace(options=s.options.removeprefix("cuda"))
        for s in settings
    ]


def time_steps(options):
    deadline, on_gpu = time.monotonic() + options.seconds, options.kind == "gpu"
    peers = [p for p, needs in _PEER_MODULES.items() if all(map(importlib.util.find_spec, needs))]
    missing = [p for p in _PEER_MODULES if p not in peers and (on_gpu or p == "PyTorch")]
    settings = settings_for(options, peers)
    if not options.seconds:  # Only the kernel cache is to be filled.
        settings = [[s for s in settings if s.entrant == OURS][-1]]
    workload = WORKLOADS[options.name]
    if on_gpu:
        chunk = workload.checked_steps if options.stand_in else workload.gpu_chunk
        workload = dataclasses.replace(workload, chunk=chunk)
    script = "hardware_checks/rehearsal.py" if options.stand_in else "contestants.py"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_inputs(workload, inputs := Path(folder) / f"{options.name}.npz")
        live = {s: racing.Contestant(s, options.cache, script) for s in settings}
        for contestant in live.values():
            stack.enter_context(contestant)
        race = Race(live, inputs, workload)
        # All import and compile at once. Threads that spin must not share cores for longer.
        first = workload.checked_steps if on_gpu else 1
        answers = race.train(first, together=True)
        if not options.seconds:
            return
        if rest := workload.checked_steps - first:
            answers = race.train(rest)
        race.check_losses(answers)
        race.train(workload.chunk, together=on_gpu)  # Warms up, and captures graphs.
        for done in range(1, MAX_ROUNDS + 1):
            start = time.monotonic()
            race.time_round()
            note = f"Rounds: {done}." + "".join(f" {peer} is not installed." for peer in missing)
            publish((gpu_table if on_gpu else cpu_table)(race.times), race.faults, note)
            if time.monotonic() + (time.monotonic() - start) > deadline:
                break


def time_sums(options):
    import gpu_sums

    with standing_in() if options.stand_in else contextlib.nullcontext():
        rates = gpu_sums.measure(*((2**12, 2, 2) if options.stand_in else (2**27, 5, 50)))
    copy = rates[gpu_sums.COPY]
    publish(
        [
            {"work": name, "GB/s": round(statistics.median(found), 1)}
            | {"of a copy": round(paired_ratio(found, copy), 2)}
            for name, found in rates.items()
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["cpu", "gpu", "sums"])
    parser.add_argument("name", help="the workload")
    parser.add_argument("seconds", type=float, help="how long to go on; 0 only compiles")
    parser.add_argument("cache", type=Path)
    parser.add_argument("--stand-in", action="store_true")
    parsed = parser.parse_args()
    (time_sums if parsed.kind == "sums" else time_steps)(parsed)
