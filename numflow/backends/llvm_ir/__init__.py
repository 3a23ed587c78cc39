"""Writing LLVM IR for arithmetic. Numba compiles through LLVM for the CPU and for CUDA alike."""

from numflow.backends.fingerprint import Fingerprint

# Part of each back end's fingerprint. It is taken before these modules are imported.
# The shared renderer is here too, since either back end may be the first to import it.
FINGERPRINT = Fingerprint(
    [f"{__name__}.routines", f"{__name__}.values", "numflow.backends.renderer"]
)
