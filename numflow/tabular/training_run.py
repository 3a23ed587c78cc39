"""Training a network on a table's examples, in a run folder that can be resumed.

A caller goes through `prepare`, reads the examples, and enters `begin`. The `Trainer` that it then
holds builds the graph, fits it and saves the model.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory
from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NonFiniteError
from numflow.graph.core import Graph, Operation
from numflow.hooks import (
    AverageWeights,
    CheckpointSaver,
    EarlyStopping,
    Evaluator,
    FinalOps,
    Hook,
    NanGuard,
    ReduceOnPlateau,
    StepHookTrigger,
    StopAtStep,
    TimeHookTrigger,
)
from numflow.runtime.session import Session
from numflow.tabular import fitting, network, run_folder
from numflow.tabular.examples import Examples
from numflow.tabular.formats.table import VERSION
from numflow.tabular.network import Recipe, TrainingGraph
from numflow.tabular.optimizer_choices import OPTIMIZERS
from numflow.tabular.settings import TrainingSettings

SMALL_TABLE = 10_000  # With fewer training rows, a large batch would leave too few steps.
_SAVE_SECONDS = 2

Point = dict[str, float]  # One evaluation: `step`, `train_loss` and the held-out metrics.
OnPoint = Callable[[list[Point]], None]


class TrainingResult(NamedTuple):
    """The outcome of `Trainer.fit`.

    Attributes:
        points: Every evaluation, including those made before the run was resumed.
        kept: The evaluation that `weights` belong to.
        kept_by: The metric that chose `kept`, or `None` if it is simply the last evaluation.
        steps: The number of steps that this call trained.
        last_step: The global step at which training ended.
        stopped_early: Whether the settings' `patience` ran out.
    """

    weights: dict[str, Array]
    points: list[Point]
    kept: Point
    kept_by: str | None
    steps: int
    last_step: int
    stopped_early: bool


def prepare(settings: TrainingSettings) -> int:
    """Makes the checks that need no data, since reading the data may take a while.

    Returns the version of the run format, which decides how the data is to be read.
    """
    hardware = settings.hardware
    if not hardware.address:  # With an address, the device may be another machine's.
        Session(Graph(), device=hardware.device, threads=hardware.threads).close()
    version = run_folder.version_for(settings.out) if settings.out else VERSION
    _require_memory(settings, [1, *settings.hidden, 1], 0)
    return version


@contextlib.contextmanager
def begin(examples: Examples, settings: TrainingSettings) -> Iterator[Trainer]:
    """Starts or resumes a run. Its folder, if it has one, is locked until the block ends."""
    recipe, preprocessing = recipe_for(examples, settings), examples.preprocessing
    rows = min(max(recipe.batch_size, network.EVALUATION_BATCH), examples.training_rows)
    _require_memory(settings, network.widths(recipe, preprocessing), rows)
    if not settings.out:
        yield Trainer(examples, settings, recipe)
        return
    options = {
        "target": preprocessing.target.name,
        **dataclasses.asdict(recipe),
        "early_stopping": settings.patience > 0,
        # The number of workers decides the steps in an epoch.
        "number_of_workers": settings.hardware.workers or 1,
    }
    changeable = [] if settings.learning_rate is None else ["learning_rate"]
    with run_folder.claim(
        settings.out, options, examples.fingerprint(), preprocessing.to_json(), changeable
    ) as earlier:
        yield Trainer(examples, settings, recipe, earlier.get("learning_rate"))


def recipe_for(examples: Examples, settings: TrainingSettings) -> Recipe:
    """Makes the recipe, choosing a batch size and a learning rate where the settings have none."""
    given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Recipe)}
    given["hidden"] = list(settings.hidden)
    if settings.batch_size is None:
        given["batch_size"] = 32 if examples.training_rows < SMALL_TABLE else 128
    if settings.learning_rate is None:
        rate = OPTIMIZERS[settings.optimizer].learning_rate
        given["learning_rate"] = 1e-2 if settings.model == "linear" else rate
    return Recipe(**given)


def _require_memory(settings: TrainingSettings, widths: list[int], rows: int) -> None:
    """Refuses dense layers of these `widths` if they cannot train on `rows` rows at a time.

    `rows` is 0 before the data has been read.
    """
    flags, hardware = "--hidden or --batch-size" if rows else "--hidden", settings.hardware
    replicas = 1  # The copies of the model on this machine.
    if hardware.workers and hardware.address in (None, "threads"):
        replicas, flags = hardware.workers, f"--workers, {flags}"
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    # Measured copies: the optimizer's state, the best weights, and checkpoints of all of those.
    copies = 5 + 3 * OPTIMIZERS[settings.optimizer].slots
    size = 4 * (weights * (copies + 2 * replicas) + 2 * rows * sum(widths) * replicas)
    _memory.require(size, f"Training {weights:,} weights {{}}; lower {flags}.".format)


@dataclass(frozen=True)
class Trainer:
    """A run that has begun.

    Attributes:
        earlier_rate: The learning rate of the run that is resumed, if the settings change it.
    """

    examples: Examples
    settings: TrainingSettings
    recipe: Recipe
    earlier_rate: float | None = None

    @functools.cached_property
    def baseline(self) -> dict[str, float]:
        """The held-out metrics of a model that ignores its inputs."""
        training, held_out = self.examples.training["target"], self.examples.held_out["target"]
        if not self.examples.preprocessing.target.classes:
            return {"val_loss": float(np.square(held_out, dtype=float).mean())}
        priors = np.bincount(training) / len(training)
        loss, accuracy = -np.log(priors[held_out]).mean(), (held_out == priors.argmax()).mean()
        return {"val_loss": float(loss), "val_accuracy": float(accuracy)}

    def build(self) -> TrainingGraph:
        """Builds the graph that `fit` trains. With workers, it is the chief's."""
        return network.build(self.recipe, self.examples, 0, self.settings.hardware.workers or 1)

    def fit(
        self, model: TrainingGraph, hooks: Sequence[Any] = (), on_point: OnPoint | None = None
    ) -> TrainingResult:
        """Trains `model` for the remaining epochs, or until it stops early.

        `hooks` join the built-in ones. `on_point` is given all the points after each evaluation.
        """
        if any(isinstance(hook, AverageWeights) for hook in hooks):
            raise InvalidArgumentError(
                "The hook average_weights would have no effect: this command measures and saves "
                "the trained weights, not their average."
            )
        settings, per_epoch = self.settings, model.steps_per_epoch
        guards = [] if any(isinstance(hook, NanGuard) for hook in hooks) else [NanGuard()]
        max_loss = settings.max_loss_ratio * max(self.baseline["val_loss"], 1)
        curves = Curves(per_epoch, max_loss, on_point)
        final = FinalOps([model.weights, model.graph.global_step])
        # `final` comes last, because early stopping restores the best weights as it ends.
        hooks = [*guards, *self._built_in_hooks(model, curves), *hooks, final]
        keeper = _choose_keeper(hooks)
        if settings.out:
            trigger = TimeHookTrigger(_SAVE_SECONDS)
            hooks.append(CheckpointSaver(settings.out / run_folder.CHECKPOINTS, trigger, 2))
        steps = self._run(model, hooks)
        if not (points := curves.points):
            raise FailedPreconditionError("A hook stopped the run before its first step.")
        weights, last = final.values
        kept, stopped_early = points[-1], False
        if settings.patience:
            kept = min(points, key=lambda point: point["val_loss"])
            has_stalled = last - kept["step"] >= settings.patience * per_epoch
            stopped_early = bool(has_stalled and last < settings.epochs * per_epoch)
        elif keeper:
            kept = next((point for point in points if point["step"] == keeper.best_step), kept)
        kept_by = keeper.monitor if keeper else None
        return TrainingResult(weights, points, kept, kept_by, steps, int(last), stopped_early)

    def require_new_rate_used(self, result: TrainingResult) -> None:
        """Refuses a new learning rate for a run that had no steps left to use it."""
        if self.earlier_rate is not None and not result.steps:
            raise FailedPreconditionError(
                f"{self.settings.out} holds a finished run whose learning rate is "
                f"{self.earlier_rate}; to go on at {self.recipe.learning_rate}, give more --epochs "
                "(or --patience, if it stopped early), and to start afresh, give --out another "
                "folder."
            )

    def save(self, result: TrainingResult) -> None:
        """Writes the trained model into the run folder, which the settings must name."""
        assert self.settings.out is not None
        path = self.settings.out / run_folder.MODEL
        network.save(path, self.recipe, self.examples.preprocessing, result.weights)

    def _built_in_hooks(self, model: TrainingGraph, curves: Curves) -> list[Any]:
        each_epoch = StepHookTrigger(model.steps_per_epoch)
        hooks = [
            Evaluator({"train_loss": model.train_loss}, each_epoch, log=False),
            Evaluator(model.metrics, each_epoch, log=False),
            curves,
            StopAtStep(self.settings.epochs * model.steps_per_epoch),
        ]
        if patience := self.settings.patience:
            hooks.append(ReduceOnPlateau("val_loss", factor=0.5, patience=3))
            hooks.append(EarlyStopping("val_loss", patience=patience))
        return hooks

    def _run(self, model: TrainingGraph, hooks: list[Any]) -> int:
        """Runs the fitting loop, and adds advice to the error if training diverges."""
        recipe, examples, hardware = self.recipe, self.examples, self.settings.hardware
        if hardware.workers and hardware.workers > examples.training_rows:
            raise InvalidArgumentError(
                f"--workers is {hardware.workers:,}, but only {examples.training_rows:,} can each "
                "have a training row."
            )

        def build_worker(index: int, workers: int) -> Operation:
            return network.build(recipe, examples, index, workers).train

        try:
            return fitting.fit(model.train, hooks, hardware, build_worker=build_worker)
        except NonFiniteError as error:
            has_model = self.settings.out and (self.settings.out / run_folder.MODEL).exists()
            where = ", with a new --out" if has_model and self.earlier_rate is None else ""
            raise NonFiniteError(
                f"{str(error).splitlines()[0].rstrip('.')}: training has diverged; try a lower "
                f"--learning-rate than {recipe.learning_rate:g}{where}."
            ) from None


