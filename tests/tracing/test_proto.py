"""RunOptions and RunMetadata. tests/slow/test_tensorflow.py compares them with TensorFlow's."""

import functools
import pickle

import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st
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


SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: st.booleans(),
    FieldDescriptor.CPPTYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_UINT32: st.integers(0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    FieldDescriptor.CPPTYPE_FLOAT: st.floats(width=32, allow_nan=False),
    FieldDescriptor.CPPTYPE_DOUBLE: st.floats(allow_nan=False),
    FieldDescriptor.CPPTYPE_ENUM: st.integers(0, 3),
    FieldDescriptor.CPPTYPE_STRING: st.text(max_size=4),
}


def values_of(field, depth):
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(*(values_of(part, depth) for part in kind.fields), max_size=2)
    one = fields_of(kind, depth - 1) if kind else SCALARS[field.cpp_type]
    one = st.binary(max_size=4) if field.type == field.TYPE_BYTES else one
    return st.lists(one, max_size=2) if field.is_repeated else one


@functools.cache
def fields_of(descriptor, depth=6):
    """Dicts that give any of a message's fields."""
    fields = descriptor.fields if depth else ()
    return st.fixed_dictionaries({}, optional={f.name: values_of(f, depth) for f in fields})


@pytest.mark.parametrize("kind", [RunMetadata, RunOptions])
@given(data=st.data())
def test_any_message_serialises_parses_merges_and_clears(kind, data):
    first, second = (kind(**data.draw(fields_of(kind.DESCRIPTOR))) for _ in range(2))
    assert kind.FromString(first.SerializeToString()) == first
    merged = kind.FromString(first.SerializeToString() + second.SerializeToString())
    given_later = dict(second.ListFields())
    for field, value in merged.ListFields():
        if field.is_repeated:
            assert list(value) == [*getattr(first, field.name), *getattr(second, field.name)]
        elif not field.message_type:
            assert value == given_later.get(field, getattr(first, field.name))
    first.MergeFrom(second)
    assert first == merged
    for field, _ in first.ListFields():
        first.ClearField(field.name)
    merged.Clear()
    assert first == merged == kind()
    assert merged.SerializeToString() == b""
