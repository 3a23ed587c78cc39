import collections
import os
import signal
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import numflow as nf
from numflow.compiler import store

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=12, derandomize=True, **_COMMON)
settings.register_profile("fuzz", max_examples=150, derandomize=False, print_blob=True, **_COMMON)
# For benchmarks/hardware.py. Shrinking a failure would compile kernels for minutes.
_UNSHRUNK = Phase.explicit, Phase.generate
settings.register_profile("hardware", settings.get_profile("quick"), phases=_UNSHRUNK)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ["NUMFLOW_PLUGINS"] = os.environ["NUMFLOW_PROGRESS"] = "0"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.


def _emptying_the_store(method):
    def patched(*arguments, **options):
        store.clear()
        return method(*arguments, **options)

    return patched


# A patch may change how plans or tables are made. Stored ones would then hide it, or outlast it.
for _owner, _names in (pytest.MonkeyPatch, "setattr undo"), (mock._patch, "__enter__ __exit__"):
    for _name in _names.split():
        setattr(_owner, _name, _emptying_the_store(getattr(_owner, _name)))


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
