"""A session's stop requests, and the waiting runs that a stop or an error cancels."""

from __future__ import annotations

from numflow.errors import CancelledError
from numflow.runtime.accumulators.waits import Canceller


class Stopped(CancelledError):
    """A stop request ended a wait of one of a loop's runs."""


class Stops:
    """Counts a session's stop requests, and cancels the runs that are waiting in host ops.

    Stops are counted, because a loop that does not train ignores those made before it began.
    No method takes a lock, so any thread or signal handler may call them.

    Attributes:
        count: The number of stop requests in force. Only this class changes it.
    """

    def __init__(self) -> None:
        self.count = 0
        self._watched: dict[Canceller, int | None] = {}
        self._requesters: dict[int, object] = {}  # By id, since two hooks may be equal.

    def request(self, by: object = None) -> None:
        """Adds a stop request, unless one of the requester `by` is in force."""
        if by is not None:
            if self.is_requested_by(by):
                return
            self._requesters[id(by)] = by
        self.count += 1
        self._cancel_stopped_runs()

    def is_requested_by(self, by: object) -> bool:
        return id(by) in self._requesters

    def withdraw(self, by: object) -> None:
        """Takes back the stop request of `by`, if it has made one."""
        if self._requesters.pop(id(by), None) is not None:
            self.count -= 1

    def withdraw_all(self) -> None:
        """Takes back every stop request, so that the session can train again."""
        self.count = 0
        self._requesters.clear()

    def cancel_waits(self, error: CancelledError) -> None:
        """Makes every run with host ops that is in progress raise `error` when it waits."""
        for canceller in self._watched.copy():
            canceller.cancel(error)

    def watch(self, canceller: Canceller, stops_ignored: int | None) -> None:
        """Registers a run. It is cancelled once there are more than `stops_ignored` stop requests.

        With `None`, as for a run outside a loop, only `cancel_waits` cancels the run.
        """
        self._watched[canceller] = stops_ignored
        self._cancel_stopped_runs()

    def unwatch(self, canceller: Canceller) -> None:
        self._watched.pop(canceller, None)

    def _cancel_stopped_runs(self) -> None:
        for canceller, ignored in self._watched.copy().items():
            if ignored is not None and self.count > ignored:
                canceller.cancel(Stopped("A stop was requested."))
