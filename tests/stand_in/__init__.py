"""A stand-in for NVIDIA's driver and cuBLAS, for machines that have no GPU.

It is loaded as `libcuda.so.1`, so all of numflow and NVIDIA's own bindings run as they do on a GPU.
It has two ways to run a kernel. `simulator.py` runs its source on Numba's CUDA simulator, and looks
for races and stray accesses. `host.py` runs what Numba compiles it to, at full size.
"""