def _choose_keeper(hooks: Sequence[Any]) -> EarlyStopping | None:
    """Lets only the first `EarlyStopping` restore its best weights, and returns that hook.

    Otherwise the reported score could belong to other weights than those that are saved.
    """
    keepers = [x for x in hooks if isinstance(x, EarlyStopping) and x.restore_best]
    for hook in keepers[1:]:
        hook.restore_best = False
    return keepers[0] if keepers else None


class Curves(Hook):
    """Records each evaluation in `points`, and fails once the training loss reaches `max_loss`.

    Checkpoints store the points under the name of this class, so the name must not change.
    """

    def __init__(self, steps_per_epoch: int, max_loss: float, on_point: OnPoint | None) -> None:
        self._steps_per_epoch, self._max_loss, self._on_point = steps_per_epoch, max_loss, on_point
        self._train_loss = math.nan
        self.points: list[Point] = []

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        if "train_loss" in metrics:
            self._train_loss = metrics["train_loss"]
            if not self._train_loss < self._max_loss:
                raise NonFiniteError(f"The loss is {self._train_loss:.3g} at step {step}")
        if "val_loss" not in metrics:
            return
        if self.points and self.points[-1]["step"] % self._steps_per_epoch:
            # A hook stopped the run mid-epoch here. Early stopping drops that evaluation too.
            self.points.pop()
        self.points.append({"step": step, "train_loss": self._train_loss, **metrics})
        if self._on_point:
            self._on_point(self.points)

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.points = state["points"]
