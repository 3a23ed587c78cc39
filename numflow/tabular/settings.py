"""The choices that a caller makes for reading, training and predicting, with their defaults.

A field has the name of the command line's flag that sets it, where there is one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where a model runs: in this process or, with `workers`, as in `nf.distributed.train`."""

    device: str = "cpu"
    threads: int | None = None
    workers: int | None = None
    backup_workers: int = 0
    address: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    """How a file spells its text, numbers and dates.

    Attributes:
        decimal: The decimal mark, "." or ",". By default it is inferred from the file.
        missing: Words that mean "no value", besides the usual ones such as NA. In training, an
            empty word among them turns the usual ones off.
    """

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(FileSettings):
    """How a table becomes training and held-out examples. What is left unset is inferred.

    Attributes:
        target: The column to predict or, for an IDX file of images, the file of their labels.
        task: "classification" or "regression".
        group: A column whose rows with equal values are held out together.
        validation: The fraction of the rows that is held out.
    """

    target: str | None = None
    task: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    group: str | None = None
    match_case: bool = False
    validation: float = 0.2
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The model to train on a table's examples, and how to train it.

    Attributes:
        learning_rate, batch_size: By default they are chosen to suit the model and the data.
        patience: The epochs without improvement that end training; 0 turns early stopping off.
        max_loss_ratio: Training has diverged once its loss is this many times the baseline's.
        out: The run folder, for checkpoints and the model. A run that it holds is resumed.
    """

    model: str = "mlp"
    hidden: Sequence[int] = (256, 128)
    dropout: float = 0.2
    optimizer: str = "adam"
    learning_rate: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    seed: int = 0
    epochs: int = 100
    patience: int = 10
    max_loss_ratio: float = 100
    out: Path | None = None
    hardware: Hardware = Hardware()


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(FileSettings):
    """How a file is read for a trained model.

    Attributes:
        keep: Columns whose cells are returned beside the predictions.
        part: "train", "val" or "test", for an NPZ file with arrays named like x_test.
        allow_drift: Whether to predict even if most rows are unlike the training rows.
    """

    keep: Sequence[str] = ()
    part: str | None = None
    allow_drift: bool = False
    hardware: Hardware = Hardware()
