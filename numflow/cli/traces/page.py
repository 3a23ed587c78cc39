"""Rendering a trace as one self-contained HTML page. `_text` escapes all text from the trace."""

from __future__ import annotations

import base64
import hashlib
import html
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from numflow.cli.traces.text import HEADINGS, NUMERIC, amount, cells, duration, summary
from numflow.tracing import analysis
from numflow.tracing.analysis import KernelTotals, TraceBar
from numflow.tracing.graphs import printable

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

MAX_BARS = 20_000  # Beyond this a page is slow, and Perfetto is the better viewer.
_TICKS = 5

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #888 }
body { font: 14px/1.4 system-ui, sans-serif; margin: 1.5em 2em }
h1 { font-size: 1.4em; margin: 0 } h2 { font-size: 1.05em; margin: 1em 0 .3em }
h2 label { float: right; font-weight: normal } h2 input { vertical-align: middle; width: 16em }
#window { overflow-x: auto; border: 1px solid var(--rule) }
.label { position: sticky; left: 0; width: max-content; padding: 4px 4px 1px; font-size: 12px }
.lane, .axis { position: relative; height: 24px; overflow: hidden }
.lane div { position: absolute; height: 100%; min-width: 1px; overflow: hidden; white-space: nowrap;
  font: 11px/24px sans-serif; text-indent: 3px; color: #000; box-shadow: inset -1px 0 #0003 }
.lane div, .swatch { background: hsl(var(--hue) 60% 72%) }
.axis span { position: absolute; padding-left: 3px; border-left: 1px solid var(--faint);
  font-size: 11px; white-space: nowrap }
svg { display: block; width: 100%; height: 90px } path { fill: #4e8fd0aa }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: 3px 8px; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top; overflow-wrap: break-word }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
td:nth-child(7) { white-space: nowrap }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
[data-kernel] { cursor: pointer } tr.chosen { background: #fc04 }
.choosing .lane div:not(.chosen) { opacity: .25 }
"""
_SCRIPT = """
const view = document.getElementById("window"), zoom = document.getElementById("zoom");
zoom.oninput = () => {
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  view.firstElementChild.style.width = 100 * 2 ** zoom.value + "%";
  view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
};
document.onclick = event => {
  const target = event.target.closest("[data-kernel]");
  if (!target) return;
  const kernel = target.classList.contains("chosen") ? null : target.dataset.kernel;
  document.body.classList.toggle("choosing", kernel !== null);
  for (const each of document.querySelectorAll("[data-kernel]"))
    each.classList.toggle("chosen", each.dataset.kernel === kernel);
};
"""

Scale = Callable[[int], float]  # From a time to a percentage of the width.


def render(
    title: str, metadata: RunMetadata, bars: list[TraceBar], rows: list[KernelTotals]
) -> str:
    """Returns the page: a summary, the timeline with memory curves, and the table of kernels."""
    first = min(bar.start for bar in bars)
    span = max(max(bar.start + bar.duration for bar in bars) - first, 1)

    def scale(time: int) -> float:
        return min(max(100 * (time - first) / span, 0), 100)

    numbers = {row.name: number for number, row in enumerate(rows)}
    ticks = "".join(
        f'<span style="left:{100 * i / _TICKS}%">{duration(span * i / _TICKS)}</span>'
        for i in range(_TICKS)
    )
    curves = "".join(_curve(*item, scale) for item in analysis.memory(metadata).items())
    cut = f" The timeline has the {MAX_BARS:,} longest of {len(bars):,} bars."
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>{_text(title)}</title><style>{_STYLE}</style></head><body>
<h1>{_text(title)}</h1>
<p>{summary(metadata, bars, rows)}{cut if len(bars) > MAX_BARS else ""}</p>
<h2>Timeline and memory
<label>Zoom <input id="zoom" type="range" min="0" max="12" step="0.1" value="0"></label></h2>
<div id="window"><div><div class="axis">{ticks}</div>
{_lanes(bars, numbers, scale)}{curves}</div></div>
<h2>Kernels</h2>
{_table(rows, analysis.fused(metadata))}
<script>{_SCRIPT}</script></body></html>
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _hue(name: str) -> str:
    return f"--hue:{zlib.crc32(name.encode()) % 360}"


def _lanes(bars: list[TraceBar], numbers: dict[str, int], scale: Scale) -> str:
    """Renders the timeline, with a row of bars for each lane of each device."""
    lanes: dict[tuple[str, str], list[str]] = {(bar.device, bar.lane): [] for bar in bars}
    # Short bars are drawn last, so that they are on top.
    for bar in sorted(bars, key=lambda bar: -bar.duration)[:MAX_BARS]:
        left, right = scale(bar.start), scale(bar.start + bar.duration)
        tip = "&#10;".join(map(_text, (bar.name, bar.op, duration(bar.duration), *bar.outputs)))
        lanes[bar.device, bar.lane].append(
            f'<div data-kernel="{numbers.get(bar.name, -1)}" title="{tip}" style="left:{left:.5f}%;'
            f'width:{right - left:.5f}%;{_hue(bar.name)}">{_text(bar.name)}</div>'
        )
    return "\n".join(
        f'<div class="label">{_text(device.rpartition("/device:")[2])}, {_text(lane)}</div>'
        f'<div class="lane">{"".join(own)}</div>'
        for (device, lane), own in lanes.items()
    )


def _curve(allocator: str, points: list[tuple[int, int]], scale: Scale) -> str:
    """Renders one allocator's memory over time as an SVG step curve."""
    peak = max(size for _, size in points)
    steps = "".join(f"H{scale(t):.5f}V{100 - 100 * n / max(peak, 1):.2f}" for t, n in points)
    label = f"Memory in {_text(allocator)}, up to {amount(peak)}"
    return (
        f'<div class="label">{label}</div><svg viewBox="0 0 100 100" preserveAspectRatio="none" '
        f'role="img" aria-label="{label}"><path d="M0 100{steps}H100V100Z"/></svg>'
    )


def _table(rows: list[KernelTotals], fused: dict[str, list[str]]) -> str:
    def line(tag: str, contents: list[str]) -> str:
        kinds = [' class="number"'] * NUMERIC + [""] * (len(contents) - NUMERIC)
        return "".join(f"<{tag}{k}>{x}</{tag}>" for k, x in zip(kinds, contents, strict=True))

    body = []
    for number, row in enumerate(rows):
        contents = list(map(_text, cells(row)))
        contents[NUMERIC] = f'<i class="swatch" style="{_hue(row.name)}"></i>{contents[NUMERIC]}'
        contents[NUMERIC + 1] = contents[NUMERIC + 1].replace("+", "+<wbr>")
        tip = "&#10;".join(map(_text, fused.get(row.name, ())))
        body.append(f'<tr data-kernel="{number}" title="{tip}">{line("td", contents)}</tr>\n')
    head = f"<thead><tr>{line('th', HEADINGS)}</tr></thead>"
    return f"<table>{head}<tbody>\n{''.join(body)}</tbody></table>"
