"""What the CPU offers in place of a composite op's expansion: a kernel, or another expansion.

The results must be those of the op's own expansion, which other back ends and exporters use, but
for rounding. They must not depend on how threads divide the work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numflow.backends.cpu.kernels import written
from numflow.compiler import plan
from numflow.graph.core import Tensor
from numflow.graph.op import Op


class Offer(NamedTuple):
    """A written kernel that computes all results of one node.

    Attributes:
        function: Takes the node's inputs and then its results, as C-contiguous arrays. The first
            axis of each is a thread's share of the problems, and stands for all the batch axes.
        batch_axes: How many leading axes are the same in all arrays, and index independent
            problems. With none, there is one problem.
        cycles: A guess at the processor cycles for each element of the arrays.
        extras: Gives the function's further arguments: numbers, and `written.Scratch` arrays. It
            takes the same arrays as the function, as `written.Buffer`s.
    """

    function: written.Function
    batch_axes: int = 0
    cycles: float = 1.0
    extras: Callable[..., Iterable[written.Argument]] = lambda *arrays: ()


class Tiled(NamedTuple):
    """A generated kernel that computes all results of one node.

    Attributes:
        make_task: Takes the bound call and its `TaskContext`, and returns a `tasks.ranged_task`.
            If the op has a `rows` rule, the task's first axis must be the rows. Without one, it
            may return a list of tasks, which run in turn.
    """

    make_task: Callable[..., Any]


class Rewrite(NamedTuple):
    """The CPU's own expansion of a node. It may apply ops that only the CPU has a kernel for."""

    expand: Callable[..., Any]


Candidate = Tensor | plan.Value  # A node while the plan is made, or its value in the plan.
Answer = Offer | Tiled | Rewrite | None
Chooser = Callable[[Candidate], Answer]

_choosers: dict[Op, Chooser] = {}


def offer(op: Op) -> Callable[[Chooser], Chooser]:
    """Decorates a function that takes a node of `op`, and returns an offer, or `None` to expand.

    The function may look at the dtypes and static shapes of the node's inputs, and at attributes.
    It is asked more than once about a node, and must answer the same each time. For a product or a
    scatter it may only return a `Rewrite`, whose rule may return `None` to keep the node.
    """
    if op.kind not in plan.OFFERED_KINDS:
        raise ValueError(f"Only a composite op can be offered a kernel, and {op.name} is not one.")

    def register(choose: Chooser) -> Chooser:
        if _choosers.setdefault(op, choose) is not choose:
            raise ValueError(f"The CPU already offers a kernel for {op.name}.")
        return choose

    return register


def offer_for(node: Candidate) -> Answer:
    return _choosers[node.op](node) if node.op in _choosers else None
