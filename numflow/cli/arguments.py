"""The parser of the commands and their flags, and the library settings that the flags set."""

from __future__ import annotations

import argparse
import codecs
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from numflow.cli import hook_flag
from numflow.tabular.optimizer_choices import OPTIMIZERS

_T = TypeVar("_T")
_AddArgument = Callable[..., object]  # The `add_argument` of a parser, or of a group of its flags.

# The defaults for the digits, where they differ from the defaults for a file.
_DIGITS_DEFAULTS = {"hidden": [128], "patience": 0}
_ABBREVIATED_FLAGS = "--batch-size", "--device", "--epochs", "--help", "--threads"
_FOR_FILES = (
    "task",
    "group",
    "ignore",
    "numeric",
    "categorical",
    "missing",
    "date_format",
    "decimal",
)
_MAX_LAYERS, _MAX_UNITS, _MAX_ACCUMULATED = 32, 16_384, 10_000


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _accumulated_batches(text: str) -> int:
    if (batches := _positive(text)) > _MAX_ACCUMULATED:
        raise argparse.ArgumentTypeError(f"the limit is {_MAX_ACCUMULATED:,} batches")
    return batches


def _fraction(text: str) -> float:
    if not re.fullmatch(r"0?\.\d*[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected a fraction such as 0.2, not {text!r}")
    return float(text)


def _widths(text: str) -> list[int]:
    widths = [_positive(part.strip()) for part in text.split(",")]
    if len(widths) > _MAX_LAYERS or max(widths) > _MAX_UNITS:
        raise argparse.ArgumentTypeError(f"the limit is {_MAX_LAYERS} layers of {_MAX_UNITS:,}")
    return widths


def _decimal(text: str) -> str:
    if (mark := {"point": ".", "comma": ","}.get(text.lower(), text)) not in (".", ","):
        raise argparse.ArgumentTypeError(f"expected point or comma, not {text!r}")
    return mark


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"expected a name such as cp1252, not {text!r}") from None
    return codecs.lookup(text).name


class _Once(argparse.Action):
    """Refuses a second value for a flag. It would look like an addition, yet replace the first."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if (first := getattr(options, self.dest)) not in (None, value):
            raise argparse.ArgumentError(self, f"give it only once, not {first!r} and {value!r}")
        setattr(options, self.dest, value)


def _add_device(add: _AddArgument) -> None:
    add("--device", help="cpu, cuda, or one like cuda:1 or cuda+tf32")
    add("--threads", type=_positive, help="the most to use (default: one per core)")


def _add_reading(add: _AddArgument) -> None:
    add("--encoding", type=_encoding, help="of a text file (default: utf-8)")
    add("--decimal", type=_decimal, metavar="point|comma", help="where numbers do not show it")
    add("--date-format", action=_Once, metavar="FORMAT", help="such as %%d/%%m/%%Y, if not ISO")


def _add_train(train: argparse.ArgumentParser) -> None:
    add = train.add_argument
    add("data", metavar="DATA", help="a CSV, TSV, Parquet, NPZ or IDX file, or the word digits")
    add("--target", action=_Once, metavar="COLUMN", help="what to predict; for IDX, its labels")
    add("--out", type=Path, metavar="DIR", help="the folder for the model; a run there is resumed")

    add = train.add_argument_group("data").add_argument
    add("--task", choices=["classification", "regression"], help="(default: from the target)")
    add("--validation", type=_fraction, metavar="SHARE", help="held out (default: 0.2)")
    add("--group", action=_Once, metavar="COLUMN", help="hold out rows that share it together")
    several: dict[str, Any] = {"action": "append", "default": [], "metavar": "COLUMN"}
    add("--ignore", **several, help="leave it out; this and the next three can be repeated")
    add("--numeric", **several, help="use it as numbers")
    add("--categorical", **several, help="use it as categories")
    add("--missing", action="append", metavar="WORD", help="also means no value; '' drops NA etc.")
    add("--match-case", action="store_true", help="keep the labels or categories yes and Yes apart")
    _add_reading(add)

    add = train.add_argument_group("model").add_argument
    add("--model", choices=["mlp", "linear", "cnn"], help="(default: mlp)")
    add("--hidden", type=_widths, metavar="N,N", help="units in each layer (default: 256,128)")
    add("--dropout", type=float, help="after each hidden layer (default: 0.2)")

    add = train.add_argument_group("training").add_argument
    add("--optimizer", type=str.lower, choices=list(OPTIMIZERS), help="(default: adam)")
    rates = ", ".join(f"{name} {choice.learning_rate}" for name, choice in OPTIMIZERS.items())
    add("--learning-rate", type=float, help=f"(default: {rates}; 0.01 for any linear model)")
    add("--batch-size", type=_positive, help="(default: 32, or 128 from 10,000 training rows)")
    add("--accumulate", type=_accumulated_batches, metavar="N", help="batches in an update")
    add("--epochs", type=_positive, help="the most passes (default: 100)")
    add("--patience", type=_whole, help="epochs with no gain that end it; 0: never (default: 10)")
    add("--seed", type=int, help="for the split, weights, order and dropout")
    hooks: dict[str, Any] = several | {"type": hook_flag.parse, "metavar": "NAME[:KEY=VALUE,...]"}
    add("--hook", **hooks, help="one that `numflow plugins` lists; can be repeated")
    _add_device(add)

    add = train.add_argument_group("many machines").add_argument
    add("--workers", type=_positive, metavar="N", help="train on Ray, each on a batch of its own")
    add("--backup-workers", type=_whole, metavar="B", help="of them, not waited for")
    add("--address", help="of a Ray cluster, or the word threads (default: start Ray here)")


def _check_train(train: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Refuses flags that conflict. Turns `options.data` into a path, or `None` for the digits."""
    is_digits = options.data.lower() == "digits" and options.target is None
    if not is_digits and options.out is None:
        train.error("a file needs --out DIR, and a table --target COLUMN; or try `train digits`")
    options.data = None if is_digits else Path(options.data)
    for name in _FOR_FILES:
        if is_digits and getattr(options, name):
            train.error(f"--{name.replace('_', '-')} is for a file, not for digits")
    if not options.workers and (options.backup_workers or options.address):
        train.error("--backup-workers and --address need --workers N")
    if options.workers and (options.backup_workers or 0) >= options.workers:
        train.error("--backup-workers counts among --workers, and must be fewer")
    if options.model == "linear":
        if options.hidden:
            train.error("--model linear has no --hidden layers")
        options.hidden = []
    for name, default in _DIGITS_DEFAULTS.items():
        if is_digits and getattr(options, name) is None:
            setattr(options, name, default)


