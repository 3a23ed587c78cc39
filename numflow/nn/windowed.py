"""What convolution and pooling layers share: the geometry of their windows."""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.build import blaming
from numflow.graph.shapes import as_tuple
from numflow.graph.tensor import Tensor, type_of
from numflow.nn.layer import Layer
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

_AXES = {1: "(batch, length, channels)", 2: "(batch, height, width, channels)"}


def _several(what: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value stands for `count` equal ones."""
    values = as_tuple(value)
    if len(values) not in (1, count):
        several = f" or {count} of them" if count > 1 else ""
        raise InvalidArgumentError(f"{what} must be an integer{several}, not {value!r}.")
    return values * (count // len(values))


class Windowed(Layer):
    """Each size is one integer, or one for each axis between the batch and the channels."""

    _rank: int

    def __init__(
        self, size: Any, stride: Any, dilation: Any, padding: Any, name: str | None, dtype: Any
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        if self.dtype.kind != "f":
            kind = type(self).__name__
            raise InvalidArgumentError(f"A {kind} layer's dtype must be a float, not {self.dtype}.")
        given = {"A window's size": size, "stride": stride, "dilation": dilation}
        numbers = (
            [integer(what, n, 1) for n in _several(what, value, self._rank)]
            for what, value in given.items()
        )
        self._windows = tuple(map(Window, *numbers))
        self._padding = self._parse_padding(padding)

    def _parse_padding(self, padding: Any) -> Widths | None:
        """`None` is "same"."""
        if isinstance(padding, str):
            if padding not in ("valid", "same"):
                raise InvalidArgumentError(
                    f"padding must be 'valid', 'same' or numbers, not {padding!r}."
                )
            return ((0, 0),) * self._rank if padding == "valid" else None
        is_one_pair = self._rank == 1 and len(as_tuple(padding)) == 2
        axes = _several("padding", [padding] if is_one_pair else padding, self._rank)
        pairs = (_several("An axis's padding", pair, 2) for pair in axes)
        return tuple((integer("padding", a), integer("padding", b)) for a, b in pairs)

    def _input(self, x: Any) -> Tensor:
        tensor = self._cast(x)
        if tensor.ndim != self._rank + 2:
            raise self._refusal(f"needs an input of {_AXES[self._rank]}, not {type_of(tensor)}")
        return tensor

    def _widths(self, x: Tensor) -> Widths:
        """With "same" there are ceil(length / stride) results, and odd padding goes last."""
        if self._padding is not None:
            return self._padding
        widths = []
        for length, window in zip(x.shape[1:], self._windows, strict=False):
            if length is None and window.stride > 1 and window.span > 1:
                raise self._refusal(
                    f"cannot pad {type_of(x)} to 'same' with a stride, because the padding depends "
                    "on a run-time size; give the padding as numbers, such as padding=1"
                )
            total = max(window.span - 1 - ((length or 1) - 1) % window.stride, 0)
            widths.append((total // 2, total - total // 2))
        return tuple(widths)

    def _refusal(self, complaint: str) -> InvalidArgumentError:
        return InvalidArgumentError(blaming("The layer")(complaint))
