"""numflow against the fastest of PyTorch and JAX on 48 random models. See racing.py."""

import statistics
import time

import contestants
import racing
import results
from training import ENTRANTS, OURS_PER_CALL
from workloads import random_networks, random_shapes, read_inputs, write_inputs

WORKLOADS = random_shapes.WORKLOADS | random_networks.WORKLOADS


def alone(name, inputs, threads, rounds):
    """numflow in this process, where a profiler sees it."""
    workload, clocks = WORKLOADS[name], (time.perf_counter, time.process_time)
    train = contestants.numflow(workload, read_inputs(inputs), threads, [])
    train(workload.chunk)
    samples = []
    for _ in range(rounds):
        starts = [clock() for clock in clocks]
        train(workload.chunk)
        samples.append([clock() - start for clock, start in zip(clocks, starts, strict=True)])
    wall, cpu = (min(seconds) / workload.chunk * 1e6 for seconds in zip(*samples, strict=True))
    print(f"{name} {wall:10,.1f} µs, {cpu:10,.1f} of CPU at best: {workload}")


def against_peers(name, live, inputs, rounds):
    _, times = racing.race_steps(live, inputs, WORKLOADS[name], rounds)
    if not rounds:
        return None
    ours, *peers = racing.best_settings(times).values()
    ratio, peer = min((racing.paired_ratio(times[s], times[ours]), s) for s in peers)
    microseconds = statistics.median(times[ours])
    print(f"{name} {ratio:5.2f}x {microseconds:9,.1f} µs  {WORKLOADS[name]}; {peer}", flush=True)
    return {
        "shape": str(WORKLOADS[name]),
        "microseconds": microseconds,
        "threads": ours.threads,
        "fastest_peer": str(peer),
        "ratio": ratio,
    }


def main():
    parser = racing.parser(__doc__, rounds=9)
    parser.add_argument("numbers", nargs="*", type=int, help="of the shapes; default: all")
    parser.add_argument("--alone", type=int, metavar="THREADS", help="time only numflow")
    slow = "also torch.compile, which takes hours to compile them all"
    parser.add_argument("--compiled", action="store_true", help=slow)
    options = parser.parse_args()
    names = [f"shape{number:02}" for number in options.numbers] or list(WORKLOADS)
    if set(names) - set(WORKLOADS):
        parser.error(f"the shapes are numbered from 0 to {len(WORKLOADS) - 1}")
    if not (options.peers or options.alone):
        parser.error("name a peer, or use --alone")
    left_out = OURS_PER_CALL, *([] if options.compiled else ["PyTorch compiled"])
    entrants = {entrant: ENTRANTS[entrant] for entrant in ENTRANTS if entrant not in left_out}
    ratios, settings = {}, [] if options.alone else racing.settings_of(entrants, options.peers)
    with racing.folders(options) as (folder, cache), racing.started(settings, cache) as live:
        for name in names:
            write_inputs(WORKLOADS[name], inputs := folder / f"{name}.npz")
            if options.alone:
                alone(name, inputs, options.alone, options.rounds)
            elif result := against_peers(name, live, inputs, options.rounds):
                results.save(options.save, "shapes", name, result)
                ratios[name] = result["ratio"]
            inputs.unlink()
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        print(f"\nThe fastest peer's time over numflow's, on {len(ratios)} shapes:")
        print(f"geometric mean {mean:.2f}x (target 1x, {'met' if mean > 1 else 'MISSED'})")
        print(f"worst {min(ratios.values()):.2f}x, best {max(ratios.values()):.2f}x")
        for name in sorted((name for name in ratios if ratios[name] < 1), key=ratios.get):
            print(f"loses on {name}, {ratios[name]:.2f}x: {WORKLOADS[name]}")


if __name__ == "__main__":
    main()
