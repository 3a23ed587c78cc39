"""The pytest plugin."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

import numflow as nf


@pytest.fixture
def numflow_graph() -> Iterator[nf.Graph]:
    """A new graph with the seed 0, entered for the whole test."""
    with nf.Graph(seed=0) as graph:
        yield graph


@pytest.fixture
def numflow_session(numflow_graph: nf.Graph) -> Iterator[nf.Session]:
    """An open session of `numflow_graph`. The test may go on adding to the graph."""
    with nf.Session(numflow_graph) as session:
        yield session
