"""What hooks are given, and give back, around a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numflow.runtime.session import Session

if TYPE_CHECKING:
    from numflow.proto import RunOptions


@dataclass(frozen=True, eq=False)
class SessionRunArgs:
    """What a hook adds to a run, or what the caller asked for, in the terms of `Session.run`.

    `want_metadata` asks for the run's `RunMetadata`: a full trace, unless `options` say what.
    """

    fetches: Any = None
    feeds: Mapping[Any, Any] | None = None
    targets: Any = ()
    options: RunOptions | None = None
    want_metadata: bool = False


@dataclass(frozen=True, eq=False)
class SessionRunResult:
    """What a hook gets from a run.

    Attributes:
        values: The hook's own fetches, in their nesting. They are the hook's to keep.
        run_metadata: `None`, unless this hook asked for it.
        options: Those of the caller and all hooks, merged; `None` if nobody gave any.
    """

    values: Any = None
    run_metadata: Any = None
    options: RunOptions | None = None


class SessionRunContext:
    """One run, as all of its hooks see it.

    Attributes:
        args: What the caller asked for.
        session: The bare session, whose runs call no hooks.
        step: The global step before the run.
    """

    _can_advance = _trains = True
    _forecast: Callable[[], int | None] | None = None

    def __init__(self, args: SessionRunArgs, session: Session, step: int) -> None:
        self.args, self.session, self.step = args, session, step

    @property
    def last_step(self) -> int | None:
        """Where training should end, by `StopAtStep`, the loop's `steps` or the data, if known."""
        return self._forecast() if self._forecast else None

    @property
    def stop_requested(self) -> bool:
        return self.session._engine.stop_requests > 0

    def request_stop(self) -> None:
        """Ends training. This run still completes, and the other hooks still see it."""
        self.session.request_stop()
