"""Side counters, which let runs that do not train read training's datasets and random ops.

Such a *side run* must not move training's own counter. It sees training's last draw plus an offset,
and adds 1 to the offset. Beside the offset it stores a stamp of training's progress, which every
training run changes. An offset with an old stamp counts as 0, so a training run resets all offsets
without writing to them. Checkpoints hold none of this.
"""

from __future__ import annotations

from collections.abc import Callable

from numflow.compiler.plan import Plan
from numflow.graph.core import Node, Tensor
from numflow.ops.math import elementwise

_OFFSETS = "numflow/counters/(side)/"  # CUDA's forecast expects a run to add 1 to any "counter".
_STAMPS = "numflow/(side)/"
RESETS = f"{_STAMPS}resets"  # Counts the training runs that might change no stamp otherwise.


def offset_name(draw: Node, by_hook: bool) -> str:
    """The name of a draw's offset in a session's memory. Hooks and callers each have their own."""
    return f"{_OFFSETS}{'hooks' if by_hook else 'callers'}/{draw.attrs['path']}"


def names_in(plan: Plan) -> set[str]:
    """The names of the offsets and stamps that `plan` uses."""
    return {name for name in plan.slots if name.startswith((_OFFSETS, _STAMPS))}


def side_draw(
    draw: Node, by_hook: bool, slot: Callable[[str], Tensor]
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The number of the draw that a side run sees, and the new values of the slots it writes."""
    name = offset_name(draw, by_hook)
    trained, offset = slot(draw.inputs[0].name), slot(name)
    old_stamp = slot(_STAMPS + name.removeprefix(_OFFSETS))
    # Until training has drawn from a counter, there is no training draw to go back to.
    progress = trained + slot(draw.graph.global_step.name) + slot(RESETS)
    stamp = elementwise.where(trained > 0, progress, 0)
    ahead = elementwise.where(stamp == old_stamp, offset, 0)
    return elementwise.maximum(trained - 1, 0) + ahead, {offset: ahead + 1, old_stamp: stamp}
