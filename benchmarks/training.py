"""Trains the models in workloads/ in numflow, PyTorch and JAX, side by side. See racing.py."""

import contextlib
import dataclasses
import statistics
import tempfile

import racing
import results
from racing import OURS, paired_ratio
from rich.console import Console
from rich.table import Table
from workloads import COLD_START, PER_CALL, STEP, WARM_START, find_workloads, write_inputs
from workloads.layers import Network

OURS_PER_CALL = "numflow per-call"
# Each entrant is reported at the best of its settings and thread counts.
ENTRANTS = {
    OURS: [""],
    OURS_PER_CALL: [""],
    "PyTorch eager": [""],
    "PyTorch compiled": ["", "cpp"],
    "JAX jit": ["", "no-ynnpack", "rbg", "rbg no-ynnpack"],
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
MEMORY = "peak memory, against PyTorch"
START_ROUNDS = 5
EVERYDAY = [name for name, w in WORKLOADS.items() if isinstance(w, Network) and w.targets]
EVERYDAY_GOAL = 2  # For the geometric mean of their ratios.


def start_up(settings, inputs, chunk, rounds):
    """For each setting, its first step with an empty cache and then a warm one, in each round."""
    cold, memory = {setting: [] for setting in settings}, {}

    def measure(setting):
        with tempfile.TemporaryDirectory() as cache:
            then = chunk if setting.family == "numflow" else 1
            runs = [racing.first_step(setting, inputs, cache, then) for _ in range(2)]
        (empty, warm), memory[setting] = zip(*runs, strict=True)
        cold[setting].append(empty)
        return warm

    return cold, racing.race(settings, measure, rounds), memory


def peak_memory(settings, inputs, cache, workload):
    """In MiB, each in a new process, with a warm cache."""
    with contextlib.ExitStack() as stack:
        live = {s: stack.enter_context(racing.Contestant(s, cache)) for s in settings}
        answers = racing.all_at_once(live, inputs, workload.chunk)
    return {s: answer.peak_kibibytes / 1024 for s, answer in answers.items()}


def measure(name, live, folder, cache, options):
    """Each entrant's figures, and numflow's ratios to the best peer."""
    inputs, workload = folder / f"{name}.npz", WORKLOADS[name]
    if options.device == "cuda":
        workload = dataclasses.replace(workload, chunk=workload.gpu_chunk)
    write_inputs(workload, inputs)
    losses, times = racing.race_steps(live, inputs, workload, options.rounds)
    if not options.rounds:
        return None
    best = racing.best_settings(times)
    ours, peers = best[OURS], [s for s in best.values() if s.family != "numflow"]
    entrants = {
        entrant: {
            "setting": f"threads={s.threads} {s.options}".strip(),
            "rounds": len(times[s]),
            "microseconds": statistics.median(times[s]),
            "over_numflow": paired_ratio(times[s], times[ours]),
            "loss": losses[s],
        }
        for entrant, s in best.items()
    }
    ratios = {}
    if peers:
        ratios[STEP] = min(paired_ratio(times[s], times[ours]) for s in peers)
        stepwise = [s for s in times if s.family != "numflow" and racing.is_stepwise(s)]
        ratios[PER_CALL] = min(paired_ratio(times[s], times[best[OURS_PER_CALL]]) for s in stepwise)

    starters = peers if name in options.start else []
    cold, warm, memory = start_up(
        [ours, *starters], inputs, workload.chunk, START_ROUNDS if starters else 1
    )
    for s in cold:
        entrants[s.entrant]["cold_seconds"] = statistics.median(cold[s])
        entrants[s.entrant]["warm_seconds"] = statistics.median(warm[s])
    for what, seconds in ((WARM_START, warm), (COLD_START, cold)) if starters else ():
        ratios[what] = min(paired_ratio(seconds[s], seconds[ours]) for s in starters)

    entrants[OURS]["peak_mib_compiling"], entrants[OURS]["peak_mib"] = memory[ours]
    for s, peak in (peaks := peak_memory(peers, inputs, cache, workload)).items():
        entrants[s.entrant]["peak_mib"] = peak
    if theirs := [peaks[s] for s in peaks if s.family == "PyTorch"]:
        ratios[MEMORY] = min(theirs) / max(memory[ours])
    return {"entrants": entrants, "ratios": ratios}


def table_of(name, entrants):
    columns = {
        "setting": ("best setting", "{}"),
        "rounds": ("rounds", "{}"),
        "microseconds": ("µs a step", "{:,.1f}"),
        "over_numflow": ("over numflow", "{:.2f}x"),
        "loss": ("loss", "{:.6f}"),
        "cold_seconds": ("cold s", "{:.2f}"),
        "warm_seconds": ("warm s", "{:.2f}"),
        "peak_mib": ("peak MiB", "{:.0f}"),
        "peak_mib_compiling": ("compiling", "{:.0f}"),
    }
    table = Table(name, *(heading for heading, _ in columns.values()))
    for entrant, row in entrants.items():
        cells = (form.format(row[key]) if key in row else "" for key, (_, form) in columns.items())
        table.add_row(entrant, *cells)
    return table


def main():
    parser = racing.parser(__doc__, rounds=21)
    chosen = {"choices": WORKLOADS, "metavar": "WORKLOAD"}
    parser.add_argument("--workloads", nargs="+", help="default: all with targets", **chosen)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    starts = "also time the peers' start-up on these (default: mnist)"
    parser.add_argument("--start", nargs="*", default=["mnist"], help=starts, **chosen)
    parser.add_argument("--no-start", dest="start", action="store_const", const=[], help="on none")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    targets = {name: w.gpu_targets if on_gpu else w.targets for name, w in WORKLOADS.items()}
    console, steps = Console(width=150), {}
    summary = Table("workload", "measure", "best peer over numflow", "first target", "goal")
    entrants, counts = (GPU_ENTRANTS, [len(racing.CORES)]) if on_gpu else (ENTRANTS, None)
    settings = racing.settings_of(entrants, options.peers, counts)
    with racing.folders(options) as (folder, cache), racing.started(settings, cache) as live:
        for name in options.workloads or filter(targets.get, targets):
            if not (result := measure(name, live, folder, cache, options)):
                continue
            console.print(table_of(name, result["entrants"]))
            results.save(options.save, "training-cuda" if on_gpu else "training", name, result)
            steps[name] = result["ratios"].get(STEP)
            for what, ratio in result["ratios"].items():
                wanted = (targets[name] | {MEMORY: (1, 1)}).get(what, ())
                verdicts = (f"{x}x, {'met' if ratio >= x else 'MISSED'}" for x in wanted)
                summary.add_row(name, what, f"{ratio:.2f}x", *verdicts)
    if not on_gpu and all(map(steps.get, EVERYDAY)):
        mean = statistics.geometric_mean(map(steps.get, EVERYDAY))
        verdict = f"{EVERYDAY_GOAL}x, {'met' if mean >= EVERYDAY_GOAL else 'MISSED'}"
        summary.add_row("everyday models", "geometric mean", f"{mean:.2f}x", "", verdict)
    console.print(summary)


if __name__ == "__main__":
    main()
