"""The workloads, and the data, batch order and initial weights that every contestant gets.

Each file here with a model has a dict `WORKLOADS`, from a name to a `Workload`. A file imports
numflow, PyTorch and JAX only inside the methods that need them, so that no contestant loads
another's library.
"""

import abc
import importlib
import pickle
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROWS = 16384
BATCHES = 1024  # The peers cycle through this many batches, drawn beforehand.
SHUFFLE_SEED = 0
RATE, B1, B2, EPS = 1e-3, 0.9, 0.999, 1e-8

# What is measured, as the fastest peer's time over numflow's. Targets are (first, goal).
STEP, PER_CALL = "step", "step, one Python call each"
WARM_START, COLD_START = "first step, warm cache", "first step, empty cache"

LONG_STEPS = {"is_long": True, "chunk": 1, "checked_steps": 2, "gpu_chunk": 8}


@dataclass(frozen=True, kw_only=True)
class Workload(abc.ABC):
    """A model that Adam trains. `numflow`, `pytorch` and `jax` give the mean loss of one batch.

    Attributes:
        is_long: Whether a step takes several milliseconds. One thread, and ways to spare a Python
            call, cannot win then, so they are not tried.
        dropout: The rate. Each library draws its own masks; `jax` gets a `key` for them.
        tables: This many of the first parameters are embeddings with sparse updates, whose ids are
            the first columns of the features. The peers get the looked-up rows in their place.
    """

    batch: int
    chunk: int  # Steps timed at once.
    checked_steps: int  # Few enough that rounding has not yet led the contestants apart.
    targets: dict[str, tuple[float, float]] = field(default_factory=dict)
    tolerance: float = 1e-4  # Of the checked loss.
    is_long: bool = False
    dropout: float = 0
    tables: int = 0
    gpu_chunk: int = 256
    gpu_targets: dict[str, tuple[float, float]] = field(default_factory=dict)

    @abc.abstractmethod
    def arrays(self, random):
        """Features, labels (one row of each for an example) and the list of initial parameters."""

    @abc.abstractmethod
    def numflow(self, parameters, features, labels):
        """Makes variables that start from the arrays `parameters`."""

    @abc.abstractmethod
    def pytorch(self, parameters, features, labels, compiled):
        """With `compiled` it runs under `torch.func.grad`, else it is followed by `backward`."""

    @abc.abstractmethod
    def jax(self, parameters, features, labels): ...

    def pytorch_layout(self, parameters):
        """The initial parameters as PyTorch likes them best. This is not timed."""
        return parameters


class Inputs(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    batches: np.ndarray
    parameters: list[np.ndarray]


def find_workloads() -> dict[str, Workload]:
    files = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {name: w for file in files for name, w in getattr(file, "WORKLOADS", {}).items()}


def write_inputs(workload: Workload, path: Path) -> None:
    import numflow as nf

    features, labels, parameters = workload.arrays(np.random.default_rng(0))
    with nf.Graph() as graph:
        numbers = nf.data.Dataset(np.arange(len(features), dtype=np.int32))
        rows = numbers.shuffle(SHUFFLE_SEED).repeat().batch(workload.batch).next()
    with nf.Session(graph) as session:
        batches = np.stack([session.run(rows) for _ in range(BATCHES)])
    np.savez(path, features, labels, batches, *parameters)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(workload))


def read_workload(path: Path) -> Workload:
    return pickle.loads(path.with_suffix(".pickle").read_bytes())


def read_inputs(path: Path) -> Inputs:
    with np.load(path) as file:
        features, labels, batches, *parameters = file.values()
    return Inputs(features, labels, batches, parameters)
