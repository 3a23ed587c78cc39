"""The CUDA back end.

A bound plan becomes jobs (`jobs.py`), the jobs become a few kernels and cuBLAS calls
(`schedule.py`, `run.py`), and those are captured as a graph that `program.py` replays.
"""

from numflow.backends.fingerprint import Fingerprint
from numflow.ops.stateful import hashing

# What a kernel's code depends on besides its source. It is taken before those modules are imported.
FINGERPRINT = Fingerprint([f"{__name__}.codegen.jit", f"{__name__}.codegen.library"], hashing)
