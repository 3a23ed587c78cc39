"""Running a command, and turning errors into one line and an exit status."""

from __future__ import annotations

import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from numflow.cli import arguments, outputs
from numflow.cli.plugins import list_plugins
from numflow.cli.traces.command import show_trace
from numflow.errors import NumflowError
from numflow.saved.export import export_onnx
from numflow.tabular import run_folder

_CLI_PACKAGES = "matplotlib", "pyarrow", "rich", "sklearn"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's own. Returns the exit status."""
    options = arguments.parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(options)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _CLI_PACKAGES:
            raise
        return _fail(f"this needs {error.name}: install numflow with its extra, as in '.[cli]'.")
    except NumflowError as error:
        return _fail(str(error).splitlines()[0])
    except BrokenPipeError:  # As after `| head`. Without the redirect, Python complains on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, MemoryError) as error:
        return _fail(str(error) or "there is not enough memory.")
    except KeyboardInterrupt:
        _fail("interrupted.")
        return 130
    return 0


def _run(options: Namespace) -> None:
    """Dispatches to a command. `train` and `predict` are imported late: they need the extra."""
    if options.command == "plugins":
        list_plugins()
    elif options.command == "trace":
        show_trace(options.file, options.top, options.chrome, options.html)
    elif options.command == "export":
        model = run_folder.model_in(options.dir)
        outputs.check(options.out, "--out", [".onnx", ".pb"], {model: "the model"})
        export_onnx(model, options.out)
        print(f"Saved {options.out}. Its metadata says how columns become its inputs.")
    elif options.command == "predict":
        from numflow.cli.predict import predict

        predict(options)
    else:
        from numflow.cli.train import train

        train(options)


def _fail(message: str) -> int:
    print(f"numflow: {message}", file=sys.stderr)
    return 1
