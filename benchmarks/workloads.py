"""The models, and the data, batch order and initial weights that every contestant gets."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROWS = 16384
BATCHES = 1024  # The peers cycle through this many batches, drawn beforehand.
SHUFFLE_SEED = 0
RATE, B1, B2, EPS = 1e-3, 0.9, 0.999, 1e-8


class Workload(NamedTuple):
    widths: tuple[int, ...]
    batch: int
    chunk: int  # Steps timed at once.
    gpu_chunk: int
    checked_steps: int  # Few enough that rounding has not yet led the contestants apart.


WORKLOADS = {
    "tiny": Workload((64, 64, 10), 32, chunk=1000, gpu_chunk=2048, checked_steps=100),
    "mnist": Workload((784, 256, 128, 10), 128, chunk=40, gpu_chunk=512, checked_steps=10),
    "wide": Workload((1024, 1024, 1024, 10), 512, chunk=4, gpu_chunk=256, checked_steps=2),
}


class Inputs(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    batches: np.ndarray
    parameters: list[np.ndarray]  # Weights as (in, out) and biases, in turn.


def write_inputs(workload: Workload, path: Path) -> None:
    import numflow as nf

    random = np.random.default_rng(0)
    width, classes = workload.widths[0], workload.widths[-1]
    features = random.standard_normal((ROWS, width), np.float32)
    labels = (features @ random.standard_normal((width, classes))).argmax(1).astype(np.int32)
    parameters = []
    for before, after in itertools.pairwise(workload.widths):
        weights = random.standard_normal((before, after), np.float32) * (2 / before) ** 0.5
        parameters += [weights, np.zeros(after, np.float32)]
    with nf.Graph() as graph:
        numbers = nf.data.Dataset(np.arange(ROWS, dtype=np.int32))
        rows = numbers.shuffle(SHUFFLE_SEED).repeat().batch(workload.batch).next()
    with nf.Session(graph) as session:
        batches = np.stack([session.run(rows) for _ in range(BATCHES)])
    np.savez(path, features, labels, batches, *parameters)


def read_inputs(path: Path) -> Inputs:
    with np.load(path) as file:
        features, labels, batches, *parameters = file.values()
    return Inputs(features, labels, batches, parameters)
