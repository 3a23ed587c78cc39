"""An experiment and a run in MLflow's store, where a value can never be changed or deleted."""

from __future__ import annotations

import itertools
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

JOB_TAG = "numflow.job"
_DEFAULT_EXPERIMENT_ID = "0"
_LONGEST_KEY = 230  # MLflow takes 250 characters, and `_keys_for` may add a prefix.
_LONGEST_PARAMETER = 6000  # MLflow would cut a longer one, which would then seem to have changed.
_SECONDS_BETWEEN_WRITES = 1.0  # One write takes as long as thousands of small steps.


class Experiment:
    """The experiment `name` in the store at `tracking_uri`. `None` means MLflow's current one."""

    def __init__(self, tracking_uri: str | None, name: str | None) -> None:
        self._client = mlflow.MlflowClient(tracking_uri)
        self._joins_active_run = tracking_uri is None and name is None
        current = os.environ.get("MLFLOW_EXPERIMENT_ID")  # `mlflow.set_experiment` sets this.
        if name is None and current is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name:
            self._id = self._find_or_create(name)
        else:
            self._id = self._client.get_experiment(current or _DEFAULT_EXPERIMENT_ID).experiment_id

    def run_of(self, job: str, name: str | None) -> Run:
        """The script's active run, or else the run that `job` has begun, or else a new run."""
        client = self._client
        if self._joins_active_run and (active := mlflow.active_run()):
            client.set_tag(active.info.run_id, JOB_TAG, job)
            return Run(client, active.info.run_id, job, owns_status=False)
        if begun := client.search_runs([self._id], f"tags.`{JOB_TAG}` = '{job}'", max_results=1):
            client.update_run(run_id := begun[0].info.run_id, status="RUNNING")
        else:
            run_id = client.create_run(self._id, tags={JOB_TAG: job}, run_name=name).info.run_id
        return Run(client, run_id, job, owns_status=True)

    def _find_or_create(self, name: str) -> Any:
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException as error:  # Another job may have just made it.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        found: Any = self._client.get_experiment_by_name(name)
        return found.experiment_id


class Run:
    """Logs to the run `id`, so that a key has one value, or for a metric one value a step.

    A value that the run has already is left out. A different one goes under the key `repeat-1/…`,
    or the next number that is free. Points that come soon after a write wait for the next one.
    """

    def __init__(self, client: mlflow.MlflowClient, id: str, job: str, owns_status: bool) -> None:
        self._client, self.id, self.job, self._owns_status = client, id, job, owns_status
        self._curves: dict[str, dict[int, float]] = {}  # The run's points, for each key in use.
        self._waiting: list[Metric] = []
        self._written_at = -math.inf

    def log_params(self, params: Mapping[str, Any]) -> None:
        held, new = dict(self._client.get_run(self.id).data.params), []
        for name, value in params.items():
            text = str(value)[:_LONGEST_PARAMETER]
            key = next(key for key in _keys_for(str(name)) if held.get(key, text) == text)
            if key not in held:
                held[key] = text
                new.append(Param(key, text))
        self._client.log_batch(self.id, params=new, synchronous=True)

    def log_metrics(self, step: int, numbers: Mapping[str, float]) -> None:
        now = time.time_ns() // 10**6
        for tag, value in numbers.items():
            for key in _keys_for(tag):
                curve = self._curve(key)
                if step not in curve:
                    curve[step] = value
                    self._waiting.append(Metric(key, value, now, step))
                if _as_stored(curve[step]) == _as_stored(value):
                    break
        if time.monotonic() >= self._written_at + _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        """Writes the points that are waiting. If that fails, they wait for the next attempt."""
        if self._waiting:
            self._client.log_batch(self.id, metrics=self._waiting, synchronous=True)
            self._waiting, self._written_at = [], time.monotonic()

    def finish(self, status: str) -> None:
        self.flush()
        if self._owns_status:
            self._client.set_terminated(self.id, status)

    def _curve(self, key: str) -> dict[int, float]:
        if key not in self._curves:
            self._curves[key] = {
                x.step: x.value for x in self._client.get_metric_history(self.id, key)
            }
        return self._curves[key]


def _keys_for(tag: str) -> Iterator[str]:
    """The keys under which a value of `tag` may go, in order of preference.

    MLflow allows few characters in a key, and no key that could be read as another path.
    """
    parts = re.sub(r"[^\w./ -]", "_", tag)[:_LONGEST_KEY].split("/")
    key = "/".join(re.sub(r"^\.+", "_", part) or "_" for part in parts)[:_LONGEST_KEY].rstrip("/")
    yield key
    yield from (f"repeat-{number}/{key}" for number in itertools.count(1))


def _as_stored(value: float) -> str:
    """`value` in a form that compares equal after a database has held it, as NaN would not.

    MLflow's databases hold the largest float in place of infinity.
    """
    largest = sys.float_info.max
    return repr(min(max(float(value), -largest), largest) + 0.0)
