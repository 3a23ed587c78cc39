"""Runs ray_cases.py in a network namespace with no way out: Ray probes cloud metadata addresses."""

import os
import subprocess
import sys
import tempfile

import platformdirs
import pytest
from support import ROOT

UNSHARE = ["unshare", "-n", "-u", *["-r"] * bool(os.geteuid())]
# The one device is loopback, with a second address. Having no route, Ray finds that one by the
# host's name, and takes it for the machine's network address.
SET_UP = "ip link set lo up && ip address add 192.0.2.1/32 dev lo && hostname 192.0.2.1"
ISOLATED = [*UNSHARE, "sh", "-c", f'{SET_UP} && exec "$@"', "sh"]


@pytest.mark.parametrize("group", ["TestOwnCluster", "TestTwoNodes"])
def test_in_a_namespace(group):
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"No network namespace can be made: {getattr(error, 'stderr', error)}")
    command = [*ISOLATED, sys.executable, "-m", "pytest", f"tests/slow/ray_cases.py::{group}"]
    with tempfile.TemporaryDirectory() as home:  # For Ray's token, logs and sockets.
        own = {"HOME": home, "RAY_TMPDIR": home, "XDG_CACHE_HOME": platformdirs.user_cache_dir()}
        env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | own
        env["RAY_worker_niceness"] = "0"  # At Ray's own 15, a busy machine starves them.
        env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
        assert subprocess.run(command, cwd=ROOT, env=env, timeout=1800).returncode == 0
