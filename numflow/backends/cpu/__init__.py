"""The CPU back end.

Every kernel is a single-threaded Numba `cfunc` that takes the address of a table of int64 words.
Threads get tables for different slices of the same call. `kernels/` generates most kernels, and
`written/` has the others as plain Numba functions. `llvm/` compiles and loads them, and `run/`
divides the work among threads and runs it.
"""

import pkgutil

from numflow import _memory, _system
from numflow.backends import interface, llvm_ir, user_functions
from numflow.backends.fingerprint import Fingerprint
from numflow.ops.control import custom
from numflow.ops.stateful import hashing

# Taken here, before any module of this package or of its subpackages is imported. Whatever else
# shapes a kernel's code must be listed after the modules.
FINGERPRINT = Fingerprint(
    (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")),
    interface.Exit,
    interface.TIME_SLICE_SECONDS,
    custom.RETURNS,
    hashing,
    llvm_ir.FINGERPRINT,
    user_functions,
    _memory,
    _system,
)
