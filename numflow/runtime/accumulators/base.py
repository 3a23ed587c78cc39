"""The rules of every accumulator: steps, staleness, the queue of takes, timeouts and closing.

Python raises Ctrl-C only at calls and at the end of a loop's iteration. So each change of state is
one statement with no call after its first store, and `_serve` can be run again from any point.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from numflow._arguments import INT64_MAX, integer, real
from numflow.backends import registry
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NumflowError,
)
from numflow.graph.dtypes import FLOAT64, INT64
from numflow.runtime.accumulators.pending import (
    Round,
    Sizes,
    State,
    bad_state,
    check_settings,
    entry,
)
from numflow.runtime.accumulators.waits import Canceller, Wait

R = TypeVar("R")

INT64_MIN = -INT64_MAX - 1
_CLOSED = "The accumulator is closed."


class BaseAccumulator(Generic[R]):
    """The base of the accumulators, with every method but `apply_grad`. It is thread-safe."""

    _round_type: ClassVar[type[Round]]

    def __init__(
        self, dtype: Any, shape: Any = None, *, reduction_type: str = "MEAN", device: str = "cpu"
    ) -> None:
        self._settings = check_settings(dtype, shape, reduction_type)
        self._device, self._backend = device, registry.find(device)
        self._sum_dtype = self._settings.sum_dtype
        limits = np.finfo(self._sum_dtype)
        self._least_weight, self._most_weight = float(limits.tiny), float(limits.max)
        self._lock = threading.RLock()  # A signal handler may close the accumulator, or save it.
        self._round = self._new_round()
        self._spare: Round | None = None  # An empty round that has memory from an earlier one.
        self._step = self._dropped = 0
        self._generation = 0  # Changes when the whole state is replaced.
        self._waits: list[Wait] = []  # In order of arrival. Each thread removes its own.
        self._is_closed = self._is_busy = False

    @property
    def global_step(self) -> int:
        """The accumulator's own step. A gradient from an earlier one is stale."""
        with self._lock:
            return self._step

    def num_accumulated(self) -> int:
        """How many gradients the next take would get."""
        with self._lock:
            return self._round.count

    def num_dropped(self) -> int:
        """How many gradients have been dropped as stale, in all."""
        with self._lock:
            return self._dropped

    def take_grad(self, num_required: int, timeout: float | None = None) -> R:
        """Waits for `num_required` gradients, and returns the mean or sum of all that are held.

        In the same act it empties the accumulator and adds 1 to its step. Takes are served in the
        order they came. One that ends in an error, as after `timeout` seconds, takes nothing.
        """
        return self._take(num_required, timeout, None)

    def set_global_step(self, step: int) -> None:
        """Sets the step, to a lower one too. Gradients that are held stay."""
        step = integer("step", step, INT64_MIN)
        with self._lock:
            self._replace(self._round, step, self._dropped, self._generation)

    def wait_for_step(self, step: int, timeout: float | None = None) -> int:
        """Waits until the accumulator's step is at least `step`, and returns the step it found."""
        return self._wait_for_step(step, timeout, None)

    def close(self) -> None:
        """Cancels waits, and refuses later waits and gradients. What is held can still be taken."""
        with self._lock:
            self._is_closed = True
            self._end_waits(CancelledError(_CLOSED))

    def __repr__(self) -> str:
        dtype, shape, reduction = self._settings
        held = f"{self._round.count} held at step {self._step}"
        return f"<{type(self).__name__} {reduction} of {dtype} {shape or 'of any shape'}: {held}>"

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the settings and the state. A copy is open, and nobody waits on it."""
        return {**self._settings._asdict(), "device": self._device, "state": self._snapshot()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        BaseAccumulator.__init__(self, **{k: v for k, v in saved.items() if k != "state"})
        self._load_snapshot(saved["state"])

    def _apply(self, gradient: Any, shape: Sizes, step: int | None, weight: float) -> bool:
        """Adds `gradient` unless it is stale. All gradients of a round must have one `shape`."""
        if step is not None and not (type(step) is int and INT64_MIN <= step <= INT64_MAX):
            step = integer("local_step", step, INT64_MIN)
        if not (type(weight) is float and self._least_weight <= weight <= self._most_weight):
            weight = real("weight", weight)
            weight = weight if weight >= self._least_weight else 0.0
        with self._lock:
            held = self._round
            if self._is_closed or self._is_busy:
                raise CancelledError(_CLOSED) if self._is_closed else _reentered()
            if shape != held.shape:
                held.check(shape)
            if held.weight + weight > self._most_weight:
                raise InvalidArgumentError(
                    f"The weight {weight:g} makes the total too large for {self._sum_dtype}."
                )
            if step is not None and step < self._step:
                self._dropped += 1
                return False
            try:
                self._is_busy = True
                held.add(gradient, weight)
                self._is_busy = False
                if self._waits:
                    self._serve()
            except BaseException:
                self._is_busy = False
                self._serve()
                raise
            return True

    def _take(self, num_required: int, timeout: float | None, canceller: Canceller | None) -> R:
        """`take_grad`, with a wait that `canceller` can end."""
        if type(num_required) is not int or num_required < 1:
            num_required = integer("num_required", num_required, 1)
        if timeout is not None:
            timeout = _seconds(timeout)
        result: R
        with self._lock:
            held, step = self._round, self._step
            if self._is_busy:
                raise _reentered()
            if held.count >= num_required and not self._waits:
                try:
                    self._is_busy = True
                    result = held.result()
                finally:
                    self._is_busy = False
                held.count, held.weight, self._step = 0, 0.0, step + (step < INT64_MAX)
                return result
        wait = Wait(True, num_required)
        try:
            self._await(wait, timeout, canceller)
            held = wait.result[0]
            result = held.result()  # Outside the lock: the next round is already being added to.
        except BaseException as error:
            self._withdraw(wait, canceller, error)
            raise
        held.count, held.weight, self._spare = 0, 0.0, held
        return result

    def _wait_for_step(self, step: int, timeout: float | None, canceller: Canceller | None) -> int:
        """`wait_for_step`, with a wait that `canceller` can end."""
        wait = Wait(False, integer("step", step, INT64_MIN))
        timeout = None if timeout is None else _seconds(timeout)
        try:
            self._await(wait, timeout, canceller)
        except BaseException as error:
            self._withdraw(wait, canceller, error)
            raise
        return int(wait.result)

    def _await(self, wait: Wait, timeout: float | None, canceller: Canceller | None) -> None:
        """Returns once `wait` has its result. After any exception the caller must withdraw it."""
        with self._lock:
            self._waits.append(wait)
            self._serve()
            if canceller:
                canceller.waits.add(wait)
            closed = CancelledError(_CLOSED) if self._is_closed else None
            if error := closed or (canceller and canceller.error):
                wait.fail(error)
        if wait.is_open:
            wait.sleep(timeout)
        with self._lock:
            if wait.result is None:
                wait.error = wait.error or self._overdue(wait, timeout)
                raise wait.error
            self._withdraw(wait, canceller, None)

    def _withdraw(
        self, wait: Wait, canceller: Canceller | None, error: BaseException | None
    ) -> None:
        """Removes `wait`. After an `error`, a take puts back what it got."""
        with self._lock:
            self._waits = [other for other in self._waits if other is not wait]
            if canceller:
                canceller.waits.discard(wait)
            if error is not None and wait.is_take and wait.result is not None:
                self._put_back(error, *wait.result)
            self._serve()

    def _put_back(self, error: BaseException, taken: Round, step: int, generation: int) -> None:
        """Undoes a take whose thread was interrupted before it could return the result."""
        held = self._round
        if generation != self._generation:
            return
        if not held.count:
            self._round, self._step = taken, step if self._step == step + 1 else self._step
        elif held.shape == taken.shape:  # The new step has been acted on, so it stands.
            held.merge(taken.save(), taken.count, taken.weight)
        else:
            self._dropped += taken.count
            error.add_note(
                f"The take's {taken.count} gradients were dropped: the accumulator now holds "
                "another shape."
            )

    def _serve(self) -> None:
        """Completes the waits whose goals are met. The result of a take is the round itself."""
        for wait in self._waits:
            if wait.is_take and wait.is_open:
                held, step = self._round, self._step
                if held.count < wait.goal or self._is_busy:
                    break
                empty, taken = self._spare or self._new_round(), (held, step, self._generation)
                step += step < INT64_MAX
                wait.result, self._round, self._spare, self._step = taken, empty, None, step
        for wait in self._waits:
            if not wait.is_take and wait.is_open and self._step >= wait.goal:
                wait.result = self._step
            if wait.result is not None:
                wait.wake()

    def _overdue(self, wait: Wait, timeout: float | None) -> DeadlineExceededError:
        counts = f"{self._round.count} arrived"
        if wait.is_take:
            what, counts = "take_grad", f"{counts}, {wait.goal} needed"
        else:
            what = f"wait_for_step({wait.goal})"
        earlier = self._waits[: self._waits.index(wait)] if wait.is_take else []
        ahead = [other.goal for other in earlier if other.is_take and other.is_open]
        return DeadlineExceededError(
            f"{what} timed out after {timeout:g} s at step {self._step}. Gradients: {counts}, "
            f"{self._dropped} dropped as stale."
            + (f" It was behind a take that needs {ahead[0]}." if ahead else "")
        )

    def _end_waits(self, error: NumflowError) -> None:
        for wait in self._waits:
            wait.fail(error)

    def _reset(self) -> None:
        """Cancels the waits, and makes the accumulator as new: open, empty and at step 0."""
        with self._lock:
            self._end_waits(CancelledError("The accumulator was reset."))
            self._is_closed, self._spare = False, None
            self._replace(self._new_round(), 0, 0, self._generation + 1)

    def _snapshot(self) -> State:
        """Copies the whole state into host arrays, in the format of checkpoints."""
        with self._lock:
            held = self._round
            counts = {"step": self._step, "dropped": self._dropped, "count": held.count}
            state = {key: np.array(number, INT64) for key, number in counts.items()}
            return state | {"weight": np.array(held.weight, FLOAT64)} | held.save()

    def _check_snapshot(self, state: Mapping[str, Any]) -> None:
        """Refuses what `_load_snapshot` would refuse, and changes nothing."""
        keys = {"step", "dropped", "count", "weight", *self._round_type.KEYS}
        if set(state) != keys:
            raise bad_state(f"it has {sorted(state)}, not {sorted(keys)}")
        _, dropped, count = (int(entry(state, k, INT64, ())) for k in ("step", "dropped", "count"))
        weight = float(entry(state, "weight", FLOAT64, ()))
        if min(dropped, count) < 0:
            raise bad_state(f"it counts {count} gradients held and {dropped} dropped")
        if weight and not (count and self._least_weight <= weight <= self._most_weight):
            raise bad_state(f"{count} gradients cannot have the weight {weight}")
        empty = self._new_round()
        shape = empty.check_saved(state, count, weight)
        if count:
            try:
                empty.check(shape)
            except InvalidArgumentError as error:
                raise bad_state(str(error).rstrip(".").replace("The", "its", 1)) from None

    def _load_snapshot(self, state: Mapping[str, Any]) -> None:
        """Replaces the whole state with a snapshot, or raises and changes nothing."""
        self._check_snapshot(state)
        loaded = self._new_round()
        if count := int(state["count"]):
            loaded.merge(state, count, float(state["weight"]))
        with self._lock:
            self._replace(loaded, int(state["step"]), int(state["dropped"]), self._generation + 1)

    def _replace(self, held: Round, step: int, dropped: int, generation: int) -> None:
        """Sets the state, and serves the waits even if Ctrl-C comes in between."""
        try:
            self._round, self._step, self._dropped, self._generation = (
                held,
                step,
                dropped,
                generation,
            )
            self._serve()
        except BaseException:
            self._serve()
            raise

    def _new_round(self) -> Round:
        return self._round_type(self._settings, self._backend)


def _seconds(timeout: Any) -> float | None:
    return None if isinstance(timeout, float) and timeout == np.inf else real("timeout", timeout)


def _reentered() -> FailedPreconditionError:
    return FailedPreconditionError(
        "The accumulator is in the middle of a call. A signal handler may read or close it, but "
        "may not apply or take."
    )
