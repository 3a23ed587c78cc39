"""The entry point of `numflow trace`, and the table that it prints."""

from __future__ import annotations

import json
from pathlib import Path

from numflow import _files
from numflow._files import explaining
from numflow.cli import outputs
from numflow.cli.traces import page
from numflow.cli.traces.text import HEADINGS, NUMERIC, cells, summary
from numflow.errors import InvalidArgumentError
from numflow.timeline import chrome_trace
from numflow.tracing import analysis, trace_files

_MAX_CELL = 48


def show_trace(path: Path, top: int, chrome: Path | None, html: Path | None) -> None:
    """Prints the `top` slowest kernels of a trace, and writes the `chrome` and `html` files."""
    if chrome:
        outputs.check(chrome, "--chrome", [".json"], {path: "the trace itself"})
    if html:
        outputs.check(html, "--html", [".html", ".htm"], {path: "the trace itself"})
    if chrome and html and chrome.resolve() == html.resolve():
        raise InvalidArgumentError(f"--chrome and --html both name {html}; give each its own file.")
    with explaining(f"read {path}"):
        metadata = trace_files.read(path)
    bars = analysis.bars(metadata)
    rows = analysis.table(metadata, bars)
    if chrome:
        _write(chrome, json.dumps(chrome_trace(metadata)), path)
    if html:
        _write(html, page.render(path.name, metadata, bars, rows), path)
    print(summary(metadata, bars, rows))
    lines = [HEADINGS, *([_short(cell) for cell in cells(row)] for row in rows[:top])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        pairs = enumerate(zip(line, widths, strict=True))
        padded = (text.rjust(n) if i < NUMERIC else text.ljust(n) for i, (text, n) in pairs)
        print("  ".join(padded).rstrip())
    if rest := rows[top:]:
        print(f"and {len(rest)} more, with {sum(row.share for row in rest):.1%} of the time")


def _write(target: Path, text: str, source: Path) -> None:
    with explaining(f"write {target}"):
        _files.write(target, text.encode(), inputs=[source])


def _short(text: str) -> str:
    return text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "..."
