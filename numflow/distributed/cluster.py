"""The interface to the place where workers and servers run, and its implementation on threads."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

Ref = Any  # Stands for a value that may be elsewhere, or not yet made.


class Cluster(Protocol):
    """Hosts actors and carries their calls.

    An actor that dies is replaced by a new one, which knows only its index.
    """

    def spawn(self, kind: type, index: int, device: str | None) -> Any:
        """Starts an actor that holds `kind(index)`, on a machine that has `device` if given."""

    def call(
        self, actor: Any, method: str, *arguments: Any, results: int = 1, retries: bool = True
    ) -> Any:
        """Starts a call, and returns a ref to its result, or a list of refs to several.

        An actor takes its calls in order, and gets values in place of any refs among the arguments.
        With `retries`, a call whose fate is not known is sent again.
        """

    def put(self, value: Any) -> Ref: ...

    def wait(self, refs: Sequence[Ref], count: int, seconds: float | None) -> list[Ref]:
        """Returns the refs that are ready, once `count` (1 or all) are or the time is up."""

    def get(self, ref: Ref) -> Any:
        """Returns the value, or raises the call's error; `UnavailableError` if it was lost."""

    def end(self, actor: Any) -> None: ...


class Threads:
    """A `Cluster` in which each actor is a thread of this process."""

    def spawn(self, kind: type, index: int, device: str | None) -> Any:
        name = f"numflow-{kind.__name__.lower()}-{index}"
        return kind(index), ThreadPoolExecutor(1, name)

    def call(
        self, actor: Any, method: str, *arguments: Any, results: int = 1, retries: bool = True
    ) -> Any:
        refs: list[Future[Any]] = [Future() for _ in range(results)]

        def run() -> None:
            try:
                values = [x.result() if isinstance(x, Future) else x for x in arguments]
                result = getattr(actor[0], method)(*values)
            except BaseException as error:
                for ref in refs:
                    ref.set_exception(error)
                return
            for ref, value in zip(refs, result if results > 1 else [result], strict=True):
                ref.set_result(value)

        actor[1].submit(run)
        return refs if results > 1 else refs[0]

    def put(self, value: Any) -> Ref:
        ref: Future[Any] = Future()
        ref.set_result(value)
        return ref

    def wait(self, refs: Sequence[Ref], count: int, seconds: float | None) -> list[Ref]:
        until = "FIRST_COMPLETED" if count == 1 else "ALL_COMPLETED"
        concurrent.futures.wait(refs, seconds, until)
        return [ref for ref in refs if ref.done()]

    def get(self, ref: Ref) -> Any:
        return ref.result()

    def end(self, actor: Any) -> None:
        """Lets the actor's thread end once its calls have returned. A thread cannot be killed."""
        actor[1].shutdown(wait=False)
