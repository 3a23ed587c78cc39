"""Checks on the files that a command is asked to write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from numflow import _files
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.runtime.checkpoints.file_format import is_model
from numflow.tabular import run_folder

# Endings that promise a format. A name with any other ending gets the command's usual one.
_FORMATS = {
    *(".csv", ".tsv", ".tab", ".parquet", ".pq", ".json", ".jsonl", ".ndjson", ".html", ".htm"),
    *(".xlsx", ".xls", ".ods", ".feather", ".arrow", ".orc", ".avro", ".npy", ".npz", ".mat"),
    *(".h5", ".hdf5", ".pkl", ".pickle", ".joblib", ".db", ".sqlite", ".xml", ".yaml", ".yml"),
    *(".onnx", ".pt", ".pth", ".pb", ".tflite", ".keras", ".safetensors", ".mlmodel", ".gguf"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar", ".7z", ".png", ".svg", ".pdf"),
}


def check(path: Path, flag: str, endings: Iterable[str], inputs: Mapping[Path, str]) -> None:
    """Refuses an output path that would destroy something, or that implies another format.

    The command's inputs, the files of a run and saved models are never replaced.
    `endings` are those of the formats that the command can write, such as ".csv" and ".csv.gz".
    `inputs` has a description of each file that the command reads.
    """
    with _files.explaining(f"write {path}"):
        read = [x for x in inputs if path.is_file() and x.exists() and path.samefile(x)]
        reasons = [f"it is an input, {inputs[x]}" for x in read]
        if run := run_folder.owner_of(path):
            reasons.append(f"it belongs to the run in {run}")
        elif path.is_file() and is_model(path):
            reasons.append("it is a saved model")
    if reasons:
        raise FailedPreconditionError(
            f"Will not replace {path}: {reasons[0]}; give {flag} another file."
        )
    endings = tuple(endings)
    if path.suffix.lower() in _FORMATS and not path.name.lower().endswith(endings):
        raise InvalidArgumentError(
            f"{flag} cannot write a {path.suffix} file; end its name with {' or '.join(endings)}."
        )
