"""The arguments and results that hooks exchange with a session around each run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numflow.declarations.training_ops import Update
from numflow.hooks.support.task_scope import Task
from numflow.runtime.session import Session, engine_of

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

    # A frozen dataclass's own `__init__` takes three times as long, and this runs on every step.
    def __init__(
        self,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        targets: Any = (),
        options: RunOptions | None = None,
        want_metadata: bool = False,
    ) -> None:
        own = self.__dict__
        own["fetches"], own["feeds"], own["targets"] = fetches, feeds, targets
        own["options"], own["want_metadata"] = options, want_metadata


@dataclass(frozen=True, eq=False)
class SessionRunResult:
    """What a hook gets from a run.

    Attributes:
        values: The hook's own fetches, in their nesting. They are the hook's to keep.
        run_metadata: `None`, unless this hook asked for it.
        options: The options of the caller and all hooks, merged; `None` if nobody gave any.
    """

    values: Any = None
    run_metadata: Any = None
    options: RunOptions | None = None

    def __init__(
        self, values: Any = None, run_metadata: Any = None, options: RunOptions | None = None
    ) -> None:
        own = self.__dict__
        own["values"], own["run_metadata"], own["options"] = values, run_metadata, options


class SessionRunContext:
    """One run, as all of its hooks see it.

    Attributes:
        args: What the caller asked for.
        session: The bare session, whose runs call no hooks.
        step: The global step before the run.
        trains: Whether the caller's run trains. Updating a metric is not training.
        max_advance: The most that the caller's run can add to the global step, or `None` if that
            is not known beforehand. It is 0 for a run that cannot, such as an evaluation.
        takes_batch: False for the run that applies what `Accumulate` holds after a hook's data has
            ended. That run ignores hooks' feeds.
        task: The run's `Task`, if the graph has losses or placeholders that belong to other runs,
            or else `None`. It is known from `narrow_run_args` on.
    """

    # A context that is made by hand, as in a test, describes a training run and predicts nothing.
    trains: bool = True
    max_advance: int | None = None
    takes_batch: bool = True
    task: Task | None = None

    def __init__(self, args: SessionRunArgs, session: Session, step: int) -> None:
        self.args, self.session, self.step = args, session, step

    @property
    def current_step(self) -> int:
        """The global step now. In `after_session_run`, it is the step after the run."""
        return engine_of(self.session).device.step

    @property
    def last_step(self) -> int | None:
        """Where training should end, by `StopAtStep`, the loop's `steps` or the data, if known."""
        return None

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers that this run applies. There are none if it does not train."""
        return []

    @property
    def updates(self) -> list[Update]:
        """For each training op in this run, the tensors of the update that it applies.

        Each has the `optimizer`, its `gradients`, `rate` and `loss`, and `is_applied`: a boolean
        that is false in a run that only accumulates, or `None`. Unlike the optimizer's attributes,
        these also tell its several ops apart, such as `minimize`'s and `flush`.
        """
        return []

    @property
    def stop_requested(self) -> bool:
        """Whether anyone has asked the session to stop."""
        return engine_of(self.session).stops.count > 0

    def request_stop(self) -> None:
        """Ends training. This run still completes, and the other hooks still see it."""
        self.session.request_stop()
