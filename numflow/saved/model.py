"""`nf.save` and `nf.load`. The modules that need protobuf are imported only when these run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numflow._files import explaining
from numflow._memory import Array
from numflow.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Slot, Tensor, contents
from numflow.graph.dtypes import DType
from numflow.graph.shapes import Shape, as_tuple
from numflow.graph.walk import explain
from numflow.ops.control.custom import CustomOp, name_of
from numflow.runtime import requests
from numflow.runtime.checkpoints import file_format
from numflow.runtime.checkpoints.file_format import MODEL, as_path
from numflow.runtime.checkpoints.transfer import listing
from numflow.runtime.session import Session

if TYPE_CHECKING:
    from numflow.saved.reading import Decoded

Ops = Sequence[Callable[..., Tensor]] | Mapping[str, Callable[..., Tensor]]


class Spec(NamedTuple):
    """The dtype and shape of a model's input or output."""

    dtype: DType
    shape: Shape


class Stored(NamedTuple):
    """The contents of a model's file, with the file's name and the custom ops given to `load`."""

    source: str
    arrays: Mapping[str, Array]
    notes: Mapping[str, Any]
    ops: Mapping[str, Any]

    def decode(self) -> Decoded:
        from numflow.saved import reading

        return reading.decode(*self)


class SavedModel:
    """What `nf.load` returns. Call it with an array for each input, by name, for a dict of outputs.

    It can be pickled and copied. The copy has a session of its own, and does not need the file.

    Attributes:
        preprocessing: The JSON value that was saved with it. The model does not apply it.
    """

    def __init__(self, _stored: Stored, _device: str, _threads: int | None) -> None:
        self._arguments, self._decoded = (_stored, _device, _threads), _stored.decode()
        self._session = Session(self._decoded.graph, device=_device, threads=_threads)
        self.preprocessing = self._decoded.preprocessing

    def __reduce__(self) -> Any:
        """Pickles the stored model, to be checked like a file, and the random ops' counters."""
        counters = [self._session.get(counter) for counter in self._counters()]
        stored, *settings = self._arguments
        arguments = stored._replace(source="The pickled model"), *settings
        return SavedModel, arguments, (self.preprocessing, counters)

    def __setstate__(self, state: Any) -> None:
        self.preprocessing, counters = state
        self._session.set(dict(zip(self._counters(), counters, strict=True)))

    def _counters(self) -> list[Tensor]:
        own = contents(self._decoded.graph)
        return [x for x in own.state if isinstance(x, Slot) and x is not own.seed_slot]

    @property
    def inputs(self) -> dict[str, Spec]:
        """The `(dtype, shape)` of each input. `None` is a size that each call decides."""
        return {name: Spec(x.dtype, x.shape) for name, x in self._decoded.inputs.items()}

    @property
    def outputs(self) -> dict[str, Spec]:
        """The `(dtype, shape)` of each output."""
        return {name: Spec(y.dtype, y.shape) for name, y in self._decoded.outputs.items()}

    def __call__(self, /, *unnamed: Any, **arrays: Any) -> dict[str, Array]:
        inputs = self._decoded.inputs
        if unnamed or arrays.keys() != inputs.keys():
            given = "an array without a name" if unnamed else listing([*arrays]) or "nothing"
            wanted = ", ".join(map(repr, inputs)) or "no input"
            raise InvalidArgumentError(f"The model takes {wanted}, by name, but got {given}.")
        feeds = {x: arrays[name] for name, x in inputs.items()}
        return dict(self._session.run(self._decoded.outputs, feeds))

    def close(self) -> None:
        """Frees the memory and threads that its runs use."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in specs.items())
            for specs in (self.inputs, self.outputs)
        )
        return f"<SavedModel ({inputs}) -> ({outputs})>"


def _tensors(session: Session, role: str, given: Any) -> dict[str, Tensor]:
    if not isinstance(given, Mapping) or not all(isinstance(k, str) and k for k in given):
        raise InvalidArgumentError(f"{role} must be a dict from names to tensors, not {given!r}.")
    found: dict[str, Any] = {key: requests.find(session.graph, x) for key, x in given.items()}
    for node in found.values():
        if not isinstance(node, Tensor):
            raise InvalidArgumentError(explain(node, f"has no value, and cannot be in {role}"))
    return found


def save(
    path: str | os.PathLike[str],
    session: Session,
    inputs: Mapping[str, Tensor | str],
    outputs: Mapping[str, Tensor | str],
    *,
    preprocessing: Any = None,
    allow_training: bool = False,
) -> None:
    """Writes a file from which `nf.load` computes `outputs`, with the session's present weights.

    It replaces an earlier model at `path` once the new one is whole, and nothing else. What is
    computed from constant arrays alone, such as a mean of the training data, is stored as a value.

    Args:
        inputs: By name, the tensors that a call gives: placeholders, a dataset's, or any others.
        outputs: By name, the tensors that a call returns.
        preprocessing: Any JSON value, to be kept with the model. Arrays in it become lists.
        allow_training: Saves outputs that keep the dropout or batch statistics of `training=True`.
    """
    from numflow.saved import reading, writing

    file = as_path(path)
    if not isinstance(session, Session):
        raise InvalidArgumentError(f"A model is saved from a session, not from {session!r}.")
    fed, fetched = _tensors(session, "inputs", inputs), _tensors(session, "outputs", outputs)
    if not fetched:
        raise InvalidArgumentError("A model needs at least one output.")
    if len(set(fed.values())) < len(fed):
        raise InvalidArgumentError("inputs holds one tensor under two names.")
    arrays, notes, ops = writing.encode(session, fed, fetched, preprocessing, allow_training)
    try:  # Report now, and not at loading, that the model exceeds a limit.
        reading.decode("it", arrays, notes, ops)
    except DataLossError as error:
        raise InvalidArgumentError(f"Cannot save the model, for {error}") from None
    with explaining(f"save {file}"):
        is_taken = file.exists() and (not file.is_file() or file.stat().st_size > 0)
    if is_taken and not file_format.is_model(file):
        what = "a folder, and a model is one file" if file.is_dir() else "not a saved model"
        raise FailedPreconditionError(f"Will not replace {file}: it is {what}. Use another path.")
    file_format.write(file, arrays, notes)


def read(path: str | os.PathLike[str], ops: Ops = ()) -> Stored:
    """The contents of a model's file, with its checksum verified."""
    given: list[Any] = list(ops.values() if isinstance(ops, Mapping) else as_tuple(ops))
    if not all(isinstance(op, CustomOp) for op in given):
        raise InvalidArgumentError(f"ops must be results of nf.custom_op, not {ops!r}.")
    arrays, notes = file_format.read_whole(file := as_path(path))
    if notes is None or MODEL not in notes:
        raise InvalidArgumentError(
            f"{file} holds weights but no model. Read it with session.restore, or write a model "
            "with nf.save."
        )
    named = ops if isinstance(ops, Mapping) else {name_of(op): op for op in given}
    return Stored(str(file), arrays, notes, dict(named))


def load(
    path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None, ops: Ops = ()
) -> SavedModel:
    """The model that `nf.save` wrote. No code in the file is run, and no module that it names.

    Args:
        device, threads: As for a `Session`.
        ops: The custom ops that it uses, in a list or by name. Those of plugins are found unasked.
    """
    return SavedModel(read(path, ops), device, threads)
