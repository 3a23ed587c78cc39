"""The description of a job that the chief sends to its workers and servers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numflow.graph.core import Operation


class JobSpec(NamedTuple):
    """The checked arguments of `train`. Each update uses `needed` of the `workers`' gradients."""

    build: Callable[[int, int], Operation]
    worker_hooks: Callable[[int], Iterable[Any]] | None
    workers: int
    needed: int
    servers: int
    device: str
    threads: int
    timeout: float | None
