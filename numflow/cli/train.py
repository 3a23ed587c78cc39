"""The command `numflow train`: it turns flags into settings, and reports what the library does."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from numflow import _files
from numflow._files import explaining
from numflow.cli import arguments, hook_flag
from numflow.cli.progress import TrainingDisplay
from numflow.tabular import digits, run_folder, training_run
from numflow.tabular.examples import read_examples
from numflow.tabular.formats.table import VERSION, count, listing, quoted
from numflow.tabular.settings import Hardware, ReadingSettings, TrainingSettings
from numflow.tabular.training_run import Point, Trainer, TrainingResult


def train(options: Namespace) -> None:
    """Trains on a file or on the digits, prints the held-out score, and saves the model."""
    overrides: dict[str, Any] = {"hardware": arguments.settings(Hardware, options)}
    if options.data is None:
        overrides["max_loss_ratio"] = math.inf
    settings = arguments.settings(TrainingSettings, options, **overrides)
    version = training_run.prepare(settings)
    hooks = [hook_flag.create(*flag) for flag in options.hook]
    if settings.out:
        from numflow.cli import plot  # If matplotlib is missing, say so before training.
    reading = arguments.settings(ReadingSettings, options)
    if options.data is None:
        examples = digits.read(reading.validation, version)
    else:
        examples = read_examples(options.data, reading, version)
    # The built-in hooks would log, in their own terms, what is printed here in the user's.
    logs = contextlib.nullcontext() if hooks else _logging_only_warnings()
    with training_run.begin(examples, settings) as trainer, logs:
        if version < VERSION and options.data:
            print(
                "An earlier numflow began this run, so the file is read by its rules, which keep "
                "rows of totals and identifiers. Another --out starts a run by today's."
            )
        print(*examples.notes, *_describe_plan(trainer), sep="\n", flush=True)
        result, per_epoch = _fit_with_display(trainer, hooks)
        trainer.require_new_rate_used(result)
        print(*_describe_score(trainer, result.kept), sep="\n", flush=True)
        if settings.out:
            model, curves = settings.out / run_folder.MODEL, settings.out / run_folder.CURVES
            trainer.save(result)
            png = plot.curves(result.points, per_epoch, result.kept["step"], trainer.baseline)
            with explaining(f"write {curves}"):
                _files.write(curves, png)
            print(f"Saved {model} and {curves}.")


@contextlib.contextmanager
def _logging_only_warnings() -> Iterator[None]:
    logger = logging.getLogger("numflow")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _fit_with_display(trainer: Trainer, hooks: list[Any]) -> tuple[TrainingResult, int]:
    """Trains, and prints how training ended. Returns the result and the steps in an epoch."""
    model, settings = trainer.build(), trainer.settings
    per_epoch, steps = model.steps_per_epoch, settings.epochs * model.steps_per_epoch
    # On a small table, a line for each epoch would fly past.
    lines = 10 if trainer.examples.training_rows < training_run.SMALL_TABLE else settings.epochs
    # With workers, each update of the bar fetches the variables from the servers.
    seconds = 1 if settings.hardware.workers else 0.05
    display = TrainingDisplay(settings.epochs, per_epoch, lines, seconds)
    start = time.perf_counter()
    with display.progress:
        result = trainer.fit(model, [display, *hooks], display.show_metrics)
    print(f"{result.steps} steps in {time.perf_counter() - start:.2f} s, with any compiling.")
    if result.stopped_early:
        print(f"Stopped early: no gain in {count(settings.patience, 'epoch')} (--patience).")
    if result.kept_by:
        epoch = result.kept["step"] / per_epoch
        print(f"Keeping the weights of epoch {epoch:g}, the best by {result.kept_by}.")
    if not result.steps and result.last_step >= steps:
        print("This run was already finished; more --epochs would continue it.")
    elif result.kept_by and result.kept["step"] >= steps:
        print("It was still improving; more --epochs would continue it.")
    return result, per_epoch


def _describe_plan(trainer: Trainer) -> list[str]:
    """Lines that state the task, the model and the split."""
    recipe, examples = trainer.recipe, trainer.examples
    target = examples.preprocessing.target
    task = (
        f"Regression of {quoted(target.name)}; if it holds labels, pass --task classification "
        "and a new --out."
    )
    if classes := target.classes:
        task = f"Classification of {quoted(target.name)} into {len(classes):,} classes: "
        task += f"{listing(classes)}."
    layers = f" with hidden layers of {', '.join(map(str, recipe.hidden))}" * bool(recipe.hidden)
    lines = [
        task,
        f"Training the {recipe.model} model{layers} on {count(examples.training_rows, 'row')} in "
        f"batches of {recipe.batch_size}, and holding out {len(examples.held_out['target']):,}.",
    ]
    if (rate := trainer.earlier_rate) is not None:
        lines.append(f"The learning rate changes from {rate} to {recipe.learning_rate}.")
    return lines


def _describe_score(trainer: Trainer, kept: Point) -> list[str]:
    """Lines that set the held-out score of the `kept` evaluation beside the baseline's."""
    examples, baseline = trainer.examples, trainer.baseline
    target, rows = examples.preprocessing.target, len(examples.held_out["target"])
    if target.classes:
        accuracy = kept["val_accuracy"]
        commonest = quoted(target.classes[np.bincount(examples.training["target"]).argmax()])
        lines = [
            f"Held-out accuracy: {accuracy:.2%} ({round(accuracy * rows)} of {rows})",
            f"Baseline accuracy: {baseline['val_accuracy']:.2%} (always {commonest})",
        ]
    else:
        error, trivial = (math.sqrt(x["val_loss"]) * target.scale for x in (kept, baseline))
        lines = [
            f"Held-out RMSE: {error:.4g}",
            f"Baseline RMSE: {trivial:.4g} (always {target.mean:.6g})",
        ]
    if kept["val_loss"] >= baseline["val_loss"]:
        lines.append(
            "That is no better; in a new --out, try more rows or columns, or another "
            "--learning-rate."
        )
    return lines
