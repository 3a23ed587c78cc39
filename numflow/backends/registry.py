"""From the name that a user gives to a device."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from numflow.backends.cpu.device import CpuDevice
from numflow.backends.interface import Device
from numflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numflow.backends.cuda.driver import Gpu

_GPU_NAME = re.compile(r"cuda(?::([0-9]{1,4}))?(?:\+tf32)?")


def parse_name(name: Any) -> int | None:
    """The number of the GPU, or `None` for the CPU."""
    if isinstance(name, str) and name == "cpu":
        return None
    if not isinstance(name, str) or not (match := _GPU_NAME.fullmatch(name)):
        raise InvalidArgumentError(
            f"There is no device {name!r}; use one like 'cpu', 'cuda', 'cuda:1' or 'cuda+tf32'."
        )
    return int(match[1] or 0)


def find_gpu(name: Any) -> Gpu | None:
    """`None` for the CPU. Refuses a device that does not exist or cannot be used."""
    if (number := parse_name(name)) is None:
        return None
    from numflow.backends.cuda import driver  # Only a GPU's users pay for the import.

    return driver.gpu(number)


def check_name(name: Any) -> None:
    find_gpu(name)


def open_device(name: str, threads: int | None) -> Device:
    if (gpu := find_gpu(name)) is None:
        return CpuDevice(threads)
    from numflow.backends.cuda.device import CudaDevice

    return CudaDevice(gpu, allows_tf32=name.endswith("+tf32"))
