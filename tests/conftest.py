import collections
import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import numflow as nf

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=12, derandomize=True, **_COMMON)
settings.register_profile("fuzz", max_examples=150, derandomize=False, print_blob=True, **_COMMON)
# For benchmarks/hardware.py. Shrinking a failure would compile kernels for minutes.
_UNSHRUNK = Phase.explicit, Phase.generate
settings.register_profile("hardware", settings.get_profile("quick"), phases=_UNSHRUNK)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ["NUMFLOW_PLUGINS"] = os.environ["NUMFLOW_PROGRESS"] = "0"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.


@pytest.fixture
def graph():
    with nf.Graph(seed=0) as entered:
        yield entered


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_terminal_summary(terminalreporter):
    """Says how many tests were skipped for each reason."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(x.longrepr[2].removeprefix("Skipped: ") for x in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason}")
