"""A run's plan as text, for `Session.explain`."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from numflow.compiler.instance import PlanInstance
from numflow.compiler.plan import Call, Order, Plan, Stage, Value
from numflow.graph import shapes
from numflow.graph.core import Node, Tensor
from numflow.graph.op import Kind
from numflow.graph.walk import label
from numflow.ops import sources
from numflow.ops.stateful import state

_ORDERS = {
    Order.SERIAL: "in order",
    Order.ROWS: "row by row",
    Order.IF: "a branch",
    Order.WHILE: "again and again",
    Order.COMMIT: "writing variables",
}


class NativePart(NamedTuple):
    """A run, or a part of one between host ops: its plan, and the tensors that it is fed."""

    instance: PlanInstance
    feeds: Sequence[Tensor]


class Listing:
    """Collects the text of runs. Kernels are numbered, and each is printed once, at the end."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lines: list[str] = []
        self._kernels: dict[str, int] = {}

    def add_run(
        self, wanted: Iterable[Node], repeat: int, parts: Iterable[NativePart | Node]
    ) -> None:
        """Adds a run of the nodes `wanted`, which is made of native parts and host ops."""
        names = ", ".join(repr(node.name) for node in wanted)
        times = f", {repeat} times" if repeat > 1 else ""
        self._lines.append(f"run of {names} on {self._device}{times}")
        for part in parts:
            if isinstance(part, Node):
                lines: Iterable[str] = f"in Python: {label(part)}", f"  from {part.origin}"
            else:
                lines = _PlanText(part, self._kernels).lines(part.instance.plan)
            self._lines += _indented(lines)

    def __str__(self) -> str:
        kernels = (
            f"kernel {n}\n{textwrap.indent(text, '  ')}" for text, n in self._kernels.items()
        )
        return "\n\n".join(["\n".join(self._lines), *kernels])


class _PlanText:
    """The lines for one plan. Its temporaries are named t0, t1 and so on as they appear."""

    def __init__(self, part: NativePart, kernels: dict[str, int]) -> None:
        self._instance, self._feeds, self._kernels = *part, kernels
        self._temporaries: dict[Value, int] = collections.defaultdict(
            lambda: len(self._temporaries)
        )

    def lines(self, plan: Plan) -> Iterator[str]:
        if plan.prelude:
            yield "to find the batch's size"
            yield from _indented(self.lines(plan.prelude))
        for stage in plan.stages:
            yield from self._stage(stage)
        if plan.fetches:
            yield f"results {self._arrays(plan.fetches)}"

    def _stage(self, stage: Stage[Value]) -> Iterator[str]:
        if not stage.body:
            return
        facts = [f"stage, {_ORDERS[stage.order]}"]
        if stage.over is not None:
            steps = stage.over.shape[0]
            facts.append("for each step of a scan" + ("" if steps is None else f" of {steps}"))
        word = "while" if stage.order is Order.WHILE else "if"
        facts += (f"{word} {self._name(flag)} is {value}" for flag, value in stage.when)
        yield ", ".join(facts)
        for part in stage.body:
            yield from _indented(self._stage(part) if isinstance(part, Stage) else self._call(part))

    def _call(self, call: Call[Value]) -> Iterator[str]:
        ops = [step.function for step in call.formula.instructions]
        if call.kind is not Kind.MAP and call.node.op.name not in ops:
            ops.insert(0, call.node.op.name)
        title = " ".join(ops) or "copy"
        if call.kernel is not None:
            number = self._kernels.setdefault(str(call.kernel), len(self._kernels) + 1)
            title += f" (kernel {number})"
        yield title
        yield f"  reads  {self._arrays([*call.inputs, *call.operands])}"
        yield f"  writes {self._arrays(call.outputs)}"
        for origin in dict.fromkeys(self._instance.node(x).origin for x in call.sources):
            yield f"  from   {origin}"

    def _arrays(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._array, values)) or "nothing"

    def _array(self, x: Value) -> str:
        """The name and type of `x`, or its value if it is a constant number."""
        if x.op is sources.CONSTANT and not x.ndim:
            return str(self._instance.array(x.place))
        view = "view of " if x.op.view else ""
        return f"{view}{self._name(x)} {x.dtype}{shapes.show(x.shape)}"

    def _name(self, x: Value) -> str:
        base = x.base
        if base.op is state.VARIABLE:
            return repr(base.attrs["slot"])
        if base.op is sources.PLACEHOLDER:
            return repr(self._feeds[base.attrs["feed"]].name)
        if base.op is sources.CONSTANT:
            return "constant" if base.ndim else str(self._instance.array(base.place))
        if base.op in (sources.IOTA, sources.BATCH_RANGE):
            return "positions"
        return "size" if base.op is sources.SIZE else f"t{self._temporaries[base]}"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
