"""How much memory the process takes to be free."""

import resource

import psutil
import pytest

from numflow import _memory, _system
from numflow.errors import ResourceExhaustedError

MIB = 2**20


def version_2(folder, limit, used, cached):
    stat = f"anon 1\nactive_file {cached * MIB // 2}\ninactive_file {cached * MIB // 2}"
    files = {"max": limit * MIB if limit else "max", "current": used * MIB, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def version_1(folder, limit, used, cached):
    stat = f"active_file 0\ntotal_active_file {cached * MIB}\ntotal_inactive_file 0"
    files = {"limit_in_bytes": limit * MIB, "usage_in_bytes": used * MIB, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", version_2(".", 320, 285, 200), 235),  # A mapped file can be reclaimed.
        ("0::/job/step", version_2("job", 100, 70, 0) | version_2("job/step", None, 5, 0), 30),
        ("0::/job/step", version_2("job", 100, 9, 0) | version_2("job/step", 50, 5, 0), 45),
        ("0::/not/seen", version_2(".", 64, 70, 0), 0),
        ("4:memory:/job\n0::/", version_1("job", 90, 80, 30) | version_1(".", 2**43, 99, 0), 40),
    ],
)
def test_the_tightest_control_group_decides(tmp_path, monkeypatch, groups, files, free):
    monkeypatch.setattr(_system, "_ROOT", tmp_path)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _memory.available() == free * MIB


def test_a_limit_on_address_space_counts(monkeypatch):
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 100 * MIB}
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: [limits.get(kind, resource.RLIM_INFINITY)] * 2
    )
    assert _memory.available() == pytest.approx(100 * MIB, abs=20 * MIB)
    with pytest.raises(ResourceExhaustedError, match=r"needs 0\.20 GiB"):
        _memory.require(200 * MIB, str)
