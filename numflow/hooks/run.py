"""What hooks are given, and give back, around a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numflow.runtime.session import Session


@dataclass(frozen=True, eq=False)
class SessionRunArgs:
    """What a hook adds to a run, or what the caller asked for, in the terms of `Session.run`."""

    fetches: Any = None
    feeds: Mapping[Any, Any] | None = None
    targets: Any = ()


@dataclass(frozen=True, eq=False)
class SessionRunResult:
    """`values` holds the hook's own fetches, in their nesting. They are the hook's to keep."""

    values: Any = None
    run_metadata: Any = None


class SessionRunContext:
    """One run, as all of its hooks see it.

    Attributes:
        args: What the caller asked for.
        session: The bare session, whose runs call no hooks.
        step: The global step before the run.
    """

    def __init__(self, args: SessionRunArgs, session: Session, step: int) -> None:
        self.args, self.session, self.step = args, session, step
        self._can_advance = True

    @property
    def stop_requested(self) -> bool:
        return self.session._engine.stop_requests > 0

    def request_stop(self) -> None:
        """Ends training. This run still completes, and the other hooks still see it."""
        self.session.request_stop()
