"""Saving checkpoints as training goes, and resuming from them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from numflow._arguments import integer
from numflow.errors import CancelledError
from numflow.hooks import sigterm
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunResult
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger
from numflow.runtime import checkpoint_file, checkpoints
from numflow.runtime.checkpoint_file import as_path
from numflow.runtime.checkpoint_folder import Folder
from numflow.runtime.session import Session


class CheckpointSaver(TriggeredHook):
    """Saves to `directory` on `trigger` and at the end, and keeps the newest `keep` (`None`: all).

    When the session opens, it restores the newest sound checkpoint there. It saves after the other
    hooks have seen a step, wherever it is listed. On SIGTERM it saves, and exits with status 143.
    """

    def __init__(
        self, directory: str | os.PathLike[str], trigger: HookTrigger, keep: int | None = 5
    ) -> None:
        super().__init__(trigger)
        self.directory = as_path(directory)
        self.keep = None if keep is None else integer("keep", keep, 1)
        self._session: Session | None = None
        self._folder = Folder(self.directory)
        self._saved: int | None = None  # The fingerprint of what needs no saving.

    def next_due(self, step: int) -> int | float | None:
        self._exit_if_terminated()  # This is asked between runs, once all hooks are done.
        return super().next_due(step)

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        self._save_if_changed(session)

    def end(self, session: Session) -> None:
        self._save_if_changed(session)
        self._exit_if_terminated()

    def on_error(self, session: Session, error: BaseException) -> None:
        if isinstance(error, SystemExit) and sigterm.has_arrived and self._session is not None:
            self._save_if_changed(session)  # Another saver was the first to see it.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_folder": Folder(self.directory)}

    def _exit_if_terminated(self) -> None:
        if sigterm.has_arrived and self._session is not None:
            self._save_if_changed(self._session)
            log(f"step {self._session._engine.step}: saved to {self.directory} after SIGTERM")
            sigterm.leave(self)

    def _save_if_changed(self, session: Session) -> None:
        # The step does not tell: accumulation leaves it alone, as does setting the weights.
        contents, step = checkpoints.gather(session._engine), session._engine.step
        if (fingerprint := checkpoints.fingerprint(*contents)) != self._saved:
            checkpoint_file.write(self._folder.file_for(step), *contents)
            self._saved = fingerprint
            self._folder.prune(step, self.keep)

    def _claim(self, session: Session) -> int:
        """Takes the folder, and returns the step of its newest file."""
        if self._session is not session:
            folder = Folder(self.directory)
            folder.claim()
            self._folder, self._session, self._saved = folder, session, None
            sigterm.watch(
                self, lambda: session._engine.cancel_waits(CancelledError("SIGTERM came."))
            )
        return max((step for step, _ in self._folder.files()), default=-1)

    def _release(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            self._folder.release()
            sigterm.unwatch(self)


def restore_newest(savers: Sequence[CheckpointSaver], session: Session) -> None:
    """Comes before any hook's `after_session_creation`."""
    if not savers:
        return
    furthest = max(savers, key=lambda saver: saver._claim(session))
    if newest := furthest._folder.newest():
        session._engine.catch_up()
        _, unused = checkpoints.restore(session._engine, *newest)
        session._resumed()
        log(f"step {session._engine.step}: restored {newest[0]}")
        if unused:
            message = f"The graph has no place for {checkpoints.listing(unused)} of {newest[0]}."
            warnings.warn(message, stacklevel=2)
    if newest or furthest._saved is None:  # Not so in a recovery that had nothing to go back to.
        fingerprint = checkpoints.fingerprint(*checkpoints.gather(session._engine))
        for saver in savers:
            saver._saved = fingerprint
