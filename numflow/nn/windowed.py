"""What convolution and pooling layers share: the geometry of their windows."""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.graph.shapes import as_tuple
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import require_floats
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

_AXES = {1: "(batch, length, channels)", 2: "(batch, height, width, channels)"}


def _expand(what: str, value: Any, count: int) -> tuple[Any, ...]:
    """Returns `count` values: those given, or a single one repeated."""
    values = as_tuple(value)
    if len(values) not in (1, count):
        several = f" or {count} of them" if count > 1 else ""
        raise InvalidArgumentError(f"{what} must be an integer{several}, not {value!r}.")
    return values * (count // len(values))


class Windowed(Layer):
    """The base class of layers that slide a window over `_rank` spatial axes.

    The size, stride and dilation are each one integer, or one for each spatial axis.
    """

    _rank: int

    def __init__(
        self, size: Any, stride: Any, dilation: Any, padding: Any, name: str | None, dtype: Any
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        given = {"A window's size": size, "stride": stride, "dilation": dilation}
        numbers = (
            [integer(what, n, 1) for n in _expand(what, value, self._rank)]
            for what, value in given.items()
        )
        self._windows = tuple(map(Window, *numbers))
        self._padding = self._parse_padding(padding)

    def _parse_padding(self, padding: Any) -> Widths | None:
        """Returns the padding before and after each spatial axis, or `None` for "same"."""
        if isinstance(padding, str):
            if padding not in ("valid", "same"):
                raise InvalidArgumentError(
                    f"padding must be 'valid', 'same' or numbers, not {padding!r}."
                )
            return ((0, 0),) * self._rank if padding == "valid" else None
        is_one_pair = self._rank == 1 and len(as_tuple(padding)) == 2
        axes = _expand("padding", [padding] if is_one_pair else padding, self._rank)
        pairs = (_expand("An axis's padding", pair, 2) for pair in axes)
        return tuple((integer("padding", a), integer("padding", b)) for a, b in pairs)

    def _input(self, x: Any) -> Tensor:
        tensor = self._cast(x)
        if tensor.ndim != self._rank + 2:
            raise layer_error(f"needs an input of {_AXES[self._rank]}, not {type_of(tensor)}")
        return tensor

    def _padding_for(self, x: Tensor) -> Widths:
        """Returns the padding for the input `x`.

        "same" gives ceil(length / stride) results, and puts the larger half of the padding last.
        """
        if self._padding is not None:
            return self._padding
        widths = []
        for length, window in zip(x.shape[1:], self._windows, strict=False):
            if length is None and window.stride > 1 and window.span > 1:
                raise layer_error(
                    f"cannot pad {type_of(x)} to 'same' with a stride, because the padding depends "
                    "on a run-time size; give the padding as numbers, such as padding=1"
                )
            total = max(window.span - 1 - ((length or 1) - 1) % window.stride, 0)
            widths.append((total // 2, total - total // 2))
        return tuple(widths)
