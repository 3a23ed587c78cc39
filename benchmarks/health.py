"""What numflow-health's hooks cost on the tiny MLP, when they fire every 1,000 steps.

They are timed in two ways. Against a session without hooks, as in hooks.py, the figure includes all
that a hook costs, but the sessions take turns and so cool each other's caches. Within one session,
1,000 steps that end in a firing are compared with the 1,000 before them, which do not.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

from hooks import TINY, numflow, race, ratio, verdict
from numflow_health import Health, SpikeRollback
from workloads import read_inputs, write_inputs

MAX_COST = 0.03
STEPS = 1000
HOOKS = {
    "health": lambda every: Health(every=every, log=False),
    "health, logging to a file": lambda every: Health(every=every),
    "spike_rollback": lambda every: SpikeRollback(every=every),
}


def against_no_hooks(inputs, rounds):
    sets = {"no hooks": []} | {name: [make(STEPS)] for name, make in HOOKS.items()}
    times = race({name: numflow(inputs, hooks) for name, hooks in sets.items()}, STEPS, rounds)
    return {name: ratio(times[name], times["no hooks"]) - 1 for name in HOOKS}


def within_one_session(inputs, rounds):
    costs = {}
    for name, make in HOOKS.items():
        train, times = numflow(inputs, [make(2 * STEPS)]), []
        train(2 * STEPS)
        for _ in range(2 * rounds):
            start = time.perf_counter()
            train(STEPS)
            times.append(time.perf_counter() - start)
        costs[name] = ratio(times[1::2], times[::2]) - 1
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(TINY, path := Path(folder, "tiny.npz"))
        inputs = read_inputs(path)
        logging.getLogger("numflow").addHandler(logging.FileHandler(Path(folder, "log")))
        for method in against_no_hooks, within_one_session:
            for name, cost in method(inputs, rounds).items():
                target = f" (target under {MAX_COST:.0%}: {verdict(cost < MAX_COST)})"
                way = method.__name__.replace("_", " ")
                print(f"The cost of {name}, {way}: {cost:.1%}{target if 'health' in name else ''}.")


if __name__ == "__main__":
    main()
