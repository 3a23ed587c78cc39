"""The CUDA back end.

A bound plan becomes jobs (`codegen/jobs.py`). The jobs are packed into a few kernels and cuBLAS
calls (`codegen/packing.py`, `run/launches.py`), which `run/program.py` captures as a CUDA graph and
replays.
"""

import pkgutil

from numflow.backends import llvm_ir, user_functions
from numflow.backends.cuda import written
from numflow.backends.fingerprint import Fingerprint

# What a kernel's code depends on besides its source. It is taken before those modules are imported.
FINGERPRINT = Fingerprint(
    [
        f"{__name__}.codegen.jit",
        f"{__name__}.codegen.routines",
        f"{__name__}.codegen.user_jit",
        *(module.name for module in pkgutil.iter_modules(written.__path__, f"{written.__name__}.")),
    ],
    llvm_ir.FINGERPRINT,
    user_functions,
)
