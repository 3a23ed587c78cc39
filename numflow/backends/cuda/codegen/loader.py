"""From a kernel's source to its machine code: from disk, or by compiling."""

from __future__ import annotations

import collections
import functools
import hashlib
import os

from numflow.backends import cache
from numflow.backends.cuda import FINGERPRINT
from numflow.backends.cuda.codegen import user_call
from numflow.backends.cuda.codegen.source import KernelSource
from numflow.backends.fingerprint import installed_version
from numflow.errors import UnavailableError

counts: collections.Counter[str] = collections.Counter()  # Kernels "compiled" and "loaded".
unassembled: dict[str, str] = {}  # By entry point: why its image is PTX, and not a cubin.

_folder = functools.cache(cache.find_folder)


@functools.cache
def _fingerprint() -> str:
    """Everything besides a kernel's source and the GPU that its code depends on."""
    packages = "numba", "numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink"
    facts = (
        FINGERPRINT.digest,
        [installed_version(package) for package in packages],
        [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")],
    )
    return repr(facts)


def machine_code(kernel: KernelSource, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The name of the entry point, and an image for the driver to load."""
    key = hashlib.sha256(f"{_fingerprint()}{capability}{kernel!r}".encode()).hexdigest()[:40]
    folder = _folder() if FINGERPRINT.is_current() and user_call.may_be_cached(kernel) else None
    if folder and (entry := cache.read(folder, key)):
        counts["loaded"] += 1
        name, _, image = entry.partition(b"\0")
        return name.decode(), image
    user_call.define(kernel)
    try:
        from numflow.backends.cuda.codegen import jit  # With a warm cache, Numba is never imported.

        symbol, ptx = jit.compile_ptx(kernel, f"kernel_{key}", capability)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(
            "numba-cuda {} could not compile a kernel for sm_{}{} ({}: {}). numflow's extra, as in "
            "'.[cuda]', installs all that it needs.".format(
                installed_version("numba-cuda"), *capability, type(error).__name__, reason
            )
        ) from error
    counts["compiled"] += 1
    try:
        image = jit.assemble(ptx, capability)
    except RuntimeError as error:
        # The driver may take the PTX. It is not cached: another process may have a good nvJitLink.
        unassembled[symbol] = (
            f"The driver got PTX, because the kernel could not be assembled: {error}\nnvJitLink "
            f"must be as new as NVVM {installed_version('nvidia-nvvm')}: upgrade "
            "nvidia-nvjitlink, and load no older one first, as a PyTorch or JAX for CUDA 12 does."
        )
        return symbol, ptx.encode() + b"\0"
    # Compiling may have imported a newer file.
    if folder and FINGERPRINT.is_current() and user_call.may_be_cached(kernel):
        cache.write(folder, key, symbol.encode() + b"\0" + image)
    return symbol, image
