"""From the name that a user gives to a device."""

from __future__ import annotations

from typing import Any

from numflow.backends.base import Device
from numflow.backends.cpu.device import CpuDevice
from numflow.errors import InvalidArgumentError, UnavailableError


def check_name(name: Any) -> None:
    """Refuses a device that does not exist or cannot be used."""
    if isinstance(name, str) and name.partition(":")[0] == "cuda":
        raise UnavailableError("This version of numflow has no CUDA back end; use device='cpu'.")
    if name != "cpu":
        raise InvalidArgumentError(f"There is no device {name!r}; use 'cpu'.")


def open_device(name: str, threads: int | None) -> Device:
    check_name(name)
    return CpuDevice(threads)
