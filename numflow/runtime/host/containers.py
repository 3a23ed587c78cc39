"""The registry of what a process's sessions share, such as accumulators, by container and name."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from numflow.errors import InvalidArgumentError


class Shared(Protocol):
    """An object in a container. `reset_containers` resets it."""

    def _reset(self) -> None: ...


S = TypeVar("S", bound=Shared)

lock = threading.RLock()
_shared: dict[tuple[str, str], Any] = {}


def check_names(container: Any, shared_name: Any) -> None:
    if not isinstance(container, str):
        raise InvalidArgumentError(f"container must be a string, not {container!r}.")
    if shared_name is not None and not isinstance(shared_name, str):
        raise InvalidArgumentError(f"shared_name must be a string, not {shared_name!r}.")


def find(container: str, name: str, make: Callable[[], S]) -> S | Any:
    """The object of that name, which `make` creates if there is none. It outlives sessions."""
    with lock:
        if (container, name) not in _shared:
            _shared[container, name] = make()
        return _shared[container, name]


def forget(container: str, name: str) -> None:
    with lock:
        del _shared[container, name]


def reset_containers(names: str | Iterable[str] = ("",)) -> None:
    """Cancels the waits on the accumulators in these containers, and forgets their state.

    Sessions live on, and find the accumulators empty and at step 0.
    """
    names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in names:
        check_names(name, None)
    with lock:
        found = [_shared.pop(key) for key in list(_shared) if key[0] in names]
    for shared in found:
        shared._reset()
