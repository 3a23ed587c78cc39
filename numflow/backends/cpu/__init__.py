"""The CPU back end.

Every kernel is a single-threaded Numba `cfunc` that takes the address of a table of int64 words.
Threads get tables for different slices of the same call.
"""

import pkgutil

from numflow import _system
from numflow.backends.fingerprint import Fingerprint
from numflow.backends.interface import Exit
from numflow.ops.stateful import hashing

# Taken here, before any module of the package or of its subpackages is imported.
FINGERPRINT = Fingerprint(
    (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")),
    Exit,
    hashing,
    _system,
)
