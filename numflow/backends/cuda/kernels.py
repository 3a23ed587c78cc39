"""From a kernel's source to its machine code: from disk, or by compiling."""

from __future__ import annotations

import collections
import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

from numflow.backends.cpu import cache
from numflow.backends.cuda.source import Kernel
from numflow.errors import UnavailableError
from numflow.ops import hashing

counts: collections.Counter[str] = collections.Counter()  # Kernels "compiled" and "loaded".

_folder = functools.cache(cache.find_folder)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # It may come from a system's toolkit.
        return None


@functools.cache
def _fingerprint() -> str:
    """Everything besides a kernel's source and the GPU that its code depends on."""
    here = Path(__file__)
    files = here.with_name("jit.py"), here.with_name("library.py"), Path(hashing.__file__)
    packages = "numba", "numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink"
    facts = (
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in files],
        [_version(package) for package in packages],
        [os.environ.get(name) for name in ("NUMBA_OPT", "CUDA_HOME", "CUDA_PATH")],
    )
    return repr(facts)


def machine_code(kernel: Kernel, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The name of the entry point, and an image for the driver to load."""
    key = hashlib.sha256(f"{_fingerprint()}{capability}{kernel!r}".encode()).hexdigest()[:40]
    folder = _folder()
    if folder and (entry := cache.read(folder, key)):
        counts["loaded"] += 1
        name, _, image = entry.partition(b"\0")
        return name.decode(), image
    try:
        from numflow.backends.cuda import jit  # With a warm cache, Numba is never imported.

        symbol, ptx = jit.compile_ptx(kernel, f"kernel_{key}", capability)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(
            "numba-cuda {} could not compile a kernel for sm_{}{} ({}: {}). numflow's extra, as in "
            "'.[cuda]', installs all that it needs.".format(
                _version("numba-cuda"), *capability, type(error).__name__, reason
            )
        ) from error
    image = jit.assemble(ptx, capability)
    counts["compiled"] += 1
    if folder:
        cache.write(folder, key, symbol.encode() + b"\0" + image)
    return symbol, image
