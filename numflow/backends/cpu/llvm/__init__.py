"""Writing LLVM IR, compiling it with Numba, and loading the result."""
