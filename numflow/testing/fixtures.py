"""The pytest plugin, which offers a graph and a session as fixtures."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from numflow.graph.core import Graph
from numflow.runtime.session import Session


@pytest.fixture
def numflow_graph() -> Iterator[Graph]:
    """A new graph with the seed 0, entered for the whole test."""
    with Graph(seed=0) as graph:
        yield graph


@pytest.fixture
def numflow_session(numflow_graph: Graph) -> Iterator[Session]:
    """An open session of `numflow_graph`. The test may go on adding to the graph."""
    with Session(numflow_graph) as session:
        yield session
