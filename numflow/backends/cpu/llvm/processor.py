"""The processor that kernels are compiled for."""

from __future__ import annotations

import contextlib
import functools
import os
import platform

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
        if os.environ.get("NUMBA_ENABLE_AVX") == "0":
            features = features.replace("+avx", "-avx")
    return name or binding.get_host_cpu_name(), features


def has(feature: str) -> bool:
    """Whether the target has a feature, under LLVM's name for it."""
    return f"+{feature}" in target()[1].split(",")


@functools.cache
def vector_bytes() -> int:
    """The size of the target's widest vector register."""
    return 64 if has("avx512f") else 32 if has("avx") else 16
