"""From a bound call to kernel tables.

Whatever its kind, a call becomes a job: a space of independent results, and for each array an
address and a stride along each axis of that space. So one piece of code slices any job for a
thread, merges its axes, and loops over those beyond the two that a kernel takes.
"""

from __future__ import annotations

import array
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, cast

import numpy as np

from numflow.backends.cpu import foreign, host, kernels, matmul, skipping
from numflow.backends.cpu.code import CACHE_LINE, WORD
from numflow.backends.cpu.gather import GatherKernel, ScatterKernel
from numflow.backends.cpu.maps import Access, MapKernel, access
from numflow.backends.cpu.reduce import ReduceKernel
from numflow.backends.cpu.runner import NestKernel
from numflow.compiler.bind import Sizes
from numflow.compiler.plan import Call, Space, View
from numflow.graph import shapes
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind

# Rough costs in processor cycles, to decide what is worth sharing among threads.
_COSTLY = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos"), 12)
_COSTLY |= {"divide": 4, "sqrt": 5, "erf": 30, "threefry": 40, "shuffle": 100, "power": 300}
_CACHED_POINTS = 8192


class Context(Protocol):
    """What a job needs from the program that it is part of."""

    fault_address: int

    def address(self, view: View) -> int: ...
    def table(self, words: Iterable[int]) -> int: ...
    def check_numbers(self, call: Call[View]) -> list[int]: ...
    def scratch(self, share: int, size: int) -> int: ...


class Strided(NamedTuple):
    address: int
    strides: Sizes  # In bytes.


class Launch(NamedTuple):
    kernel: int
    table: int


