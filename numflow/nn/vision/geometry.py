"""What convolution and pooling share: the geometry of their windows, and their padding."""

from __future__ import annotations

from typing import Any, NamedTuple

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.graph.shapes import as_tuple
from numflow.nn.layer import layer_error
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def repeated(what: str, value: Any, count: int) -> tuple[Any, ...]:
    """Returns `count` values: those given, or a single one repeated."""
    values = as_tuple(value)
    if len(values) not in (1, count):
        several = f" or {count} of them" if count > 1 else ""
        raise InvalidArgumentError(f"{what} must be an integer{several}, not {value!r}.")
    return values * (count // len(values))


def with_spatial_axes(x: Tensor, rank: int) -> Tensor:
    """Returns a layer's input, after checking that it has `rank` spatial axes."""
    if x.ndim != rank + 2:
        raise layer_error(f"needs an input of (batch, {_AXES[rank]}, channels), not {type_of(x)}")
    return x


def same_widths(window: Window, length: Any) -> tuple[Any, Any]:
    """The padding that gives ceil(length / stride) windows. Its larger half comes last."""
    total = window.span - 1 - (length - 1) % window.stride
    total = ops.maximum(total, 0) if isinstance(total, Tensor) else max(total, 0)
    return total // 2, total - total // 2


class Geometry(NamedTuple):
    """A window for each spatial axis, and the padding around those axes, or `None` for "same"."""

    windows: tuple[Window, ...]
    padding: Widths | None

    @staticmethod
    def parse(rank: int, size: Any, stride: Any, dilation: Any, padding: Any) -> Geometry:
        """The size, stride and dilation are each one integer, or one for each spatial axis."""
        given = {"A window's size": size, "stride": stride, "dilation": dilation}
        numbers = (
            [integer(what, n, 1) for n in repeated(what, value, rank)]
            for what, value in given.items()
        )
        return Geometry(tuple(map(Window, *numbers)), _parse_padding(padding, rank))

    def padded(self, x: Tensor, mode: str = "constant", value: float = 0) -> tuple[Tensor, Widths]:
        """Adds the padding that a windowed op cannot add, and returns the widths that remain.

        Such an op takes only fixed widths, of a constant.
        """
        rest = []
        for axis, window in enumerate(self.windows, 1):
            length = sources.shape(x)[axis]
            if self.padding is not None:
                widths = self.padding[axis - 1]
            elif window.stride == 1 or window.span == 1:
                widths = same_widths(window, 1)
            else:
                widths = same_widths(window, length)
            if isinstance(widths[0], Tensor):
                # Pad by the most that any length needs, and skip what this length does not.
                most = (window.span - 1) // 2
                x = _pad_axis(x, axis, (most, window.span - 1), mode, value)
                positions = sources.iota([length + (window.span - 1)], x.graph)
                x, widths = ops.take(x, positions + (most - widths[0]), axis), (0, 0)
            elif mode != "constant":
                x, widths = _pad_axis(x, axis, widths, mode, value), (0, 0)
            rest.append(widths)
        return x, tuple(rest)


def _pad_axis(x: Tensor, axis: int, widths: tuple[int, int], mode: str, value: float) -> Tensor:
    everywhere = [widths if i == axis else (0, 0) for i in range(x.ndim)]
    return ops.pad(x, everywhere, mode, constant_values=value)


def _parse_padding(padding: Any, rank: int) -> Widths | None:
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise InvalidArgumentError(
                f"padding must be 'valid', 'same' or numbers, not {padding!r}."
            )
        return ((0, 0),) * rank if padding == "valid" else None
    is_one_pair = rank == 1 and len(as_tuple(padding)) == 2
    axes = repeated("padding", [padding] if is_one_pair else padding, rank)
    pairs = (repeated("An axis's padding", pair, 2) for pair in axes)
    return tuple((integer("padding", a), integer("padding", b)) for a, b in pairs)
