"""Ray as a `Cluster`. Ray does the transport, the placement and the restarts."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import math
import os
import re
import shutil
import signal
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError

from numflow import _system
from numflow.backends import registry
from numflow.distributed.cluster import Ref
from numflow.distributed.job_spec import JobSpec
from numflow.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

_OLDEST = 2, 61  # The first version whose clusters ask for a token by default.
_FOR_EVER = -1
# A gRPC server answers the preface with a frame whose fourth byte says that it holds settings.
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_COLOURS = re.compile(r"\x1b\[[0-9]*m")


class Ray:
    """A `Cluster` of Ray actors. A worker reserves `cpus` and `gpus`, and a server nothing."""

    def __init__(self, cpus: float, gpus: float) -> None:
        self._cpus, self._gpus = cpus, gpus

    def spawn(self, kind: type, index: int, device: str | None) -> Any:
        options: dict[str, Any] = {
            "num_cpus": self._cpus if device else 0,
            "num_gpus": self._gpus if device and registry.find(device).uses_gpu else 0,
            "max_restarts": _FOR_EVER,
            "scheduling_strategy": "DEFAULT" if device else "SPREAD",
        }
        return ray.remote(**options)(kind).remote(index)

    def call(
        self, actor: Any, method: str, *arguments: Any, results: int = 1, retries: bool = True
    ) -> Any:
        options = {"num_returns": results, "max_task_retries": _FOR_EVER if retries else 0}
        return getattr(actor, method).options(**options).remote(*arguments)

    def put(self, value: Any) -> Ref:
        try:
            return ray.put(value)
        except TypeError as error:
            message = f"build and worker_hooks must pickle, with all that they refer to. {error}"
            raise InvalidArgumentError(message) from error

    def wait(self, refs: Sequence[Ref], count: int, seconds: float | None) -> list[Ref]:
        ready, _ = ray.wait(list(refs), num_returns=count, timeout=seconds, fetch_local=False)
        return list(ready)

    def get(self, ref: Ref) -> Any:
        try:
            return ray.get(ref)
        except RayError as caught:
            error: Any = caught
        while isinstance(error, RayTaskError):  # These nest if an argument failed.
            error.cause.add_note(_COLOURS.sub("", str(error)))  # The remote traceback.
            error = error.cause
        if isinstance(error, _LOSSES):
            raise UnavailableError(str(error))
        raise error

    def end(self, actor: Any) -> None:
        ray.kill(actor)


_LOSSES = (
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
)


@contextlib.contextmanager
def connected(address: str | None, job: JobSpec) -> Iterator[Ray]:
    """Connects to Ray, or starts it, for the block.

    A connection that the caller made stays open, and only a cluster that was started here is ended.
    """
    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < _OLDEST:
        raise FailedPreconditionError(
            f"Ray {ray.__version__} is too old, and starts clusters that are open to anyone. "
            f"numflow needs {_OLDEST[0]}.{_OLDEST[1]} or later: install its extra 'ray'."
        )
    if ray.is_initialized():
        if address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
            raise InvalidArgumentError(
                f"This process is connected to Ray at {current}, and so cannot use {address!r}. "
                "Leave the address out to train there."
            )
        yield Ray(job.threads, 1)
    elif address in (None, "local"):
        with _on_loopback(), _leaving_no_trace():
            folder = _start()
            gpus = ray.cluster_resources().get("GPU", 0)
            # All workers fit on the one machine: they share its cores and its GPUs.
            yield Ray(0, gpus and 1 / math.ceil(job.workers / gpus))
        _remove(folder)  # After an error the folder stays, for its logs.
    else:
        with _leaving_no_trace():
            _join(address, job.timeout)
            yield Ray(job.threads, 1)


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """After the block, disconnects and restores what `ray.init` would change for good."""
    with contextlib.ExitStack() as stack:
        if _system.is_main_thread():
            handler = signal.getsignal(_system.STOP_SIGNAL) or signal.SIG_DFL
            stack.callback(signal.signal, _system.STOP_SIGNAL, handler)
        for name in "PYTHONBREAKPOINT", "RAY_USAGE_STATS_ENABLED":
            stack.callback(_set_variable, name, os.environ.get(name))
        stack.callback(ray.shutdown, wait_for_processes=True)
        yield


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Tells Ray that there is no cluster, which is its default on macOS and Windows.

    Otherwise Ray replaces 127.0.0.1 by the machine's network address, and listens everywhere. Its
    own processes read the setting from the environment; this process has read it already.
    """
    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    variable, constant = os.environ.get(name), ray_constants.ENABLE_RAY_CLUSTER
    try:
        os.environ[name], ray_constants.ENABLE_RAY_CLUSTER = "0", False
        if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
            raise FailedPreconditionError(
                f"Ray {ray.__version__} would listen on {address}, and not on loopback only. Start "
                "Ray yourself, or use the address 'threads'."
            )
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = constant
        _set_variable(name, variable)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _start() -> Path:
    """Starts a cluster on this machine, and returns the folder of its logs and sockets."""
    if (mode := os.environ.get("RAY_AUTH_MODE", "token")).lower() != "token":
        raise FailedPreconditionError(
            f"RAY_AUTH_MODE is {mode!r}, which would let anyone who can reach this machine run "
            "code on it. Unset it and start Python again, or start Ray yourself."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    context = ray.init("local", num_cpus=0, include_dashboard=False, logging_level=logging.WARNING)
    return Path(context.address_info["session_dir"])


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if (link := folder.with_name("session_latest")).samefile(folder):
            link.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _join(address: str, timeout: float | None) -> None:
    try:
        if (url := urlsplit(f"//{address}")).port:
            _check_address(url.hostname, url.port, timeout)
        ray.init(address, logging_level=logging.WARNING)
    except OSError as error:
        raise UnavailableError(f"Cannot connect to Ray at {address!r}: {error}") from error
    except ValueError as error:
        raise InvalidArgumentError(f"{address!r} is no address of Ray: {error}") from error


def _check_address(host: str | None, port: int, timeout: float | None) -> None:
    """Raises `OSError` unless a gRPC server answers at the address.

    At a wrong address Ray would keep trying for 13 minutes, and ignore signals for much of that.
    """
    with socket.create_connection((host, port), timeout) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return
        connection.sendall(_HTTP2_PREFACE)
        with connection.makefile("rb") as answer:
            if answer.read(4)[3:] != _HTTP2_SETTINGS:
                raise ConnectionError(
                    "something else answers there. Give the head's --port, not its dashboard's; "
                    "if the cluster has TLS, set RAY_USE_TLS."
                )
