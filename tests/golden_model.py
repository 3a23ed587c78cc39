"""Stores a model with a case of each op that no stored model has yet.

A stored file never changes. After adding an op and its case, store a new one:

    python tests/golden_model.py tests/goldens/model_NAME.safetensors

The model's preprocessing records its inputs and its results.
"""

import sys
from pathlib import Path

import numpy as np
from hypothesis import Phase, find, settings
from hypothesis import strategies as st
from op_cases import CASES, Case

import numflow as nf
from numflow.graph.op import REGISTRY
from numflow.proto.graph_pb2 import GraphDef
from numflow.runtime.checkpoints import file_format
from numflow.saved import reading

GOLDENS = sorted(Path(__file__).parent.glob("goldens/model_*.safetensors"))


def ops_in(files):
    graphs = (file_format.read(file).arrays[reading.GRAPH].tobytes() for file in files)
    return {node.op for graph in graphs for node in GraphDef.FromString(graph).node}


def small_case(name, graph):
    """A tensor that uses the op, and its feeds: a few finite numbers, which JSON can hold."""

    @st.composite
    def cases(draw):
        case = Case(draw)
        with graph:
            return CASES[name](case), case.feeds

    def is_small(found):
        arrays = found[1].values()
        sizes = [array.size for array in arrays]
        return (
            all(np.isfinite(array).all() for array in arrays)
            and all(sizes)
            and (not sizes or 3 < sum(sizes) < 400)
        )

    search = settings(max_examples=2000, phases=[Phase.generate], derandomize=True, database=None)
    return find(cases(), is_small, settings=search)


def store(path):
    missing = {name for name, op in REGISTRY.items() if op.dtypes} - ops_in(GOLDENS)
    graph, inputs, values, outputs = nf.Graph(seed=0), {}, {}, {}
    for name in sorted(missing & CASES.keys()):
        y, feeds = small_case(name, graph)
        with graph:
            outputs[name] = nf.where(nf.isfinite(y), y, -1) if y.dtype.kind == "f" else y
        for number, (x, value) in enumerate(feeds.items()):
            inputs[f"{name}_{number}"], values[f"{name}_{number}"] = x, value
    with nf.Session(graph) as session:
        results = session.run(outputs, {inputs[key]: value for key, value in values.items()})
        nf.save(path, session, inputs, outputs, preprocessing=values | {"results": results})


if __name__ == "__main__":
    store(sys.argv[1])
