"""Arguments, and turning errors into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from numflow.cli.plugins import list_plugins
from numflow.cli.trace import show_trace
from numflow.errors import NumflowError

_CLI_PACKAGES = ("rich", "sklearn")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("numflow", description="Train models with numflow.")
    version = importlib.metadata.version("numflow-engine")
    parser.add_argument("--version", action="version", version=f"numflow {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("plugins", help="list installed plugins, and the hooks that have names")
    trace = commands.add_parser("trace", help="show where a traced run's time and memory went")
    trace.add_argument("file", type=Path, help="a serialised RunMetadata, or TensorFlow's")
    trace.add_argument("--top", type=_positive, default=20, help="kernels to list (default: 20)")
    trace.add_argument("--chrome", type=Path, metavar="OUT", help="write JSON for Perfetto")
    trace.add_argument("--html", type=Path, metavar="OUT", help="write a page that works offline")
    train = commands.add_parser(
        "train",
        help="train a classifier, and measure it on held-out data",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    train.add_argument(
        "data", type=str.lower, choices=["digits"], help="scikit-learn's handwritten digits"
    )
    train.add_argument("--epochs", type=_positive, default=100, help="passes over the data")
    train.add_argument("--batch-size", type=_positive, default=32, help="rows in a step")
    train.add_argument("--learning-rate", type=float, default=1e-3, help="Adam's step size")
    train.add_argument("--seed", type=int, default=0, help="for the weights, order and dropout")
    train.add_argument("--threads", type=_positive, help="the most to use; None is one per core")
    train.add_argument("--device", default="cpu", help="cpu, cuda, or one like cuda:1 or cuda+tf32")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "plugins":
        list_plugins()
        return 0
    try:
        if options.command == "trace":
            show_trace(options.file, options.top, options.chrome, options.html)
            return 0
        from numflow.cli.train import train_digits

        job = options.epochs, options.batch_size, options.learning_rate, options.seed
        train_digits(*job, options.threads, options.device)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _CLI_PACKAGES:
            raise
        return _fail(f"this needs {error.name}: install numflow with its extra, as in '.[cli]'.")
    except NumflowError as error:
        return _fail(str(error).splitlines()[0])
    except KeyboardInterrupt:
        _fail("interrupted.")
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"numflow: {message}", file=sys.stderr)
    return 1
