"""The hook that saves checkpoints during training, and resumes from them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from numflow._arguments import integer
from numflow.errors import DataLossError, InvalidArgumentError
from numflow.graph.core import Graph
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunContext, SessionRunResult
from numflow.hooks.spec import hookimpl
from numflow.hooks.support.status import SessionStatus
from numflow.hooks.support.watcher import Watcher
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger
from numflow.runtime.checkpoint_folder import Folder
from numflow.runtime.checkpoints.best import BestFiles
from numflow.runtime.checkpoints.file_format import as_path
from numflow.runtime.checkpoints.snapshots import Snapshot
from numflow.runtime.session import Session


class _BestKeeper(Watcher):
    """The part of a `CheckpointSaver` that saves after the best reports of a metric."""

    _title = "CheckpointSaver"
    files: BestFiles | None = None

    def __init__(self, monitor: str, mode: str | None, keep: int) -> None:
        super().__init__(monitor, 1, mode, 0)
        self.keep = integer("keep_best", keep, 1)

    def begin(self, graph: Graph) -> None:
        super().begin(graph)
        self.files = None

    def read_folder(self, session: Session, folder: Path) -> None:
        """Finds the files of the job that the session is running now."""
        job = session.job.id
        if self.files and (self.files.folder, self.files.owner) == (folder, job):
            return
        self.files = BestFiles(folder, job, self.monitor, self.mode, self.keep)
        for entry in self.files.ranking:
            self._record_if_best(self.files.value_of(entry), entry.step)

    def around_report(
        self, session: Session, step: int, metrics: dict[str, Any]
    ) -> Generator[None, Any, Any]:
        """Saves the weights that were measured, with the state that the other hooks then reach."""
        value = self._watched_value(session, step, metrics)
        if value is None or not (files := self.files) or not files.place_for(value, step):
            return (yield)
        status = SessionStatus(session)
        snapshot, jumps = status.snapshot_now(), status.jumps
        result = yield
        if status.is_about_best:
            return result
        status.complete_calls()
        if jumps == status.jumps:  # No hook has rolled the session back.
            # `EarlyStopping` may have put other weights in place by now.
            measured = {v.name: snapshot["arrays"][v.name] for v in status.weights}
            snapshot = status.snapshot_now()
            snapshot["arrays"] |= measured
        if entry := files.place_for(value, step):
            status.require_finite(snapshot, f"save {entry.path}")
            files.write(entry, snapshot)
            self._has_acted = True
        return result


class CheckpointSaver(TriggeredHook):
    """Saves to `directory` on `trigger` and at the end, and keeps the newest `keep` (`None`: all).

    When the session opens, it restores the newest sound checkpoint there, and refuses one of
    another model, data or seed. It saves after the other hooks have seen a step, wherever it is
    listed, and on Ctrl-C. On SIGTERM it saves, and exits with status 143. It raises
    `NonFiniteError` in place of saving weights that have diverged.

    With `monitor`, it also saves at each report of that metric that is among the job's `keep_best`
    best, to `best-<step>.safetensors`. `mode` is as for `EarlyStopping`.
    """

    declares_all_metrics = saves_on_ctrl_c = defers_ctrl_c = True
    # The checkpoint from which the session's state descends, and how many `jumps` the session
    # had made when that checkpoint was saved or restored.
    _tip: tuple[Path | None, int] = None, 0
    _best: _BestKeeper | None = None
    monitor: str | None = None

    def __init__(
        self,
        directory: str | os.PathLike[str],
        trigger: HookTrigger,
        keep: int | None = 5,
        *,
        monitor: str | None = None,
        mode: str | None = None,
        keep_best: int = 1,
    ) -> None:
        super().__init__(trigger)
        self.directory = as_path(directory)
        self.keep = None if keep is None else integer("keep", keep, 1)
        self._session: Session | None = None
        self._folder = Folder(self.directory)
        self._saved: int | None = None  # The fingerprint of the state last saved or restored.
        if monitor is not None:
            self.monitor, self._best = monitor, _BestKeeper(monitor, mode, keep_best)
        elif mode is not None or keep_best != 1:
            raise InvalidArgumentError("mode and keep_best need monitor=, the name of a metric.")

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the job's best value of `monitor`, or `None` if there is none yet."""
        return next(iter(self.best_paths), None)

    @property
    def best_paths(self) -> list[Path]:
        """The `keep_best` best checkpoints, best first."""
        return [x.path for x in self._best.files.ranking] if self._best and self._best.files else []

    @hookimpl(specname="after_session_creation", wrapper=True, tryfirst=True)
    def _resume(self, session: Session) -> Generator[None, Any, Any]:
        """Restores the newest checkpoint before any hook starts. One saver does it for all."""
        savers = [x for x in SessionStatus(session).hooks if isinstance(x, CheckpointSaver)]
        if savers[0] is self:
            _restore_newest(savers, session)
        result = yield
        if self._best:
            self._best.begin(session.graph)
            self._best.read_folder(session, self._folder.path)
            self._best.after_session_creation(session)
        return result

    def after_restore(self, session: Session, step: int) -> None:
        if self._best:  # The session may be running another job now.
            self._best.read_folder(session, self._folder.path)

    def before_loop(self, session: Session, is_endless: bool) -> None:
        if self._best:
            self._best.before_loop(session, is_endless)

    @hookimpl(specname="on_metrics", wrapper=True)
    def _keep_if_best(
        self, session: Session, step: int, metrics: dict[str, Any]
    ) -> Generator[None, Any, Any]:
        if not self._best:
            return (yield)
        return (yield from self._best.around_report(session, step, metrics))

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
        if self._best:
            self._best.end(session)

    @hookimpl(trylast=True)
    def on_error(self, session: Session, error: BaseException) -> None:
        if self._session is not session or self._saved is None:  # The session never opened.
            return
        status = SessionStatus(session)
        if isinstance(error, SystemExit) and status.has_sigterm:
            self._save(session)  # Another saver was the first to see the SIGTERM.
        elif isinstance(error, KeyboardInterrupt):
            if (cut_off := status.cut_off_by(error)) is None:
                self._save(session)
            outcome = f"not saved: Ctrl-C cut off {cut_off}" if cut_off else "saved after Ctrl-C"
            log(f"step {status.step}: {outcome} ({self.directory})")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_folder": Folder(self.directory)}

    def _exit_if_terminated(self) -> None:
        """Saves and ends the process, if SIGTERM has arrived."""
        if self._session is not None and (status := SessionStatus(self._session)).has_sigterm:
            self._save(self._session)
            log(f"step {status.step}: saved to {self.directory} after SIGTERM")
            status.exit_on_sigterm()

    def _save(self, session: Session, even_unchanged: bool = False) -> None:
        """Writes a checkpoint if the state has changed, and removes old checkpoints."""
        status, snapshot, folder = SessionStatus(session), session.snapshot(), self._folder
        # The step does not tell of every change: accumulating and setting weights leave it alone.
        fingerprint = snapshot.fingerprint(session.graph)
        if fingerprint == self._saved and not even_unchanged:
            return
        status.require_finite(snapshot, f"save to {folder.path}")
        job, (tip, seen) = session.job, self._tip
        jumps = status.jumps[seen:]
        fork = min(jumps, default=status.step)
        self._tip = folder.add(snapshot, job.id, None if jumps else tip, fork), seen + len(jumps)
        self._saved = fingerprint
        if self.keep is not None:
            folder.prune(job.id, job.predates_ids, self.keep)

    def _claim_folder(self, session: Session) -> int:
        """Locks the folder for `session`, and returns the step of its newest file, or -1."""
        if self._session is not session:
            folder = Folder(self.directory)
            folder.claim()
            self._folder, self._session, self._saved = folder, session, None
            self._tip = None, 0
            status = SessionStatus(session)
            status.call_on_close(lambda: self._release_folder(session))
            status.catch_sigterm()
        self._folder.forget()
        return max((entry.step for entry in self._folder.entries()), default=-1)

    def _release_folder(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            self._folder.release()


def _restore_newest(savers: Sequence[CheckpointSaver], session: Session) -> None:
    """Locks the savers' folders, and restores the newest checkpoint among them."""
    status = SessionStatus(session)
    furthest = max(savers, key=lambda saver: saver._claim_folder(session))
    if newest := furthest._folder.newest(Snapshot.read):
        file, snapshot = newest
        status.resume(snapshot)
        log(f"step {status.step}: restored {file}")
        furthest._tip = file, len(status.jumps)
    for saver in savers:
        with contextlib.suppress(DataLossError):  # Only the furthest folder has to be sound.
            if saver is not furthest and (own := saver._folder.newest(Snapshot.read)):
                status.require_same_job(own[1])
    # After a recovery that found no checkpoint, the state in memory still needs saving.
    if newest or furthest._saved is None:
        fingerprint = status.snapshot_now().fingerprint(session.graph)
        for saver in savers:
            saver._saved = fingerprint
