"""A job's identity, which checkpoints carry from one process to the next."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from numflow.graph.tensor import type_of
from numflow.runtime.engine import Engine

PART = "job"  # The name of the identity among a checkpoint's parts.
_ID_DIGITS = 16


@dataclass(frozen=True)
class Job:
    """One course of training, which may span many sessions through checkpoints.

    Attributes:
        id: 16 hexadecimal digits. They are random for a job that starts afresh, and a job that
            resumes from a checkpoint has the checkpoint's.
        model: A digest of the names, dtypes and shapes of the model's variables.
        data: A digest of the arrays that it trains on.
        seed: The seed in use, whether it was given or picked.
        predates_ids: Whether the job began in a checkpoint of format version 1, which has no id.
            The files that its plugins wrote until then carry none either.
    """

    id: str
    model: str
    data: str
    seed: int
    predates_ids: bool = False


def digest(value: Any) -> str:
    """A short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_ID_DIGITS]


class Identity:
    """The part of a session's state that says which job it is running."""

    def __init__(self, given_seed: int | None) -> None:
        self.id, self.predates_ids = secrets.token_hex(_ID_DIGITS // 2), False
        self.given_seed = given_seed

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "predates_ids": self.predates_ids, "given_seed": self.given_seed}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self.id, self.predates_ids = state["id"], state["predates_ids"]


def identity_of(engine: Engine) -> Identity:
    return cast(Identity, engine.parts[PART])


def describe(engine: Engine) -> Job:
    graph, identity = engine.graph, identity_of(engine)
    model = sorted((v.name, type_of(v)) for v in graph.variables if v not in graph._bookkeeping)
    data = [repr(x) for x, (draw, _) in graph._readers.items() if draw in graph._trained]
    seed = int(engine.device.read(graph._seed_slot.name))
    return Job(identity.id, digest(model), digest(data), seed, identity.predates_ids)
