"""The CPU back end's entry in the registry."""

from __future__ import annotations

from numflow.backends.cpu.device import CpuDevice
from numflow.backends.cpu.running_sums import CpuDenseSum, CpuSparseSum
from numflow.backends.interface import Backend
from numflow.graph.dtypes import DType


class CpuBackend(Backend, kind="cpu"):
    """The device "cpu"."""

    def open(self, threads: int | None) -> CpuDevice:
        return CpuDevice(threads)

    def dense_sum(self, dtype: DType) -> CpuDenseSum:
        return CpuDenseSum(dtype)

    def sparse_sum(self, dtype: DType) -> CpuSparseSum:
        return CpuSparseSum(dtype)
