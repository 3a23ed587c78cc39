"""A line search for the strong Wolfe conditions, as one `while_loop`.

It is algorithms 3.5 and 3.6 of Nocedal and Wright, "Numerical Optimization" (2006), in one loop:
the step grows until an interval brackets a good one, and cubic interpolation then narrows that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numflow import _nest
from numflow.graph.core import Tensor
from numflow.ops import api as ops

_DECREASE, _CURVATURE = 1e-4, 0.9  # The constants of the two Wolfe conditions.
_GROWTH = 2, 10  # The least and the greatest factor by which a step grows.
_MARGIN = 0.1  # A trial stays this fraction of the interval away from its ends.


class Point(NamedTuple):
    """A step along the line, the loss there, and its slope. All are float64 scalars."""

    step: Tensor
    loss: Tensor
    slope: Tensor


class Search(NamedTuple):
    """The state of a search.

    Attributes:
        best: The point of least loss that decreases it enough. Its step is 0 until there is one.
        gradients: The gradients at `best`.
        bound: The other end of the interval. Its step is infinite until there is one.
        trial: The step to try next.
    """

    best: Point
    gradients: list[Tensor]
    bound: Point
    trial: Tensor
    goes_on: Tensor
    evaluations: Tensor


def search(
    evaluate: Callable[[Tensor], tuple[Point, list[Tensor]]],
    start: Point,
    gradients: list[Tensor],
    first: Tensor,
    most: int,
    resolution: float,
) -> Search:
    """Searches from the step `first`, with at most `most` evaluations.

    A point where the loss or its slope is not finite counts as too far.

    Args:
        evaluate: Builds the point at a step, and the gradients there.
        resolution: The smallest relative change of the loss that rounding lets through.
    """

    def attempt(old: Search) -> Search:
        new, found = evaluate(old.trial)
        is_enough = new.loss <= start.loss + _DECREASE * new.step * start.slope
        is_better = _is_finite(new) & is_enough & (new.loss < old.best.loss)
        is_done = is_better & (abs(new.slope) <= -_CURVATURE * start.slope)
        has_passed = new.slope * (old.bound.step - old.best.step) >= 0
        best, kept = _where(is_better, (new, found), (old.best, old.gradients))
        bound = _where(is_better, _where(has_passed, old.best, old.bound), new)

        is_open, width = ops.isinf(bound.step), bound.step - best.step
        guess = _cubic_minimum(best, _where(is_open, old.best, bound))
        least, greatest = (factor * best.step for factor in _GROWTH)
        further = ops.where(guess > best.step, ops.clip(guess, least, greatest), greatest)
        fraction = ops.clip((guess - best.step) / width, _MARGIN, 1 - _MARGIN)
        fraction = ops.where(ops.isnan(fraction), _MARGIN, fraction)
        trial = ops.where(is_open, further, best.step + fraction * width)
        can_gain = abs(width * start.slope) > resolution * abs(best.loss)
        return Search(best, kept, bound, trial, can_gain & ~is_done, old.evaluations + 1)

    descends = _is_finite(start) & (start.slope < 0) & (first > 0)
    # With an infinite constant in the update, checkpoints would take infinite weights as meant.
    nowhere = start._replace(step=1 / start.step)
    state = Search(start, gradients, nowhere, first, descends, ops.constant(0))
    result: Search = ops.while_loop(lambda state: state.goes_on, attempt, state, max_steps=most)
    return result


def _is_finite(point: Point) -> Tensor:
    return ops.isfinite(point.loss) & ops.isfinite(point.slope)


def _where(condition: Tensor, a: Any, b: Any) -> Any:
    pairs = zip(_nest.leaves(a), _nest.leaves(b), strict=True)
    return _nest.refill(a, (ops.where(condition, x, y) for x, y in pairs))


def _cubic_minimum(a: Point, b: Point) -> Tensor:
    """The step at which the cubic through two points has its minimum, or NaN if it has none."""
    width = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    root = ops.sign(width) * ops.sqrt(bend * bend - a.slope * b.slope)
    return b.step - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
