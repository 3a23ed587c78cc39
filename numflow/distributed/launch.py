"""`train`, the entry point of distributed training."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from numflow._arguments import integer, real
from numflow.backends import registry
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Operation
from numflow.runtime.session import MAX_THREADS, Session

MAX_WORKERS = 4096
_FOR_EVER_SECONDS = 1e6  # Much longer timeouts overflow the clocks of locks and sockets.


def train(
    build: Callable[[int, int], Operation],
    workers: int,
    *,
    backup_workers: int = 0,
    hooks: Iterable[Any] = (),
    worker_hooks: Callable[[int], Iterable[Any]] | None = None,
    address: str | None = None,
    servers: int = 1,
    device: str = "cpu",
    threads: int = 1,
    timeout: float | None = 120.0,
    plugins: bool = True,
) -> Session:
    """Trains until a hook stops it or the data ends, and returns a session with the result.

    Args:
        build: `build(index, workers)` makes a graph that reads that shard of the data, and returns
            what an optimizer's `minimize` gave. It is called here first, and then by each worker
            and server.
        backup_workers: How many of the `workers` a step does not wait for.
        hooks: The hooks of this process, the chief. They run as in a `MonitoredSession`.
        worker_hooks: `worker_hooks(index)` makes that worker's own hooks.
        address: A Ray cluster's address, or "threads" for threads of this process. The default is
            the Ray that this process is connected to, or else a new one on this machine.
        servers: How many parameter servers share the variables.
        device, threads: Each worker's device and number of threads.
        timeout: The longest wait for a step's gradients, in seconds, or `None`.
    """
    # Imported here, so that `import numflow` does not pay for them.
    from numflow.distributed import chief, cluster, coordinator, job_spec, split_graph

    if not callable(build):
        raise InvalidArgumentError(f"build must be a function that makes a graph, not {build!r}.")
    if not (worker_hooks is None or callable(worker_hooks)):
        raise InvalidArgumentError(
            f"worker_hooks must be a function from a worker's index to hooks, not {worker_hooks!r}."
        )
    if not (address is None or (isinstance(address, str) and address)):
        raise InvalidArgumentError(f"address must be like 'host:6379', not {address!r}.")
    if timeout is not None and not real("timeout", timeout):
        raise InvalidArgumentError("timeout must be above 0; None waits for ever.")
    registry.find(device)
    if ":" in device and address != "threads":
        raise InvalidArgumentError(
            f"Ray gives each worker its GPU, so the device cannot be {device!r}. Leave the number "
            "out, and choose GPUs with CUDA_VISIBLE_DEVICES where Ray is started."
        )
    workers = integer("workers", workers, 1, MAX_WORKERS)
    job = job_spec.JobSpec(
        build,
        worker_hooks,
        workers,
        workers - integer("backup_workers", backup_workers, 0, workers - 1),
        integer("servers", servers, 1, MAX_WORKERS),
        device,
        integer("threads", threads, 1, MAX_THREADS),
        timeout if timeout and timeout < _FOR_EVER_SECONDS else None,
    )
    if address != "threads" and not importlib.util.find_spec("ray"):
        raise FailedPreconditionError(
            "Training on several processes needs Ray: install numflow's extra 'ray', or use the "
            "address 'threads'."
        )
    split = split_graph.SplitGraph(job, 0)
    with contextlib.ExitStack() as stack:
        place: cluster.Cluster = cluster.Threads()
        if address != "threads":
            from numflow.distributed import on_ray

            place = stack.enter_context(on_ray.connected(address, job))
        rounds = coordinator.Coordinator(place, job, split)
        stack.push(lambda kind, error, traceback: rounds.close(error))
        return chief.lead(split, rounds, hooks, plugins)
