"""RunOptions and RunMetadata. tests/slow/test_tensorflow.py compares them with TensorFlow's."""

import pickle

import pytest
from google.protobuf import json_format
from support import ROOT

from numflow.proto import RunMetadata, RunOptions

RECORDED = (ROOT / "tests" / "goldens" / "tf_run_metadata.pb").read_bytes()


def test_tensorflows_metadata_parses_with_no_unknown_field():
    metadata = RunMetadata.FromString(RECORDED)
    metadata.DiscardUnknownFields()
    assert metadata.ByteSize() == len(RECORDED)
    [device], [graph] = metadata.step_stats.dev_stats, metadata.partition_graphs
    assert (len(device.node_stats), len(metadata.cost_graph.node), len(graph.node)) == (34, 35, 33)
    [weights] = [node for node in graph.node if node.name == "hidden/w"]
    assert [dim.size for dim in weights.attr["shape"].shape.dim] == [4, 8]


def test_tensorflows_metadata_survives_a_round_trip():
    metadata = RunMetadata.FromString(RECORDED)
    assert RunMetadata.FromString(metadata.SerializeToString()) == metadata
    assert json_format.Parse(json_format.MessageToJson(metadata), RunMetadata()) == metadata


def test_options_have_tensorflows_bytes():
    options = RunOptions(
        trace_level=RunOptions.FULL_TRACE, timeout_in_ms=300, output_partition_graphs=True
    )
    assert options.SerializeToString() == bytes.fromhex("0803 10ac02 2801")


def test_a_reserved_field_is_kept():
    with_debug_options = bytes.fromhex("0801 32025007")
    options = RunOptions.FromString(with_debug_options)
    assert options.trace_level == RunOptions.SOFTWARE_TRACE
    assert options.SerializeToString() == with_debug_options


@pytest.mark.parametrize(
    "message",
    [
        RunOptions(timeout_in_ms=5),
        RunMetadata.FromString(RECORDED),
        RunMetadata.FromString(RECORDED).cost_graph.node[3],
    ],
    ids=["options", "metadata", "nested"],
)
def test_messages_pickle(message):
    assert pickle.loads(pickle.dumps(message)) == message
