"""Binding: checks a plan against concrete sizes, and gives every value a place and strides."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from numflow._arguments import INT64_MAX
from numflow.compiler.bind.arena import Arena
from numflow.compiler.plan import Call, Order, Plan, Space, Stage, Value, View
from numflow.errors import InvalidArgumentError, NumflowError, ResourceExhaustedError
from numflow.graph import shapes
from numflow.graph.build import refusal
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.shape.views import stretch
from numflow.ops.stateful import state

Sizes = tuple[int, ...]


class Unfit(Exception):
    """A plan's refusal of sizes. Whoever knows the graph turns it into an `error` about `value`."""

    def __init__(self, error: type[NumflowError], value: Value, complaint: str) -> None:
        super().__init__(complaint)
        self.error, self.value = error, value


class Binding:
    """A plan for one set of feed shapes and batch sizes. Like the plan, it refers to no graph.

    Attributes:
        stage: The plan's stages, over views.
        fetches: Where the results are after a run.
        arena: The places of the temporaries.
    """

    def __init__(self, plan: Plan, feeds: Sequence[Sizes], batch_sizes: Sizes = ()) -> None:
        self._shapes: dict[Value, Sizes] = {}
        self._views: dict[Value, View] = {}
        counts = {batch.node: n for batch, n in zip(plan.batch_sizes, batch_sizes, strict=True)}
        for x in plan.shaped:
            if x.op is sources.PLACEHOLDER:
                shape = feeds[x.attrs["feed"]]
            else:
                shape = (counts[x],) if x in counts else self._infer(x)
            pairs = zip(shape, x.shape, strict=True)
            self._shapes[x] = tuple(shapes.Dynamic(n) if s is None else s for n, s in pairs)
        self.arena = Arena(plan, self._shape)
        self.stage = Stage(Order.SERIAL, tuple(map(self._stage, plan.stages)))
        self.fetches = tuple(map(self._view, plan.fetches))

    def type_of(self, x: Value) -> str:
        """The dtype and sizes of `x` for a message, such as `float32[32, 10]`."""
        return f"{x.dtype}{shapes.show(self._shape(x))}"

    def _shape(self, x: Value) -> Sizes:
        # A captured view is created after its readers, so its own shape may not be inferred yet.
        if x.op is scan_nodes.CAPTURED:
            x = x.inputs[0]
        return self._shapes.get(x) or cast(Sizes, x.shape)

    def _infer(self, x: Value) -> Sizes:
        try:
            return cast(Sizes, x.op.shape(*map(self._shape, x.inputs), **x.attrs))
        except shapes.Mismatch as reason:
            types = [self.type_of(y) for y in x.inputs[: x.op.reads]]
            raise Unfit(InvalidArgumentError, x, refusal(types, reason)) from None

    def _stage(self, stage: Stage[Value]) -> Stage[View]:
        body = (self._stage(p) if isinstance(p, Stage) else self._call(p) for p in stage.body)
        when = tuple((self._view(flag), value) for flag, value in stage.when)
        repeat = stage.repeat if stage.over is None else int(self._shape(stage.over)[0])
        return Stage(stage.order, tuple(body), when, repeat, stage.over)

    def _call(self, call: Call[Value]) -> Call[View]:
        shape = self._shape(call.domain)
        if math.prod(filter(None, shape)) > INT64_MAX // 8:
            complaint = f"is {self.type_of(call.domain)}, more than any memory holds"
            raise Unfit(ResourceExhaustedError, call.domain, complaint)
        return dataclasses.replace(
            cast(Call[View], call),
            inputs=tuple(map(self._view, call.inputs)),
            operands=tuple(self._broadcast(x, shape) for x in call.operands),
            outputs=tuple(map(self._view, call.outputs)),
        )

    def _broadcast(self, x: Value, shape: Sizes) -> View:
        view = self._view(x)
        return view._replace(
            shape=shape,
            strides=cast(Sizes, stretch(view.strides, x.shape, len(shape))),
            static_strides=stretch(view.static_strides, x.shape, len(shape)),
        )

    def _view(self, x: Value) -> View:
        pending = [x]  # A chain of views can be longer than Python's stack.
        while pending[-1] not in self._views and pending[-1].op.view:
            pending.append(pending[-1].inputs[0])
        for y in reversed(pending):
            if y not in self._views:
                self._views[y] = self._derive(y)
        return self._views[x]

    def _derive(self, x: Value) -> View:
        shape, static = self._shape(x), x.strides
        if x.op.view is None:
            strides = cast(Sizes, shapes.row_major(shape))
            return View(
                *self._home(x),
                x.dtype,
                0,
                shape,
                strides,
                static,
                self.arena.transients.get(x.base),
            )
        parent = self._views[x.inputs[0]]
        rule = x.op.view(parent.strides, shape, *map(self._shape, x.inputs), **x.attrs)
        offset, strides = cast(tuple[int, Sizes], rule)
        return View(*parent[:3], parent.offset + offset, shape, strides, static, parent.transient)

    def _home(self, x: Value) -> tuple[Space, Any]:
        """The space and the place of a value that is not a view."""
        if x.op is sources.PLACEHOLDER:
            return Space.FEED, x.attrs["feed"]
        if x.op is state.VARIABLE:
            return Space.STATE, x.attrs["slot"]
        if x.op is sources.CONSTANT:
            return Space.CONSTANT, x.place
        if x.op is sources.SIZE:
            return Space.CONSTANT, np.array(self._shape(x.inputs[0])[x.attrs["axis"]], x.dtype)
        if x.op in (sources.IOTA, sources.BATCH_RANGE):
            return Space.INDEX, None
        return Space.ARENA, self.arena.offsets[x.base]
