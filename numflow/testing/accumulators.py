"""Hypothesis state machines that compare any accumulator with a simple model: a list."""

from __future__ import annotations

import abc
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from numflow._memory import Array
from numflow.errors import DeadlineExceededError, InvalidArgumentError
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.sparse import SparseAccumulator

Gradient = tuple[Array, ...]  # The leading arguments of `apply_grad`; the values come last.
Sizes = tuple[int, ...]

_TIMEOUT_SECONDS = 20.0
_SEEDS = st.integers(0, 2**16)
# With small whole values, these weights make every sum exact, in whatever order it is formed.
_WEIGHTS = st.sampled_from([1.0, 1.0, 2.0, 3.0, 0.25, 0.0])
_LAGS = st.sampled_from([0, 0, -1, 1, 5])


def _pickled(accumulator: Any) -> Any:
    return pickle.loads(pickle.dumps(accumulator))


class _BaseMachine(RuleBasedStateMachine):
    """The rules that dense and sparse accumulators share.

    Each rule makes the same call on the real accumulator and on the model, which is the list of the
    gradients that are held, with their weights.
    """

    def __init__(self, factory: Callable[..., Any], restore: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self._factory, self._restore = factory, restore
        self._real: Any = None
        self._held: list[tuple[Gradient, float]] = []
        self._step = self._dropped = 0

    @initialize(
        dtype=st.sampled_from(["float32", "float64", "float16"]),
        shape=st.sampled_from([None, (), (5,), (None,), (5, 19), (None, 3), (5, None), (5, 0, 2)]),
        reduction_type=st.sampled_from(["MEAN", "SUM"]),
    )
    def create(self, dtype: str, shape: Any, reduction_type: str) -> None:
        self._dtype, self._shape, self._is_mean = dtype, shape, reduction_type == "MEAN"
        self._real = self._factory(dtype, shape, reduction_type=reduction_type)

    @rule(batch=st.lists(st.tuples(_SEEDS, _LAGS, _WEIGHTS), min_size=1, max_size=3))
    def apply(self, batch: list[tuple[int, int, float]]) -> None:
        for seed, lag, weight in batch:
            gradient = self._gradient(np.random.default_rng(seed))
            given = [array.copy() for array in gradient]
            if not weight:
                given[-1][...] = np.nan
            accepted = self._real.apply_grad(*given, local_step=self._step - lag, weight=weight)
            assert accepted == (lag <= 0), f"apply_grad gave {accepted} at a lag of {lag}"
            for array in given:  # The caller may reuse its arrays.
                array[...] = -1
            if accepted:
                self._held.append((gradient, weight))
            self._dropped += not accepted

    @rule(seed=_SEEDS, lag=_LAGS, choice=_SEEDS)
    def apply_wrongly(self, seed: int, lag: int, choice: int) -> None:
        """Applies an invalid gradient or weight, which is refused even if it is stale.

        If the refused call changes anything, the invariant or a later take notices.
        """
        good = self._gradient(np.random.default_rng(seed))
        wrong = [(good, weight) for weight in (-1.0, np.nan, np.inf)]
        wrong.append(((*good[:-1], np.full(good[-1].shape or 1, "x")), 1.0))
        if self._shape or self._held:
            wrong.append(((*good[:-1], good[-1][..., None]), 1.0))
        wrong += [(gradient, 1.0) for gradient in self._invalid_gradients(good)]
        gradient, weight = wrong[choice % len(wrong)]
        with pytest.raises(InvalidArgumentError):
            self._real.apply_grad(*gradient, local_step=self._step - lag, weight=weight)

    @precondition(lambda self: self._held)
    @rule(fewer=st.integers(0, 3))
    def take(self, fewer: int) -> None:
        self._check_take(self._real.take_grad(max(len(self._held) - fewer, 1), _TIMEOUT_SECONDS))

    @rule(seed=_SEEDS)
    def take_in_another_thread(self, seed: int) -> None:
        pool = ThreadPoolExecutor(1)
        taken = pool.submit(self._real.take_grad, len(self._held) + 1, _TIMEOUT_SECONDS)
        pool.shutdown(wait=False)
        self.apply([(seed, 0, 1.0)])
        self._check_take(taken.result())

    @rule(more=st.integers(1, 3), timeout=st.sampled_from([0, 1e-4]))
    def time_out(self, more: int, timeout: float) -> None:
        with pytest.raises(DeadlineExceededError):
            self._real.take_grad(len(self._held) + more, timeout)
        with pytest.raises(DeadlineExceededError):
            self._real.wait_for_step(self._step + more, timeout)
        with pytest.raises(InvalidArgumentError):
            self._real.take_grad(1 - more, timeout)

    @rule(step=st.integers(-3, 9) | st.just(2**40))
    def set_step(self, step: int) -> None:
        self._real.set_global_step(step)
        self._step = step
        self._real.wait_for_step(step, _TIMEOUT_SECONDS)

    @precondition(lambda self: self._restore)
    @rule()
    def save_and_restore(self) -> None:
        assert self._restore
        old, self._real = self._real, self._restore(self._real)
        if old is not self._real:
            old.close()

    @invariant()
    def counts_agree(self) -> None:
        real = self._real
        found = real.global_step, real.num_accumulated(), real.num_dropped()
        expected = self._step, len(self._held), self._dropped
        assert found == expected, f"(step, held, dropped) is {found}, not {expected}"

    def teardown(self) -> None:
        if self._real is not None:
            self._real.close()

    def _check_take(self, result: Any) -> None:
        self._compare(result)
        self._held, self._step = [], self._step + 1

    def _sizes(self, random: np.random.Generator) -> Sizes:
        """A random shape that fits the declared one."""
        declared = self._shape or [None] * random.integers(3)
        return tuple(int(random.choice([1, 2, 35])) if s is None else s for s in declared)

    def _values(self, random: np.random.Generator, sizes: Sizes) -> Array:
        return np.array(random.integers(-9, 10, sizes), self._dtype)

    def _assert_reduces(self, actual: Any, parts: list[tuple[Array, float]]) -> None:
        """Asserts that `actual` is the weighted mean or sum of `parts`."""
        total = sum(weight for _, weight in parts)
        expected = np.sum([weight * values.astype(float) for values, weight in parts], axis=0)
        expected = np.asarray(expected / total if self._is_mean and total else expected)
        tolerance = 2 * float(np.finfo(self._dtype).eps)
        np.testing.assert_allclose(actual, expected.astype(self._dtype), tolerance, strict=True)

    @abc.abstractmethod
    def _gradient(self, random: np.random.Generator) -> Gradient:
        """A random gradient that the accumulator must accept, unless it is stale."""

    @abc.abstractmethod
    def _invalid_gradients(self, good: Gradient) -> list[Gradient]:
        """Variations of `good` that the accumulator must refuse."""

    @abc.abstractmethod
    def _compare(self, result: Any) -> None:
        """Asserts that `result`, from `take_grad`, is the reduction of the held gradients."""


class AccumulatorMachine(_BaseMachine):
    """A state machine that tests a dense accumulator against a simple model.

    Run it with `hypothesis.stateful.run_state_machine_as_test(lambda: AccumulatorMachine(f))`.

    Args:
        factory: `factory(dtype, shape, reduction_type=)` makes the accumulator to test, which has
            the methods of `nf.Accumulator` and raises its errors.
        restore: Saves an accumulator and returns a restored one; by default through `pickle`. With
            `None`, saving is not tested.
    """

    def __init__(
        self,
        factory: Callable[..., Any] = Accumulator,
        *,
        restore: Callable[[Any], Any] | None = _pickled,
    ) -> None:
        super().__init__(factory, restore)

    def _gradient(self, random: np.random.Generator) -> Gradient:
        sizes = self._held[0][0][0].shape if self._held else self._sizes(random)
        return (self._values(random, sizes),)

    def _invalid_gradients(self, good: Gradient) -> list[Gradient]:
        sizes = good[0].shape
        is_fixed = sizes and (self._held or (self._shape and self._shape[0] is not None))
        return [(np.ones((sizes[0] + 1, *sizes[1:]), self._dtype),)] if is_fixed else []

    def _compare(self, result: Any) -> None:
        self._assert_reduces(result, [(values, weight) for (values,), weight in self._held])


class SparseAccumulatorMachine(_BaseMachine):
    """As `AccumulatorMachine`, for a class with the methods of `nf.SparseAccumulator`."""

    def __init__(
        self,
        factory: Callable[..., Any] = SparseAccumulator,
        *,
        restore: Callable[[Any], Any] | None = _pickled,
    ) -> None:
        super().__init__(factory, restore)

    @property
    def _length(self) -> int:
        return -1 if not self._shape or self._shape[0] is None else int(self._shape[0])

    def _gradient(self, random: np.random.Generator) -> Gradient:
        row = self._held[0][0][1].shape[1:] if self._held else self._sizes(random)[1:]
        indices = random.integers(5, size=random.integers(6))
        return indices, self._values(random, (len(indices), *row))

    def _invalid_gradients(self, good: Gradient) -> list[Gradient]:
        two = np.ones((2, *good[1].shape[1:]), self._dtype)
        wrong: list[Any] = [[0], [0, -1], [[0, 1]], [0.0, 1.0]]
        wrong += [[0, self._length]]  # Past the end, or negative if the length is unknown.
        return [(np.array(indices), two) for indices in wrong]

    def _compare(self, result: Any) -> None:
        rows: dict[int, list[tuple[Array, float]]] = {}
        for (indices, values), weight in self._held:
            for index in set(indices.tolist()) if weight else ():
                rows.setdefault(index, []).append((values[indices == index].sum(0), weight))
        row = self._held[0][0][1].shape[1:]
        assert list(result.indices) == sorted(rows), f"other rows than {sorted(rows)} were taken"
        assert tuple(result.dense_shape) == (self._length, *row)
        assert (result.values.dtype, result.values.shape) == (self._dtype, (len(rows), *row))
        for actual, index in zip(result.values, sorted(rows), strict=True):
            self._assert_reduces(actual, rows[index])
