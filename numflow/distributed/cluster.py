"""What the chief asks of the place where workers and servers run, and threads as such a place."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

Ref = Any  # Stands for a value that may be elsewhere, or not yet made.


class Cluster(Protocol):
    """An actor that dies is replaced by a new one, which knows only its index."""

    def spawn(self, kind: type, index: int, device: str | None) -> Any:
        """An actor that holds `kind(index)`. With a `device`, it is placed where there is one."""

    def call(
        self, actor: Any, method: str, *arguments: Any, results: int = 1, retries: bool = True
    ) -> Any:
        """A ref, or a list of several. An actor takes its calls in order, with values for refs.

        With `retries`, a call whose fate is not known is sent again.
        """

    def put(self, value: Any) -> Ref: ...

    def wait(self, refs: Sequence[Ref], count: int, seconds: float | None) -> list[Ref]:
        """Those that are ready, as soon as `count` are, which is 1 or all, or the time is up."""

    def get(self, ref: Ref) -> Any:
        """Raises the call's error, or `UnavailableError` if an actor or a value was lost."""

    def end(self, actor: Any) -> None: ...


class Threads:
    """Each actor is a thread of this process."""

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
        """A thread cannot be killed. One that is busy ends when its calls have returned."""
        actor[1].shutdown(wait=False)
