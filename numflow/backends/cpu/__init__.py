"""The CPU back end.

Every kernel is a single-threaded Numba `cfunc` that takes the address of a table of int64 words.
Threads get tables for different slices of the same call.
"""

import pkgutil

from numflow.backends.base import Exit
from numflow.backends.fingerprint import Fingerprint
from numflow.ops import hashing

# Taken here, before any of the package's modules is imported.
FINGERPRINT = Fingerprint(
    (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")), Exit, hashing
)
