"""`nf.vmap`, and `nf.jacobian` and `nf.hessian`, which map a gradient over a result's elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numflow import _nest
from numflow.errors import InvalidArgumentError
from numflow.functions import Differentiated, Function, derived, is_array
from numflow.graph.build import error_context
from numflow.graph.core import Node, Tensor, type_of
from numflow.graph.walk import graph_of
from numflow.ops import batching, sources
from numflow.ops.shape import filling, views
from numflow.ops.stateful import running_averages
from numflow.ops.stateful.running_averages import Offer
from numflow.transforms.batching import Batcher, map_rows
from numflow.transforms.reverse import gradients

Refusal = Callable[[str], Exception]  # Makes the error for a complaint.


def check_axes(what: str, axes: Any) -> None:
    """Checks the nest of axes that was given as the argument `what`."""
    for axis in _nest.leaves(axes):
        if isinstance(axis, bool) or not hasattr(axis, "__index__") or isinstance(axis, Node):
            raise InvalidArgumentError(f"{what} must hold integers and None, not {axis!r}.")


def _axes_for(axes: Any, nest: Any, refuse: Refusal) -> list[int | None]:
    """An axis for each leaf of `nest`. An entry of `axes` counts for all that is nested there."""
    if nest is None:
        return []
    if isinstance(axes, Mapping):
        if isinstance(nest, Mapping) and axes.keys() == nest.keys():
            return [axis for key in nest for axis in _axes_for(axes[key], nest[key], refuse)]
    elif not isinstance(axes, list | tuple):
        return [None if axes is None else int(axes)] * len(_nest.leaves(nest))
    elif isinstance(nest, list | tuple) and len(axes) == len(nest):
        return [axis for pair in zip(axes, nest, strict=True) for axis in _axes_for(*pair, refuse)]
    shown = str(_nest.map_leaves(_shown, nest)).replace("'", "")
    raise refuse(f"{axes!r}, which do not match {shown}")


def _shown(value: Any) -> str:
    return type_of(value) if isinstance(value, Tensor) else type(value).__name__


def one_example(
    args: Sequence[Any], in_axes: Any, refuse: Refusal, size: int | None = None
) -> tuple[Batcher, Any]:
    """Starts a vmap over `args`. Returns its batcher, and the arguments for one example.

    `size` is the number of examples, if that is given apart from the arguments.
    """
    leaves = _nest.leaves(args)
    axes = _axes_for(in_axes, args, lambda problem: refuse(f"has the in_axes {problem}"))
    mapped: dict[int, Tensor] = {}
    for i, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is not None:
            x = sources.constant(x) if is_array(x) else x
            if not isinstance(x, Tensor) or not -x.ndim <= axis < x.ndim:
                raise refuse(
                    f"cannot map over axis {axis} of {_shown(x)}; an argument that all examples "
                    "share needs None in in_axes"
                )
            mapped[i] = batching.move(x, axis % x.ndim, 0)
    known = sorted(n for n in {size, *(x.shape[0] for x in mapped.values())} if n is not None)
    if len(known) > 1:
        raise refuse(f"needs the same size along all the axes that it maps over, not {known}")
    if not known and not mapped:
        raise refuse("needs a positional argument to map over")
    count = known[0] if known else sources.shape(next(iter(mapped.values())))[0]
    batcher = Batcher(graph_of(leaves), count)
    rows = (batcher.example(mapped[i]) if i in mapped else x for i, x in enumerate(leaves))
    return batcher, _nest.refill(args, rows)


def stacked(
    batcher: Batcher, results: Any, out_axes: Any, offers: Sequence[Offer], refuse: Refusal
) -> Any:
    """Ends a vmap: turns one example's `results` into the batch's, and passes its `offers` on."""

    def stack(y: Node, axis: int | None) -> Any:
        if not isinstance(y, Tensor):
            return batcher.result(y)
        if axis is None:
            if batcher.is_batched(y):
                raise refuse(f"has None in out_axes for {type_of(y)}, which differs by example")
            return batcher.result(y)
        if not -y.ndim - 1 <= axis <= y.ndim:
            raise refuse(f"cannot stack results of {type_of(y)} along axis {axis}")
        return batching.move(batcher.full(y), 0, axis % (y.ndim + 1))

    ys = [y if isinstance(y, Node) else sources.constant(y) for y in _nest.leaves(results)]
    axes = _axes_for(out_axes, results, lambda problem: refuse(f"has the out_axes {problem}"))
    graph_of([graph_of().global_step, *ys])
    batcher.rebuild([*ys, *(x for offer in offers for x in offer[2:] if isinstance(x, Tensor))])
    stacks = [stack(*pair) for pair in zip(ys, axes, strict=True)]
    for average, _, sample, when in offers:
        if batcher.is_batched(when) or batcher.is_batched(sample) > batcher.is_batched(average):
            raise refuse(
                f"would give {average.name!r} another update for each example. Pass "
                "training=False, or call the layer through with_weights, which leaves running "
                "averages alone, or use a LayerNorm"
            )
    for average, result, sample, when in offers:
        sample = batcher.full(sample) if batcher.is_batched(average) else batcher.result(sample)
        batcher.result(average).offer(result, sample, batcher.result(when))
    return _nest.refill(results, stacks)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`f`, a function of one example, as a function of a batch. It returns the results stacked.

    Each op of `f` runs once, on the whole batch. Random ops draw independently for each example.

    Args:
        in_axes: The axis of the positional arguments to map over, or a tuple with an entry for each
            of them. `None` is for an argument that all examples share, as they do keyword
            arguments. An entry may nest as its argument does.
        out_axes: Likewise, where the batch's axis goes in the results. `None` is for a result that
            is the same for all examples.
    """
    check_axes("in_axes", in_axes)
    check_axes("out_axes", out_axes)

    def build(f: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        def refuse(complaint: str) -> Exception:
            return InvalidArgumentError(error_context("The vmap of", name)(complaint))

        batcher, own = one_example(args, in_axes, refuse)
        with running_averages.held_back() as offers:
            results = f(*own, **kwargs)
        return stacked(batcher, results, out_axes, offers, refuse)

    return derived(f, build, vmap, in_axes, out_axes)


def _jacobians(y: Tensor, xs: list[Tensor]) -> list[Tensor]:
    """For each of `xs`, the derivatives of `y`, in the shape of `y` followed by its own."""
    if not y.ndim:
        found = gradients(y, xs)
    else:
        elements = sources.iota(sources.shape(y), y.graph)
        numbers = sources.iota(sources.shape(views.reshape(elements, -1)), y.graph)

        def row(number: Tensor) -> list[Tensor | None]:
            return gradients(y * (elements == number).astype(y.dtype), xs)

        found = map_rows(row, [numbers], [True])
    sizes = [(*sources.shape(y), *sources.shape(x)) for x in xs]
    return [
        filling.zeros(shape, x.dtype) if rows is None else views.reshape(rows, shape)
        for x, rows, shape in zip(xs, found, sizes, strict=True)
    ]


def jacobian(f: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Function:
    """A function that gives the derivative of each result of `f` for the argument `argnums`.

    For a result `y` and an argument `x`, it has the shape `(*y.shape, *x.shape)`. It nests as the
    results do, and within each result as the argument does. A tuple of `argnums` gives a tuple
    there. The cost is that of one batched backward pass, with a row for each element of `y`.
    """
    positions = Differentiated(argnums, "The Jacobian of")

    def build(f: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        args, chosen = positions.choose(name, args)

        def derivatives(y: Any) -> Any:
            y = sources.constant(y) if isinstance(y, float) or is_array(y) else y
            if not isinstance(y, Tensor) or y.dtype.kind != "f":
                raise positions.error(name, f"needs floats as its results, not {_shown(y)}")
            return _nest.refill(chosen, _jacobians(y, _nest.leaves(chosen)))

        return _nest.map_leaves(derivatives, f(*args, **kwargs))

    return derived(f, build, jacobian, argnums)


def hessian(f: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Function:
    """A function that gives the second derivatives of `f`: the `jacobian` of its `jacobian`.

    For a scalar result and an argument `x`, they have the shape `(*x.shape, *x.shape)`.
    """
    return jacobian(jacobian(f, argnums), argnums)
