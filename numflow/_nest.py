"""Walking nests: lists, tuples and dicts inside each other, whose other items are the leaves."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numflow.errors import InvalidArgumentError

MAX_DEPTH = 64


def map_leaves(
    function: Callable[[Any], Any],
    nest: Any,
    containers: tuple[type, ...] = (list, tuple, Mapping),
    depth: int = 0,
) -> Any:
    """Copies a nest, with `function` applied to each leaf. `None` is an empty nest."""
    if nest is None:
        return None
    if not isinstance(nest, containers):
        return function(nest)
    if depth == MAX_DEPTH:
        raise InvalidArgumentError(f"Lists, tuples and dicts may nest at most {MAX_DEPTH} deep.")
    if isinstance(nest, Mapping):
        return {
            key: map_leaves(function, item, containers, depth + 1) for key, item in nest.items()
        }
    assert isinstance(nest, list | tuple)
    items = [map_leaves(function, item, containers, depth + 1) for item in nest]
    if isinstance(nest, list):
        return items
    return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)


def leaves(nest: Any) -> list[Any]:
    """Lists the leaves of a nest, in order."""
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def refill(nest: Any, values: Iterable[Any]) -> Any:
    """Copies `nest`, with its leaves replaced by `values`, in order."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nest)
