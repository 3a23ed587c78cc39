"""The `MLflow` hook, which decides what to log and when."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numflow as nf
from numflow.errors import CancelledError, InvalidArgumentError

if TYPE_CHECKING:
    from numflow_mlflow._run import Experiment, Run


class MLflow(nf.hooks.Recorder):
    """Logs parameters, the loss and reported numbers to one MLflow run for each job.

    Args:
        experiment: The experiment's name. It is made if need be. By default MLflow's current one.
        tracking_uri: Where MLflow keeps its runs. By default MLflow's current tracking URI.
        run_name: The name of a new run. By default MLflow makes one up.
        every: The number of steps between records of the loss.
        params: Parameters to log, besides the seed and the optimizers' settings.
        trigger: Any trigger, in place of `every`.
        tensors: A dict from tags to scalar tensors or their names, logged in place of the loss.

    Attributes:
        run_id: The id of the job's run, once the session has trained or reported.
    """

    run_id: str | None = None
    _experiment: Experiment | None = None
    _run: Run | None = None

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        every: int = 100,
        params: Mapping[str, Any] | None = None,
        trigger: nf.hooks.HookTrigger | None = None,
        tensors: Mapping[str, Any] | None = None,
    ) -> None:
        texts = {"experiment": experiment, "tracking_uri": tracking_uri, "run_name": run_name}
        for name, text in texts.items():
            if text is not None and not (isinstance(text, str) and text):
                raise InvalidArgumentError(f"{name} must be a non-empty string, not {text!r}.")
        if not isinstance(params, Mapping | None):
            raise InvalidArgumentError(f"params must be a dict, not {params!r}.")
        super().__init__(tensors, trigger, every=every)
        self.experiment, self.tracking_uri, self.run_name = experiment, tracking_uri, run_name
        self.params = {} if params is None else params

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        # MLflow reports on its own use unless told not to, and decides that when it is imported.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # MLflow is imported late, because every session imports this module.
        from numflow_mlflow._run import Experiment

        self._experiment = Experiment(self.tracking_uri, self.experiment)
        self._run, self.run_id = None, None
        self._final_status: str | None = None

    def train_from(self, session: nf.Session, step: int) -> None:
        self._run_for(session)

    def record(self, session: nf.Session, step: int, values: dict[str, Any]) -> None:
        if numbers := {tag: x for tag, x in values.items() if isinstance(x, int | float)}:
            (run := self._run_for(session)).log_metrics(step, numbers)
            if self._final_status:  # A hook that ends after this one is reporting.
                run.finish(self._final_status)

    def close(self, session: nf.Session, error: BaseException | None) -> None:
        is_killed = isinstance(error, KeyboardInterrupt | SystemExit | CancelledError)
        self._final_status = "FINISHED" if error is None else "KILLED" if is_killed else "FAILED"
        if self._run:
            self._run.finish(self._final_status)

    def state_dict(self) -> dict[str, Any]:
        """Writes the points that are waiting, so that no checkpoint is ahead of the store."""
        if self._run:
            self._run.flush()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing: the run is found by the job's id."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_experiment": None, "_run": None}

    def _run_for(self, session: nf.Session) -> Run:
        """The run of the session's job, which a restore may have changed."""
        assert self._experiment is not None
        job = session.job
        if self._run is None or self._run.job != job.id:
            if self._run:
                self._run.finish("FINISHED")
            self._run = self._experiment.run_of(job.id, self.run_name)
            self.run_id = self._run.id
            self._run.log_params({"seed": job.seed, **_settings_of(session.graph), **self.params})
        return self._run


def _settings_of(graph: nf.Graph) -> dict[str, Any]:
    """The model's size, and each optimizer's class and plain public attributes."""
    sizes = (math.prod(size or 0 for size in v.shape) for v in graph.variables if v.trainable)
    settings: dict[str, Any] = {"trainable_weights": sum(sizes)}
    for number, optimizer in enumerate(graph.optimizers):
        prefix = "optimizer" if len(graph.optimizers) == 1 else f"optimizer_{number}"
        settings |= _settings_of_optimizer(optimizer, prefix)
    return settings


def _settings_of_optimizer(optimizer: object, prefix: str) -> dict[str, Any]:
    """A rule's settings have the same keys whether or not another optimizer wraps the rule."""
    if isinstance(optimizer, nf.optimizers.Accumulate | nf.optimizers.SyncReplicas):
        inner = _settings_of_optimizer(optimizer.optimizer, prefix)
        every = getattr(optimizer, "every", None)
        return inner | ({f"{prefix}.accumulate": every} if isinstance(every, int) else {})
    numbers = {name: x for name, x in vars(optimizer).items() if isinstance(x, int | float)}
    settings = {f"{prefix}.{name}": x for name, x in numbers.items() if not name.startswith("_")}
    return {f"{prefix}.class": type(optimizer).__name__, **settings}
