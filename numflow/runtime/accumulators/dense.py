"""The accumulator of dense gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy import ndarray

from numflow import _memory
from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.backends.interface import Backend
from numflow.errors import InvalidArgumentError
from numflow.graph.shapes import fits, show
from numflow.runtime.accumulators.base import BaseAccumulator
from numflow.runtime.accumulators.pending import (
    AccumulatorSettings,
    Round,
    Sizes,
    State,
    bad_state,
    dense_array,
    entry,
)

_in_context = "The gradient {}.".format


class DenseRound(Round):
    """A round of dense gradients. Its saved `sum` has the shape [0] if there are none."""

    KEYS = ("sum",)

    def __init__(self, settings: AccumulatorSettings, backend: Backend) -> None:
        super().__init__(settings, backend)
        self.sum = backend.dense_sum(settings.sum_dtype)
        self._is_mean = settings.reduction_type == "MEAN"
        self._narrows = settings.dtype != settings.sum_dtype

    def check(self, shape: Sizes) -> None:
        declared = self.settings.shape
        if declared and not fits(shape, declared):
            wanted = f"the accumulator's is {show(declared)}"
        elif self.count and self.shape is not None and shape != self.shape:
            wanted = f"those held have {show(self.shape)}"
        else:
            return
        raise InvalidArgumentError(_in_context(f"has the shape {show(shape)}, but {wanted}"))

    def add(self, gradient: Array, weight: float, count: int = 1, scale: float = 0.0) -> None:
        total = self.weight
        commit = self.sum.add(gradient, scale or weight, not total) if weight else None
        self.shape, self.count, self.weight = gradient.shape, self.count + count, total + weight
        if commit:
            commit()

    def result(self) -> Any:
        weight = self.weight
        result = self.sum.divided(weight if self._is_mean else 1.0) if weight else self._zeros()
        if self._narrows:
            result = self.narrowed(result)
        return result if self.shape else result[()]

    def save(self) -> State:
        return {"sum": self.sum.divided(1.0) if self.weight else self._zeros()}

    def check_saved(self, state: Mapping[str, Any], count: int, weight: float) -> Sizes:
        total = entry(state, "sum", self.settings.sum_dtype, None if count else (0,))
        if not weight and total.any():
            raise bad_state("'sum' is not zero, but the weight is")
        return total.shape

    def merge(self, state: Mapping[str, Any], count: int, weight: float) -> None:
        self.add(entry(state, "sum", self.settings.sum_dtype), weight, count, scale=1.0)

    def _zeros(self) -> Array:
        shape = self.shape if self.count and self.shape is not None else (0,)
        return _memory.allocate(shape, self.settings.sum_dtype, _in_context)


class Accumulator(BaseAccumulator[Array]):
    """Sums the gradients that are not stale, until a take returns their mean or sum.

    Args:
        dtype: float32, float64, or float16, which is summed in float32.
        shape: `None` or empty for any shape; `None` in it is any size. The first gradient after
            each take fixes what is left open. Nothing broadcasts.
        reduction_type: "MEAN" or "SUM".
        device: Where the sum is kept.
    """

    _round_type = DenseRound
    _round: DenseRound

    def apply_grad(self, grad: Any, local_step: int | None = None, weight: float = 1.0) -> bool:
        """Adds `weight * grad` if `local_step` is at least `global_step`, and says whether it did.

        With no `local_step`, the gradient counts for the current step. One that is refused with an
        error changes nothing.
        """
        if type(grad) is not ndarray or grad.dtype is not self._sum_dtype:
            grad = dense_array(grad, self._sum_dtype, _in_context)
        elif (
            self._round.sum.staging is not None
            and type(weight) is float
            and weight == 1.0
            and (local_step is None or type(local_step) is int)
        ):
            # What `_apply` does with a small gradient that it has no reason to refuse or drop.
            try:
                self._lock.acquire()  # A `with` statement would take longer than the kernel.
                held = self._round
                staging, total = held.sum.staging, held.weight
                if (
                    staging is not None
                    and grad.shape == staging.shape
                    and (total or not held.count)  # Or the round may have another shape.
                    and (local_step is None or self._step <= local_step <= INT64_MAX)
                    and not (self._waits or self._is_closed or self._is_busy)
                ):
                    staging.values[...] = grad
                    held.shape, held.count, held.weight = staging.shape, held.count + 1, total + 1.0
                    (staging.add if total else staging.overwrite)()
                    return True
            finally:
                try:  # noqa: SIM105 (Ctrl-C could come at a call before the release.)
                    self._lock.release()
                except RuntimeError:  # Ctrl-C came while another thread had the lock.
                    pass
        if not grad.flags.c_contiguous:
            grad = dense_array(grad, self._sum_dtype, _in_context)
        return self._apply(grad, grad.shape, local_step, weight)
