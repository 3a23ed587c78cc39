"""The compiler's entry point, which runs the passes in order."""

from __future__ import annotations

from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes.coalesce import coalesce
from numflow.compiler.passes.expand import Offers
from numflow.compiler.passes.fusion.fuse import fuse
from numflow.compiler.passes.lower import lower
from numflow.compiler.passes.order import arrange
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.scans import Scans, refuse_insiders
from numflow.compiler.passes.schedule import with_kernels
from numflow.compiler.plan import BatchSize, Plan
from numflow.compiler.request import Request, SideUpdate


def compile_plan(request: Request, offers: Offers = lambda node: False) -> PlanInstance:
    """Compiles `request` into a plan that holds for any run-time sizes.

    `offers` says whether the device has its own kernel for a composite node. Such a node becomes
    one call, and every other composite is expanded.
    """
    refuse_insiders(request)
    pruned = Pruned(request)
    return PlanInstance(compile_pruned(pruned, offers), tuple(pruned.numbers))


def compile_pruned(pruned: Pruned, offers: Offers) -> Plan:
    """Runs the passes after pruning. `structure.py` must describe all that they read."""
    lowered = lower(pruned, offers)
    graph, prelude = lowered.graph, None
    if lowered.batch_sizes:
        sizes = tuple(batch.size for batch in lowered.batch_sizes)
        request = pruned.request
        sizing = Pruned(Request(request.graph, sizes, dry=True, by_hook=request.by_hook))
        # The prelude writes nothing, but it must see the same draws as the run.
        sizing.advancing, sizing.side = pruned.advancing, SideUpdate(pruned.side.draws)
        sizing.numbers = pruned.numbers
        prelude = compile_pruned(sizing, offers)
    scans = Scans(lowered)
    stages = scans.insert_stages(arrange(fuse(lowered)))
    fetches = graph.values(lowered.fetches)
    return Plan(
        stages=with_kernels(coalesce(stages, fetches)),
        fetches=fetches,
        slots=frozenset(graph.slots),
        shaped=graph.values(graph.shaped),
        batch_sizes=tuple(
            BatchSize(graph.value(batch.node), pruned.numbers[batch.dataset])
            for batch in lowered.batch_sizes
        ),
        prelude=prelude,
    )
