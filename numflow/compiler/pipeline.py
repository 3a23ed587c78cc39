"""The passes, in order."""

from __future__ import annotations

from numflow.compiler.passes.counters import Side
from numflow.compiler.passes.fuse import fuse
from numflow.compiler.passes.lower import Pruned, Request, lower
from numflow.compiler.passes.order import arrange
from numflow.compiler.passes.scans import Scans, refuse_insiders
from numflow.compiler.plan import Plan


def compile_plan(request: Request) -> Plan:
    refuse_insiders(request)
    return _compile(Pruned(request))


def _compile(pruned: Pruned) -> Plan:
    lowered = lower(pruned)
    graph, prelude = lowered.graph, None
    if lowered.extents:
        counts = tuple(extent.size for extent in lowered.extents)
        request = pruned.request
        sizing = Pruned(Request(request.graph, counts, dry=True, by_hook=request.by_hook))
        # It writes nothing, but sees the same draws.
        sizing.advancing, sizing.side = pruned.advancing, Side(pruned.side.draws)
        prelude = _compile(sizing)
    scans = Scans(lowered)
    return Plan(
        stages=scans.spell_out(arrange(fuse(lowered), graph.layouts)),
        fetches=tuple(lowered.fetches),
        layouts=graph.layouts,
        shaped=tuple(graph.shaped),
        extents=tuple(lowered.extents),
        prelude=prelude,
    )
