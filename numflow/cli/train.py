"""`numflow train`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
from rich.progress import MofNCompleteColumn, Progress

import numflow as nf
from numflow import _files, _memory
from numflow._files import explaining
from numflow._memory import Array
from numflow.cli import hook_flag, progress, workers
from numflow.tabular import digits, network, run_folder
from numflow.tabular import examples as from_file
from numflow.tabular.cells import Spelling
from numflow.tabular.examples import Examples
from numflow.tabular.formats.table import VERSION, count, fold, listing, quoted
from numflow.tabular.network import Recipe

_SAVE_SECONDS = 2
_DIVERGED = 100  # Times the baseline's loss.


class Result(NamedTuple):
    """`kept` is the point of the curves that `weights` belong to. `steps` were trained just now."""

    weights: dict[str, Array]
    points: list[dict[str, float]]
    kept: dict[str, float]
    steps_per_epoch: int
    steps: int


def train(options: Namespace) -> None:
    # What can be refused without the data is, since reading that may take a while.
    if not options.address:  # Else the device is another machine's.
        nf.Session(nf.Graph(), device=options.device, threads=options.threads).close()
    hooks, version = _hooks(options), VERSION
    if options.out:
        from numflow.cli import plot

        version = run_folder.version_for(options.out)
    _require_memory(options, None, None)
    examples = _read(options, version)
    recipe, baseline = _recipe(options, examples), _baseline(examples)
    _require_memory(options, recipe, examples)
    old_rate = None  # Of the run that is continued, if another is given now.
    with contextlib.ExitStack() as stack:
        if options.out:
            identity = dataclasses.asdict(recipe) | {"early_stopping": options.patience > 0}
            identity["number_of_workers"] = options.workers or 1  # It sets an epoch's steps.
            target, data = examples.preprocessing.target.name, examples.fingerprint()
            free = [] if options.learning_rate is None else ["learning_rate"]
            claim = run_folder.claim(options.out, identity, target, data, free)
            old_rate = stack.enter_context(claim).get("learning_rate")
        if not hooks:  # Ours would log, in their terms, what is printed here in the user's.
            logger = logging.getLogger("numflow")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        if version < VERSION and options.data:
            print(
                "An earlier numflow began this run, so the file is read by its rules, which keep "
                "rows of totals and identifiers. Another --out starts a run by today's."
            )
        print(*examples.notes, *_plan(recipe, examples), sep="\n", flush=True)
        if old_rate is not None:
            print(f"The learning rate changes from {old_rate} to {recipe.learning_rate}.")
        try:
            result = _fit(options, recipe, examples, hooks, baseline["val_loss"])
        except nf.errors.NonFiniteError as error:
            has_model = options.out and (options.out / run_folder.MODEL).exists()
            where = ", with a new --out" if has_model and old_rate is None else ""
            raise nf.errors.NonFiniteError(
                f"{str(error).splitlines()[0].rstrip('.')}: training has diverged; try a lower "
                f"--learning-rate than {recipe.learning_rate:g}{where}."
            ) from None
        if old_rate is not None and not result.steps:
            raise nf.errors.FailedPreconditionError(
                f"{options.out} holds a finished run whose learning rate is {old_rate}; to go on "
                f"at {recipe.learning_rate}, give more --epochs (or --patience, if it stopped "
                "early), and to start afresh, give --out another folder."
            )
        print(*_verdict(examples, result.kept, baseline), sep="\n", flush=True)
        if options.out:
            model, curves = options.out / run_folder.MODEL, options.out / run_folder.CURVES
            network.save(model, recipe, examples.preprocessing, result.weights)
            png = plot.curves(result.points, result.steps_per_epoch, result.kept["step"], baseline)
            with explaining(f"write {curves}"):
                _files.write(curves, png)
            print(f"Saved {model} and {curves}.")


def _hooks(options: Namespace) -> list[Any]:
    return [hook_flag.create(name, settings) for name, settings in options.hook]


def _require_memory(options: Namespace, recipe: Recipe | None, examples: Examples | None) -> None:
    """Refuses a model that is too large. Before the data is read, only its hidden layers count."""
    widths, rows, flags = [1, *options.hidden, 1], 0, "--hidden"
    if recipe and examples:
        widths = network.widths(recipe, examples.preprocessing)
        rows = min(
            max(recipe.batch_size, network.EVALUATION_BATCH), len(examples.training["target"])
        )
        flags += " or --batch-size"
    copies = 1  # Of the model, on this machine.
    if options.workers and options.address in (None, "threads"):
        copies, flags = options.workers, f"--workers, {flags}"
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    # The optimizer's state, the best weights, and checkpoints of all those, as measured.
    kept = 11 if options.optimizer.startswith("adam") else 8
    size = 4 * (weights * (kept + 2 * copies) + 2 * rows * sum(widths) * copies)
    _memory.require(size, f"Training {weights:,} weights {{}}; lower {flags}.".format)


def _read(options: Namespace, version: int = VERSION) -> Examples:
    if options.data is None:
        return digits.read(options.validation, version)
    given = tuple(map(fold, options.missing or ()))
    replaces = "" in given or (version == 1 and given)
    missing = given if replaces else tuple(dict.fromkeys(Spelling.missing + given))
    choices = {"number": options.numeric, "text": options.categorical, "ignored": options.ignore}
    return from_file.read(
        options.data,
        options.target,
        task=options.task,
        kinds=[(name, kind) for kind, names in choices.items() for name in names],
        group=options.group,
        spelling=Spelling(missing, options.date_format, options.match_case, given),
        encoding=options.encoding,
        decimal=options.decimal,
        share=options.validation,
        seed=options.seed,
        version=version,
    )


def _recipe(options: Namespace, examples: Examples) -> Recipe:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe)}
    given["batch_size"] = options.batch_size or (32 if _is_small(examples) else 128)
    if options.learning_rate is None:
        is_slow = options.model == "linear" or options.optimizer in ("adagrad", "sgd")
        given["learning_rate"] = 1e-2 if is_slow else 1e-3
    return Recipe(**given)


def _is_small(examples: Examples) -> bool:
    """A large batch would then leave too few steps, and a line for each epoch would fly past."""
    return len(examples.training["target"]) < 10_000


def _baseline(examples: Examples) -> dict[str, float]:
    """The held-out metrics of a model that ignores its inputs."""
    training, held_out = examples.training["target"], examples.held_out["target"]
    if not examples.preprocessing.target.classes:
        return {"val_loss": float(np.square(held_out, dtype=float).mean())}
    shares = np.bincount(training) / len(training)
    loss, accuracy = -np.log(shares[held_out]).mean(), (held_out == shares.argmax()).mean()
    return {"val_loss": float(loss), "val_accuracy": float(accuracy)}


def _plan(recipe: Recipe, examples: Examples) -> list[str]:
    target = examples.preprocessing.target
    task = (
        f"Regression of {quoted(target.name)}; if it holds labels, pass --task classification "
        "and a new --out."
    )
    if classes := target.classes:
        task = f"Classification of {quoted(target.name)} into {len(classes):,} classes: "
        task += f"{listing(classes)}."
    layers = f" with hidden layers of {', '.join(map(str, recipe.hidden))}" * bool(recipe.hidden)
    return [
        task,
        f"Training the {recipe.model} model{layers} on "
        f"{count(len(examples.training['target']), 'row')} in batches of {recipe.batch_size}, "
        f"and holding out {len(examples.held_out['target']):,}.",
    ]


def _fit(
    options: Namespace, recipe: Recipe, examples: Examples, extra: list[Any], trivial: float
) -> Result:
    training = network.build(recipe, examples, 0, options.workers or 1)
    per_epoch = training.steps_per_epoch
    steps, each_epoch = options.epochs * per_epoch, nf.hooks.StepHookTrigger(per_epoch)
    display = Progress(*Progress.get_default_columns(), MofNCompleteColumn())
    worst = _DIVERGED * max(trivial, 1) if options.data else math.inf
    lines = 10 if _is_small(examples) else options.epochs
    curves = progress.Curves(display, options.epochs, per_epoch, lines, worst)
    final = nf.hooks.FinalOps([training.weights, training.graph.global_step])
    hooks = [
        nf.hooks.NanGuard(),
        nf.hooks.Evaluator({"train_loss": training.train_loss}, each_epoch, log=False),
        nf.hooks.Evaluator(training.metrics, each_epoch, log=False),
        curves,
        progress.Bar(display, steps),
        nf.hooks.StopAtStep(steps),
    ]
    if options.patience:
        hooks.append(nf.hooks.ReduceOnPlateau("val_loss", factor=0.5, patience=3))
        hooks.append(nf.hooks.EarlyStopping("val_loss", patience=options.patience))
    hooks += *extra, final  # Last, because early stopping puts back the best weights as it ends.
    keepers = [x for x in hooks if isinstance(x, nf.hooks.EarlyStopping) and x.restore_best]
    for hook in keepers[1:]:  # One alone chooses the weights, so that the score is theirs.
        hook.restore_best = False
    if options.out:
        folder = options.out / run_folder.CHECKPOINTS
        hooks.append(nf.hooks.CheckpointSaver(folder, nf.hooks.TimeHookTrigger(_SAVE_SECONDS), 2))
    start, settings = time.perf_counter(), {"device": options.device, "threads": options.threads}
    if options.workers:
        with display:
            done = workers.fit(options, recipe, examples, training, hooks, display.console)
    else:
        with display, nf.MonitoredSession(training.graph, hooks, **settings) as session:
            if first := int(session.get(training.graph.global_step)):
                display.console.print(f"Resuming at epoch {first / per_epoch:g}.", highlight=False)
            done = session.loop(training.train)
    weights, last = final.values
    if not curves.points:
        raise nf.errors.FailedPreconditionError("A hook stopped the run before its first step.")
    print(f"{done} steps in {time.perf_counter() - start:.2f} s, with any compiling.")
    kept = curves.points[-1]
    if options.patience:
        kept = min(curves.points, key=lambda point: point["val_loss"])
        if last < steps and last - kept["step"] >= options.patience * per_epoch:
            print(f"Stopped early: no gain in {count(options.patience, 'epoch')} (--patience).")
    elif keepers:
        kept = next((x for x in curves.points if x["step"] == keepers[0].best_step), kept)
    if keepers:
        epoch = kept["step"] / per_epoch
        print(f"Keeping the weights of epoch {epoch:g}, the best by {keepers[0].monitor}.")
    if not done and last >= steps:
        print("This run was already finished; more --epochs would continue it.")
    elif keepers and kept["step"] >= steps:
        print("It was still improving; more --epochs would continue it.")
    return Result(weights, curves.points, kept, per_epoch, done)


def _verdict(examples: Examples, kept: dict[str, float], baseline: dict[str, float]) -> list[str]:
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
