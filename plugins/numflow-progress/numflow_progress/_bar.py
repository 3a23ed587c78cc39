"""Draws the progress bar on the terminal."""

from __future__ import annotations

import sys

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class TerminalBar:
    """A line of progress, and `values` under it. What the program prints goes above them."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._line: RenderableType | None = None
        self._live = Live(
            # What the program prints passes through this console, and has to come out unchanged.
            console=Console(file=sys.stderr, markup=False, emoji=False, highlight=False),
            auto_refresh=False,  # Automatic refreshing is a thread that would run during training.
            redirect_stdout=bool(sys.stdout) and sys.stdout.isatty(),
        )
        self._live.start()
        self._live.console.show_cursor()  # A killed process could not unhide the cursor.

    def show(self, step: int, last_step: int | None, rate: float | None, seconds: float) -> None:
        """Redraws the bar. `rate` is in steps a second, and `seconds` is the time so far."""
        total = last_step if last_step is not None and step <= last_step else None
        facts = [_clock(seconds)]
        if rate:
            facts.append(f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s")
        if rate and total and step < total:
            facts.append(f"{_clock((total - step) / rate)} left")
        if total:
            self._line = line = Table.grid(padding=(0, 1), expand=True)
            for ratio in (None, 1, None):
                line.add_column(ratio=ratio, no_wrap=True)
            line.add_row(f"step {step:,}/{total:,}", ProgressBar(total, step), "  ".join(facts))
        else:
            self._line = "  ".join([f"step {step:,}", *facts])
        self._update()
        self._live.refresh()

    def close(self) -> None:
        """Stops drawing, and leaves the last state on the screen."""
        self._update()
        self._live.transient = self._line is None
        self._live.stop()

    def _update(self) -> None:
        if self._line is not None:
            values = "  ".join(f"{_printable(tag)} {_short(x)}" for tag, x in self.values.items())
            self._live.update(Group(self._line, Text(values)) if values else self._line)


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def _short(number: float) -> str:
    return f"{number:.4g}" if isinstance(number, float) else str(number)


def _printable(tag: object) -> str:
    """`tag` with its control characters escaped, since a terminal would obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(tag))
