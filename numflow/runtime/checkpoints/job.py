"""A job's identity, which checkpoints carry from one process to the next."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from numflow._arguments import INT64_MAX
from numflow.errors import DataLossError
from numflow.graph.core import Graph, contents, type_of
from numflow.runtime.checkpoints import training_data
from numflow.runtime.checkpoints.training_data import DataDescription, digest
from numflow.runtime.engine import Engine
from numflow.runtime.host.replicas import SEED_STRIDE

PART = "job"  # The name of the identity among a checkpoint's parts.
_ID_DIGITS = 16
_MAX_REPLICAS = 1024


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


class Identity:
    """The part of a session's state that says which job it is running.

    Attributes:
        given_seed: The seed that the user gave, if any.
        jumps: Each step to which a restore or a new global step has moved the session.
    """

    def __init__(self, graph: Graph, given_seed: int | None) -> None:
        self.id, self.predates_ids = secrets.token_hex(_ID_DIGITS // 2), False
        self.given_seed = given_seed
        self.jumps: list[int] = []
        self._graph = graph
        self._checksums: training_data.Checksums = {}
        # The graph's size, and what `_describe` gave at that size.
        self._described: tuple[int, list[DataDescription], str, str] = -1, [], "", ""

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "predates_ids": self.predates_ids, "given_seed": self.given_seed}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        # The id is checked because it goes into file names.
        if not re.fullmatch(f"[0-9a-f]{{{_ID_DIGITS}}}", str(state["id"])):
            raise DataLossError(f"The checkpoint is damaged: {state['id']!r:.80} is no job id.")
        self.id, self.predates_ids = state["id"], state["predates_ids"]

    def sources(self) -> list[DataDescription]:
        """Describes the graph's data. Each array is read only once in a session."""
        return self._describe()[0]

    def job(self, seed: int) -> Job:
        return Job(self.id, *self._describe()[1:], seed, self.predates_ids)

    def accepts_seed(self, seed: int, given_then: int | None) -> bool:
        """Whether the seed given now, if any, is that of a checkpoint that ran with `seed`."""
        if (given := self.given_seed) is None or given == given_then:
            return True
        return any((given + n * SEED_STRIDE) & INT64_MAX == seed for n in range(_MAX_REPLICAS))

    def _describe(self) -> tuple[list[DataDescription], str, str]:
        """Returns the descriptions of the data, and the digests of the model and of the data."""
        graph = self._graph
        if self._described[0] != (size := len(contents(graph).nodes)):
            found = training_data.describe(graph, self._checksums)
            model = digest(sorted((v.name, type_of(v)) for v in graph.model_variables))
            self._described = size, found, model, digest([x.sample for x in found if x.trains])
        return self._described[1:]


def identity_of(engine: Engine) -> Identity:
    """Returns the identity of the job that `engine` is running."""
    return cast(Identity, engine.checkpoint_parts[PART])
