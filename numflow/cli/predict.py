"""The command `numflow predict`."""

from __future__ import annotations

import sys
from argparse import Namespace

from numflow.cli import arguments, outputs, prediction_files
from numflow.errors import InvalidArgumentError
from numflow.tabular import prediction, run_folder
from numflow.tabular.settings import Hardware, PredictionSettings


def predict(options: Namespace) -> None:
    """Writes the predictions for a file, then notes on its unusual rows to standard error."""
    if options.data.is_dir() and options.dir.is_file():
        raise InvalidArgumentError(f"Give the run's folder first, then {options.dir}.")
    model = run_folder.model_in(options.dir)
    if options.out:
        inputs = {options.data: "the data", model: "the model"}
        outputs.check(options.out, "--out", prediction_files.ENDINGS, inputs)
    hardware = arguments.settings(Hardware, options)
    settings = arguments.settings(PredictionSettings, options, hardware=hardware)
    with (
        prediction.predict(model, options.data, settings) as predictions,
        prediction_files.writing(options.out, options.keep, predictions.target) as writer,
    ):
        for rows in predictions:
            writer.add(rows)
    for note in predictions.notes():
        print(note, file=sys.stderr)
