"""When the CPU uses its depthwise kernel, and that kernel's tasks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from numflow._memory import round_up
from numflow.backends.cpu.kernels.convolution.depthwise import (
    SEGMENT,
    DepthwiseKernel,
    Image,
    Settings,
    Stencil,
)
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.plan import Call, View
from numflow.graph.shapes import Shape
from numflow.ops.shape.windows import Window

_MOST_TERMS = 81  # The kernel has an instruction for each weight and each phase.
_BAND_PIXELS = 4096  # Of a partial sum for the weights' gradient.


def suits(weights: Shape, spans: Sequence[Window]) -> bool:
    """Whether the weights are those of a depthwise convolution that the kernel can do."""
    is_small = math.prod(max(window.size, window.stride) for window in spans) <= _MOST_TERMS
    return len(weights) == len(spans) + 1 <= 3 and is_small and all(weights)


def _band(width: int) -> int:
    return _BAND_PIXELS // min(width or 1, SEGMENT)


def part_counts(y: Shape) -> Shape:
    """The leading axes of the partial sums of the weights' gradient: examples, and parts."""
    height, width = (1, *y[1:-1])[-2:]
    if height is None or width is None:
        return y[0], None
    return y[0], -(-height // _band(width)) * -(-width // SEGMENT)


def _stencil(window: Window, is_transposed: bool) -> Stencil:
    places = [(i, i * window.dilation) for i in range(window.size)]
    if not is_transposed:
        return Stencil(window.stride, (tuple(places),))
    stride = window.stride
    phases = (
        tuple((i, -(at // stride)) for i, at in places if at % stride == phase)
        for phase in range(stride)
    )
    return Stencil(1, tuple(phases))


def task(
    call: Call[View], context: TaskContext, is_transposed: bool = False, is_gradient: bool = False
) -> Task:
    """The task of a convolution or of either gradient. Its axes are examples, bands, segments."""
    x, weights, y = *call.inputs, *call.outputs
    weights, y = (y, weights) if is_gradient else (weights, y)
    spans, widths = call.node.attrs["spans"], call.node.attrs["widths"]
    down, across = (_stencil(window, is_transposed) for window in (Window(1), *spans)[-2:])
    x_size, y_size = ((1, *view.shape[1:-1])[-2:] for view in (x, y))
    padding = tuple(before for before, _ in ((0, 0), *widths)[-2:])
    x_corner, y_corner = ((0, 0), padding) if is_transposed else (padding, (0, 0))
    rows, columns = (
        -(-(size + skipped) // len(stencil.phases))
        for size, skipped, stencil in zip(y_size, y_corner, (down, across), strict=True)
    )
    channels, item, phases = x.shape[-1], x.dtype.itemsize, len(across.phases)
    lanes = min(processor.vector_bytes() // item, 1 << channels.bit_length() - 1)
    kernel = DepthwiseKernel(x.dtype.name, lanes, down, across, is_gradient)
    first_inner = max(
        -((across.offsets[0] - x_corner[1]) // across.stride), -(-y_corner[1] // phases)
    )
    inner_stop = min(
        (x_size[1] + x_corner[1] - 1 - across.offsets[-1]) // across.stride + 1,
        (y_size[1] + y_corner[1]) // phases,
    )
    band = _band(columns) if is_gradient else 1
    bands, segments, pixel = -(-rows // band), -(-columns // SEGMENT), channels * item
    if len(spans) == 1:  # No row is outside, and the next segment follows in memory.
        spare, aheads = round_up(pixel), [SEGMENT * pixel * n for n in (across.stride, phases)]
    else:
        spare = round_up(max(x_size[1], y_size[1], 1) * pixel)
        aheads = [(down.offsets[-1] + 1) * x_size[1] * pixel, len(down.phases) * y_size[1] * pixel]

    def prepare(ranges: list[range], share: int) -> tuple[DepthwiseKernel, Iterable[int]]:
        examples, own_bands, own_segments = ranges

        def start(view: View, has_examples: bool = True) -> int:
            skipped = has_examples * examples.start * view.strides[0] * item
            return strided(context, view, ()).address + skipped

        settings = Settings(
            scratch=context.scratch(share, 2 * spare),
            weights=start(weights, is_gradient),
            channels=channels,
            examples=len(examples),
            first_row=own_bands.start * band,
            row_stop=min(own_bands.stop * band, rows),
            first_column=own_segments.start * SEGMENT,
            column_stop=min(own_segments.stop * SEGMENT, columns),
            first_inner=first_inner,
            inner_stop=inner_stop,
            band=band,
            bands=bands,
            segments=segments,
        )
        inputs = Image._make((start(x), *x_size, *x_corner, 0, aheads[0]))
        results = Image._make((start(y), *y_size, *y_corner, spare, aheads[1]))
        return kernel, (*settings, *inputs, *results)

    vectors = min(band, rows) * min(columns, SEGMENT) * -(-channels // lanes)
    cycles, row_bytes = (
        vectors * (down.size * across.size / 2 + 3),
        (x.strides[0] + y.strides[0]) * item,
    )
    return ranged_task((y.shape[0], bands, segments), prepare, cycles, row_bytes)
