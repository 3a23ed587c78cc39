"""The processor that kernels are compiled for."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

from llvmlite import binding

from numflow import _control_groups

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_QUOTA_FILES = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}


@functools.cache
def target() -> tuple[str, str]:
    """The CPU's name and features, with the overrides that Numba takes from the environment."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else None)
    if features is None:
        features = ""
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell on some systems.
            features = binding.get_host_cpu_features().flatten()
        if os.environ.get("NUMBA_ENABLE_AVX") == "0":
            features = features.replace("+avx", "-avx")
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
    least = math.inf
    for version, folder in _control_groups.folders("cpu", root):
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            words = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split()
            quota, period = map(int, words)
            least = min(least, quota / period) if quota > 0 else least
    return least
