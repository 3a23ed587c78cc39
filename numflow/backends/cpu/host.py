"""The processor that kernels are compiled for."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

from llvmlite import binding

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def target() -> tuple[str, str]:
    """The CPU's name and features, with the overrides that Numba takes from the environment."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else None)
    if features is None:
        features = ""
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell on some systems.
            features = binding.get_host_cpu_features().flatten()
    return name or binding.get_host_cpu_name(), features


@functools.cache
def vector_bytes() -> int:
    features = target()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


def cores() -> int:
    """How many cores this process may keep busy: by its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, _quota(Path("/"))))


@functools.cache
def _quota(root: Path) -> float:
    """The least quota, in cores, of this process's control groups and those above them."""
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return math.inf
    least = math.inf
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":/")
        if not controllers:  # Version 2.
            names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for level in Path(group), *Path(group).parents:  # A container may see only the top.
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                least = min(least, quota / period) if quota > 0 else least
    return least
