"""What numflow-health's hooks cost on the tiny MLP, timed as in hooks.py."""

import argparse
import logging
import tempfile
from pathlib import Path

from hooks import TINY, numflow, race, ratio, verdict
from numflow_health import Health, SpikeRollback
from workloads import read_inputs, write_inputs

MAX_COST = 0.03
EVERY = 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    rounds = parser.parse_args().rounds
    sets = {
        "no hooks": [],
        "health": [Health(every=EVERY, log=False)],
        "health, logging to a file": [Health(every=EVERY)],
        "spike_rollback": [SpikeRollback(every=EVERY, factor=1e9)],
    }
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(TINY, path := Path(folder, "tiny.npz"))
        inputs = read_inputs(path)
        logging.getLogger("numflow").addHandler(logging.FileHandler(Path(folder, "log")))
        times = race({name: numflow(inputs, hooks) for name, hooks in sets.items()}, EVERY, rounds)
    for name in list(sets)[1:]:
        cost = ratio(times[name], times["no hooks"]) - 1
        target = f" (target under {MAX_COST:.0%}: {verdict(cost < MAX_COST)})" * ("health" in name)
        print(f"The cost of {name}, every {EVERY:,} steps: {cost:.1%}{target}.")


if __name__ == "__main__":
    main()