@dataclass(frozen=True)
class Job:
    """Attributes:
    own_axes: How many axes at the end mean something to the kernel, and are never merged.
    prepare: Given the job cut to two axes and the share's number, the kernel and its own words.
    cycles: A guess at the time for each point of the space.
    turns: Whether the kernel takes the last two axes in the other order.
    """

    shape: Sizes
    arrays: tuple[Strided, ...]
    own_axes: int
    prepare: Callable[[Job, int], tuple[kernels.Kernel, Iterable[int]]]
    cycles: float
    turns: bool = False

    @property
    def cost(self) -> float:
        return math.prod(self.shape) * self.cycles

    def part(self, axis: int, share: int, shares: int, unit: int = 1) -> Job:
        """One of `shares` slices along `axis`, cut at multiples of `unit`."""
        size = self.shape[axis]
        start, stop = (min(-(-size // unit) * i // shares * unit, size) for i in (share, share + 1))
        arrays = tuple(Strided(at + start * strides[axis], strides) for at, strides in self.arrays)
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, arrays=arrays)

    def merged(self) -> Job:
        """The same work over as few axes as possible, but at least two."""
        columns = [list(strides) for _, strides in self.arrays]
        shape = list(self.shape)
        free = len(shape) - self.own_axes
        for axis in reversed(range(free)):
            is_last = axis == len(shape) - 1
            joins = axis + 1 < free and all(
                s[axis] == s[axis + 1] * shape[axis + 1] for s in columns
            )
            if not is_last and (joins or shape[axis] == 1):
                shape[axis + 1] *= shape[axis]
                for sizes in (shape, *columns):
                    del sizes[axis]
                free -= 1
        pad = max(2 - len(shape), 0)
        pairs = zip(self.arrays, columns, strict=True)
        arrays = tuple(Strided(old.address, (*[0] * pad, *new)) for old, new in pairs)
        return replace(self, shape=(*[1] * pad, *shape), arrays=arrays)

    def _reordered(self, *axes: int) -> Job:
        order = operator.itemgetter(*axes)
        arrays = tuple(Strided(address, order(strides)) for address, strides in self.arrays)
        return replace(self, shape=order(self.shape), arrays=arrays)

    def _tiled(self, axis: int, size: int) -> Job:
        """With `axis` as two, of which the second has `size` places."""
        arrays = tuple(Strided(at, (*s[:axis], s[axis] * size, *s[axis:])) for at, s in self.arrays)
        shape = *self.shape[:axis], self.shape[axis] // size, size, *self.shape[axis + 1 :]
        return replace(self, shape=shape, arrays=arrays)

    def _in_kernel_order(self) -> Job:
        """A map gets as its rows the longest axis of a block that stays in the cache."""
        *axes, rows, columns = range(len(self.shape))
        if self.turns:
            return self._reordered(*axes, columns, rows)
        if self.own_axes or not axes:
            return self
        for axis in reversed(axes):
            most = _CACHED_POINTS // math.prod(self.shape[axis + 1 :])
            fitting = range(1, min(most, self.shape[axis]) + 1)
            size = max((n for n in fitting if self.shape[axis] % n == 0), default=0)
            if size < self.shape[axis]:
                if size > self.shape[rows]:
                    others = (a for a in range(columns + 1) if a != axis + 1)
                    return self._tiled(axis, size)._reordered(*others, axis + 1, columns + 1)
                break
            rows = max(rows, axis, key=self.shape.__getitem__)
        return self._reordered(*(a for a in range(columns) if a != rows), rows, columns)

    def launch(self, context: Context, share: int) -> Launch | None:
        if 0 in self.shape:
            return None
        job = self.merged()._in_kernel_order()
        planes = tuple(Strided(address, strides[-2:]) for address, strides in job.arrays)
        kernel, words = job.prepare(replace(job, shape=job.shape[-2:], arrays=planes), share)
        head = (*job.shape[-2:], *words)
        table = context.table([*head, *_words(planes)])
        launch = Launch(kernels.address(kernel), table)
        for axis in reversed(range(len(job.shape) - 2)):
            moves = [
                word
                for i, (_, strides) in enumerate(job.arrays)
                for word in (table + (len(head) + 3 * i) * WORD, strides[axis])
            ]
            nest = context.table([*launch, job.shape[axis], len(planes), *moves])
            launch = Launch(kernels.address(NestKernel()), nest)
        return launch


def _words(planes: Iterable[Strided]) -> list[int]:
    return [word for address, strides in planes for word in (address, *strides)]


def padded_table(words: Iterable[int]) -> array.array[int]:
    """Kernels write to some tables, so two must not share a cache line."""
    return array.array("q", [*words, *[0] * (CACHE_LINE // WORD)])


def _strided(context: Context, view: View, strides: Iterable[int]) -> Strided:
    size = 1 if view.space is Space.INDEX else view.dtype.itemsize
    return Strided(context.address(view) + view.offset * size, tuple(s * size for s in strides))


def _column_axis(call: Call[View]) -> int | None:
    """The last axis that is not known to be of size 1."""
    return max((axis for axis, size in enumerate(call.node.shape) if size != 1), default=None)


def _map_kernel(call: Call[View], *first: Access) -> MapKernel:
    axis = _column_axis(call)
    operands = (*first, *(access(view, axis) for view in call.operands))
    return MapKernel(call.formula, operands, tuple(access(view, axis) for view in call.outputs))


def _map_cycles(call: Call[View]) -> float:
    arithmetic = sum(_COSTLY.get(step.function, 0.5) for step in call.formula.steps)
    return (arithmetic + len(call.operands) + 2 * len(call.outputs)) / 8


def _map(call: Call[View], context: Context) -> Job:
    views, axis = (*call.operands, *call.outputs), _column_axis(call)
    rank = 0 if axis is None else axis + 1
    prepared = _map_kernel(call), [context.fault_address, *context.check_numbers(call)]
    arrays = tuple(_strided(context, view, view.strides[:rank]) for view in views)
    return Job(views[0].shape[:rank], arrays, 0, lambda job, share: prepared, _map_cycles(call))


def _offsets(context: Context, view: View, axes: slice) -> Strided:
    """A new table, with the offset in bytes of each place along some axes of `view`."""
    shape, table = view.shape[axes], np.zeros(1, INT64)
    for size, stride in zip(shape, view.strides[axes], strict=True):
        table = (table[:, None] + np.arange(size) * stride * view.dtype.itemsize).ravel()
    strides = cast(Sizes, shapes.row_major(shape))
    held = View(Space.CONSTANT, table, INT64, 0, shape, strides, strides)
    return _strided(context, held, (*strides, 0))


def _matmul(call: Call[View], context: Context) -> Job:
    (a, b), views = call.inputs, (*call.operands, *call.outputs)
    shape, depth, item = views[0].shape, b.shape[-2], a.dtype.itemsize
    summed = call.node.attrs.get("summed")  # Of a tensordot.
    depth_offsets = _offsets(context, a, slice(-summed, None)).address if summed else 0
    epilogue = kernels.address(_map_kernel(call, Access(a.dtype.name, "dense")))
    head = [0, 0, context.fault_address, *context.check_numbers(call)]
    is_column = call.node.shape[-1] == 1  # Then the epilogue's vectors run down the rows,
    turns = is_column and not summed  # and the product's too, as b.T @ a.T.
    a_step, b_step = (x * item for x in (a.strides[-1], b.strides[-2])[:: -1 if turns else 1])

    def batched(view: View, *last: int) -> Strided:
        pairs = zip(view.shape[:-2], view.strides[:-2], strict=True)
        own = [0 if size == 1 else stride for size, stride in pairs]
        return _strided(context, view, [*[0] * (len(shape) - 2 - len(own)), *own, *last])

    def prepare(job: Job, share: int) -> tuple[kernels.Kernel, Iterable[int]]:
        (rows, columns), planes = job.shape, job.arrays[len(factors) :]
        if is_column and not turns:
            planes = tuple(Strided(address, (strides[0],) * 2) for address, strides in planes)
        sizes, width = (rows, columns, depth), host.vector_bytes()
        a_strides = (0, 0) if summed else (job.arrays[0].strides[0], a_step)
        strides = a_strides, (b_step, job.arrays[len(factors) - 1].strides[1])
        uneven = {
            i: (down, across) == (0, item)
            and view.dtype == a.dtype
            and view.space is not Space.INDEX
            for i, (view, (_, (down, across))) in enumerate(zip(views, planes, strict=True))
            if down != across * columns
        }
        settings, size = matmul.choose_settings(sizes, *strides, item, width, uneven)
        kernel: kernels.Kernel = matmul.MatmulKernel(a.dtype.name, bool(summed))
        if found := skipping.with_skipping(settings, sizes, strides, a.dtype, width):
            settings, size = (
                found[0]._replace(dense_kernel=kernels.address(kernel)),
                max(size, found[1]),
            )
            kernel = skipping.SkippingKernel(a.dtype.name)
        table = context.table([*head, 0, 0, item, *_words(planes)])
        settings = settings._replace(
            scratch=context.scratch(share, size),
            epilogue=epilogue,
            epilogue_table=table,
            epilogue_matrices=table + len(head) * WORD,
            matrix_count=len(planes),
            depth_offsets=depth_offsets,
        )
        return kernel, settings

    if summed:
        factors = [_strided(context, a, [0] * len(shape)), _offsets(context, a, slice(-summed))]
    else:
        factors = [batched(a, a.strides[-2], 0)]
    factors.append(batched(b, 0, 1 if is_column else b.strides[-1]))
    arrays = (
        *factors[:: -1 if turns else 1],
        *(_strided(context, view, view.strides) for view in views),
    )
    own_axes = 1 if summed and not is_column else 2  # With one B for all, the rows can merge.
    return Job(shape, arrays, own_axes, prepare, depth * item / 56 + _map_cycles(call), turns)


def _reduce(call: Call[View], context: Context) -> Job:
    (x,), (out,), axes = call.inputs, call.outputs, call.node.attrs["axes"]
    first, after = axes[0], axes[-1] + 1
    count, inner = math.prod(x.shape[first:after]), math.prod(x.shape[after:])
    along_rows = all(size == 1 for size in call.node.shape[after:])
    width = shapes.product(call.node.shape[after:])  # Each pass over a large array costs as much.
    vectors = 2 if width is None or width * x.dtype.itemsize <= 2 * host.vector_bytes() else 8
    vectors = vectors * 4 // max(x.dtype.itemsize, 4)
    kernel = ReduceKernel(call.node.op.name, x.dtype.name, 0 if along_rows else vectors)
    arrays = tuple(_strided(context, view, (*view.strides[:first], 1)) for view in (x, out))
    prepared = kernel, [count, inner * x.dtype.itemsize]
    cycles = count / 4 + 20 * along_rows
    return Job((*x.shape[:first], inner), arrays, 1, lambda job, share: prepared, cycles)


def _gather(call: Call[View], context: Context) -> Job:
    (x, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, rank, item = math.prod(x.shape[axis + 1 :]), axis + len(indices.shape), x.dtype.itemsize
    arrays = (
        _strided(context, x, (*x.strides[:axis], *[0] * len(indices.shape), 1)),
        _strided(context, indices, (*[0] * axis, *indices.strides, 0)),
        _strided(context, out, (*out.strides[:rank], 1)),
    )
    prepared = GatherKernel(item), [x.shape[axis], inner * item]
    cycles = item / 3 + 10 / max(inner, 1)
    return Job((*out.shape[:rank], inner), arrays, 1, lambda job, share: prepared, cycles)


def _scatter(call: Call[View], context: Context) -> Job:
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, count = math.prod(out.shape[axis + 1 :]), math.prod(indices.shape)
    arrays = tuple(_strided(context, view, (*view.strides[:axis], 1)) for view in (updates, out))
    words = [_strided(context, indices, ()).address, count, out.shape[axis]]
    puts = call.node.op.name == "put"
    prepared = ScatterKernel(out.dtype.name, puts), [*words, inner * out.dtype.itemsize]
    cycles = (count + (0 if puts else out.shape[axis])) / 2
    return Job((*out.shape[:axis], inner), arrays, 1, lambda job, share: prepared, cycles)


def _custom(call: Call[View], context: Context) -> Job:
    """The user's function takes whole arrays, so the job is a single point."""
    [number] = context.check_numbers(replace(call, checks=(call.node,)))
    words = [foreign.address(call.node), context.fault_address, number]
    for view in *call.inputs, *call.outputs:
        words += _strided(context, view, ()).address, *view.shape
    return Job((1,), (), 0, lambda job, share: (foreign.ArrayKernel(), words), 0)


_MAKERS = {
    Kind.CUSTOM: _custom,
    Kind.MAP: _map,
    Kind.MATMUL: _matmul,
    Kind.REDUCE: _reduce,
    Kind.GATHER: _gather,
    Kind.SCATTER: _scatter,
}


def make_job(call: Call[View], context: Context) -> Job:
    return _MAKERS[call.kind](call, context)
