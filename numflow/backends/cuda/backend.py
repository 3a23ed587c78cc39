"""The CUDA back end's entry in the registry."""

from __future__ import annotations

from numflow.backends.cuda import driver
from numflow.backends.cuda.device import CudaDevice
from numflow.backends.cuda.running_sums import CudaDenseSum, CudaSparseSum
from numflow.backends.interface import Backend
from numflow.graph.dtypes import DType


class CudaBackend(Backend, kind="cuda"):
    """An NVIDIA GPU: "cuda", "cuda:1" for another than the first, "cuda+tf32" for TF32 matmuls."""

    suffix = r"(:[0-9]{1,4})?(\+tf32)?"
    uses_gpu = True

    def check(self) -> None:
        self._gpu()

    def open(self, threads: int | None) -> CudaDevice:
        return CudaDevice(self._gpu(), allows_tf32=self.name.endswith("+tf32"))

    def dense_sum(self, dtype: DType) -> CudaDenseSum:
        return CudaDenseSum(self._gpu(), dtype)

    def sparse_sum(self, dtype: DType) -> CudaSparseSum:
        return CudaSparseSum(self._gpu(), dtype)

    def _gpu(self) -> driver.Gpu:
        return driver.gpu(int(self.name.removesuffix("+tf32").partition(":")[2] or 0))