def _expand_abbreviations(words: Sequence[str]) -> list[str]:
    """Expands the abbreviations of a few flags of `train`, which argparse would find ambiguous."""
    if not words or words[0] != "train":
        return list(words)

    def whole(word: str) -> str:
        start, equals, value = word.partition("=")
        fitting = (flag for flag in _ABBREVIATED_FLAGS if len(start) > 2 and flag.startswith(start))
        return next(fitting, start) + equals + value

    return list(map(whole, words))


def settings(kind: type[_T], options: argparse.Namespace, **overrides: Any) -> _T:
    """Makes a settings dataclass from the flags named like its fields. Others keep its defaults."""
    given = {name: getattr(options, name, None) for name in inspect.signature(kind).parameters}
    return kind(**{name: value for name, value in given.items() if value is not None}, **overrides)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses a command line. A flag that sets a library setting is `None` unless it is given."""
    parser = argparse.ArgumentParser("numflow", description="Train models with numflow.")
    version = importlib.metadata.version("numflow-engine")
    parser.add_argument("--version", action="version", version=f"numflow {version}")
    command = parser.add_subparsers(dest="command", required=True).add_parser

    train = command(
        "train",
        help="train a model on a file, and measure it on held-out rows",
        usage="numflow train DATA --target COLUMN --out DIR [options]",
    )
    _add_train(train)

    add = command("predict", help="write a trained model's predictions for a file").add_argument
    add("dir", type=Path, metavar="DIR", help="the folder of a run")
    add("data", type=Path, metavar="DATA", help="a file with the columns that the model uses")
    add("--out", type=Path, metavar="FILE", help="CSV, TSV or Parquet (default: standard output)")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it to the output")
    add("--missing", action="append", default=[], metavar="WORD", help="also means no value")
    add("--part", choices=["train", "val", "test"], help="of arrays like x_test (default: test)")
    add("--allow-drift", action="store_true", help="even if most rows are unlike training's")
    _add_reading(add)
    _add_device(add)

    add = command("export", help="write a trained model as ONNX").add_argument
    add("dir", type=Path, metavar="DIR", help="the folder of a run, or a file from nf.save")
    add("--out", type=Path, metavar="FILE", required=True, help="such as model.onnx")

    command("plugins", help="list installed plugins, and the hooks that have names")

    add = command("trace", help="show where a traced run's time and memory went").add_argument
    add("file", type=Path, help="a serialised RunMetadata, or TensorFlow's")
    add("--top", type=_positive, default=20, help="kernels to list (default: 20)")
    add("--chrome", type=Path, metavar="OUT", help="write JSON for Perfetto")
    add("--html", type=Path, metavar="OUT", help="write a page that works offline")

    options = parser.parse_args(_expand_abbreviations(sys.argv[1:] if argv is None else argv))
    if options.command == "train":
        _check_train(train, options)
    return options
