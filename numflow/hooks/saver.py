"""The hook that saves checkpoints during training, and resumes from them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from numflow._arguments import integer
from numflow.errors import CancelledError, DataLossError
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunContext, SessionRunResult
from numflow.hooks.spec import hookimpl
from numflow.hooks.status import SessionStatus
from numflow.hooks.support import interrupts, sigterm
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger
from numflow.runtime.checkpoint_folder import Folder
from numflow.runtime.checkpoints import divergence, transfer
from numflow.runtime.checkpoints.file_format import as_path
from numflow.runtime.checkpoints.job import identity_of
from numflow.runtime.session import Session, delegate_of, engine_of


class CheckpointSaver(TriggeredHook):
    """Saves to `directory` on `trigger` and at the end, and keeps the newest `keep` (`None`: all).

    When the session opens, it restores the newest sound checkpoint there, and refuses one of
    another model, data or seed. It saves after the other hooks have seen a step, wherever it is
    listed, and on Ctrl-C. On SIGTERM it saves, and exits with status 143. It raises
    `NonFiniteError` in place of saving weights that have diverged.
    """

    saves_on_ctrl_c = defers_ctrl_c = True
    # The checkpoint from which the session's state descends, and how many times the user had set
    # the global step when that checkpoint was saved or restored.
    _tip: tuple[Path | None, int] = None, 0

    def __init__(
        self, directory: str | os.PathLike[str], trigger: HookTrigger, keep: int | None = 5
    ) -> None:
        super().__init__(trigger)
        self.directory = as_path(directory)
        self.keep = None if keep is None else integer("keep", keep, 1)
        self._session: Session | None = None
        self._folder = Folder(self.directory)
        self._saved: int | None = None  # The fingerprint of the state last saved or restored.

    @hookimpl(specname="after_session_creation", wrapper=True, tryfirst=True)
    def _resume(self, session: Session) -> Generator[None, Any, Any]:
        """Restores the newest checkpoint before any hook starts. One saver does it for all."""
        savers = [x for x in SessionStatus(session).hooks if isinstance(x, CheckpointSaver)]
        if savers[0] is self:
            _restore_newest(savers, session)
        return (yield)

    @hookimpl(trylast=True)
    def next_due(self, step: int) -> int | float | None:
        self._exit_if_terminated()  # `next_due` is called between runs, when the state is whole.
        return super().next_due(step)

    @hookimpl(trylast=True)
    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        super().after_session_run(run_context, run_result)

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        self._save(session, even_unchanged=True)

    def after_last_step(self, session: Session) -> None:
        """Does nothing: the last checkpoint is written in `end`."""

    @hookimpl(trylast=True)
    def end(self, session: Session) -> None:
        self._save(session)
        self._exit_if_terminated()

    @hookimpl(trylast=True)
    def on_error(self, session: Session, error: BaseException) -> None:
        if self._session is not session or self._saved is None:  # The session never opened.
            return
        if isinstance(error, SystemExit) and sigterm.has_arrived:
            self._save(session)  # Another saver was the first to see the SIGTERM.
        elif isinstance(error, KeyboardInterrupt):
            if (cut_off := interrupts.cut_off(error)) is None:
                self._save(session)
            outcome = f"not saved: Ctrl-C cut off {cut_off}" if cut_off else "saved after Ctrl-C"
            log(f"step {engine_of(session).step}: {outcome} ({self.directory})")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_folder": Folder(self.directory)}

    def _exit_if_terminated(self) -> None:
        """Saves and ends the process, if SIGTERM has arrived."""
        if sigterm.has_arrived and self._session is not None:
            self._save(self._session)
            step = engine_of(self._session).step
            log(f"step {step}: saved to {self.directory} after SIGTERM")
            sigterm.leave(self)

    def _save(self, session: Session, even_unchanged: bool = False) -> None:
        """Writes a checkpoint if the state has changed, and removes old checkpoints."""
        SessionStatus(session).complete_calls()
        # A fingerprint detects changes: accumulating and setting weights leave the step alone.
        engine, folder = engine_of(session), self._folder
        arrays, notes = transfer.gather(engine)
        fingerprint = transfer.fingerprint(engine.graph, arrays, notes)
        if fingerprint == self._saved and not even_unchanged:
            return
        divergence.require_finite(engine, None, f"save to {folder.path}", arrays)
        identity, (tip, seen) = identity_of(engine), self._tip
        jumps = identity.jumps[seen:]
        fork = min(jumps, default=engine.step)
        file = folder.add(engine.step, identity.id, arrays, notes, None if jumps else tip, fork)
        self._tip = file, len(identity.jumps)
        self._saved = fingerprint
        if self.keep is not None:
            folder.prune(identity.id, identity.predates_ids, self.keep)

    def _claim_folder(self, session: Session) -> int:
        """Locks the folder for `session`, and returns the step of its newest file, or -1."""
        if self._session is not session:
            folder = Folder(self.directory)
            folder.claim()
            self._folder, self._session, self._saved = folder, session, None
            self._tip = None, 0
            SessionStatus(session).call_on_close(lambda: self._release_folder(session))
            sigterm.watch(
                self, lambda: engine_of(session).stops.cancel_waits(CancelledError("SIGTERM came."))
            )
        self._folder.forget()
        return max((entry.step for entry in self._folder.entries()), default=-1)

    def _release_folder(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            self._folder.release()
            sigterm.unwatch(self)


def _restore_newest(savers: Sequence[CheckpointSaver], session: Session) -> None:
    """Locks the savers' folders, and restores the newest checkpoint among them."""
    engine, furthest = (
        engine_of(session),
        max(savers, key=lambda saver: saver._claim_folder(session)),
    )
    if newest := furthest._folder.newest():
        engine.catch_up()
        transfer.restore(engine, *newest, same_job=True)
        delegate_of(session).after_restore(is_whole=True)
        log(f"step {engine.step}: restored {newest[0]}")
        furthest._tip = newest[0], len(identity_of(engine).jumps)
    for saver in savers:
        with contextlib.suppress(DataLossError):  # Only the furthest folder has to be sound.
            if saver is not furthest and (own := saver._folder.newest()):
                transfer.require_same_job(engine, *own)
    # After a recovery that found no checkpoint, the state in memory still needs saving.
    if newest or furthest._saved is None:
        fingerprint = transfer.fingerprint(engine.graph, *transfer.gather(engine))
        for saver in savers:
            saver._saved = fingerprint
