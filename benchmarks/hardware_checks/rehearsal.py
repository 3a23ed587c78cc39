"""contestants.py for a rehearsal, in which numflow's GPU is the tests' stand-in."""

import contextlib
import runpy
import sys

from hardware_checks.processes import ROOT


def standing_in():
    """A context in which device="cuda" runs its compiled kernels on this processor."""
    sys.path.insert(0, str(ROOT / "tests"))
    import gpus

    return gpus.using("host")


if __name__ == "__main__":
    with standing_in() if sys.argv[1] == "numflow" else contextlib.nullcontext():
        runpy.run_module("contestants", run_name="__main__")
