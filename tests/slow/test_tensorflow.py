"""The messages, against an installed TensorFlow."""

import sys

import pytest
from google.protobuf import descriptor_pb2
from support import ROOT, output_of
from tensorflow.core.protobuf import config_pb2

from numflow import proto


def described(descriptor):
    is_enum = hasattr(descriptor, "values")
    message = descriptor_pb2.EnumDescriptorProto() if is_enum else descriptor_pb2.DescriptorProto()
    descriptor.CopyToProto(message)
    return message


def reachable(descriptor, found):
    """The messages and enums at and under `descriptor`, by their names within the package."""
    name = descriptor.full_name.partition(".")[2]
    if name not in found:
        found[name] = descriptor
        for field in getattr(descriptor, "fields", ()):
            if kind := field.message_type or field.enum_type:
                reachable(kind, found)
    return found


def types_of(module):
    return reachable(module.RunMetadata.DESCRIPTOR, reachable(module.RunOptions.DESCRIPTOR, {}))


def facts_of(descriptor):
    """By number, all that decides the bytes and the Python attribute of each field or value."""
    if hasattr(descriptor, "values"):
        return {value.number: value.name for value in descriptor.values}
    return {
        field.number: (
            field.name,
            field.type,
            (kind := field.message_type or field.enum_type) and kind.full_name.partition(".")[2],
            field.is_repeated,
            field.is_packed,
            field.has_presence,
            field.containing_oneof and field.containing_oneof.name,
            field.GetOptions().deprecated,
        )
        for field in descriptor.fields
    }


def reserved_in(descriptor):
    last = hasattr(descriptor, "values")  # An enum's ranges include their ends.
    spans = described(descriptor).reserved_range
    return {number for span in spans for number in range(span.start, span.end + last)}


OURS, THEIRS = types_of(proto), types_of(config_pb2)


@pytest.mark.parametrize("name", OURS)
def test_each_of_tensorflows_fields_is_the_same_here_or_reserved(name):
    reserved = reserved_in(OURS[name])
    theirs = {n: facts for n, facts in facts_of(THEIRS[name]).items() if n not in reserved}
    assert facts_of(OURS[name]) == theirs


def test_tensorflow_reads_what_is_written_here():
    recorded = (ROOT / "tests" / "goldens" / "tf_run_metadata.pb").read_bytes()
    ours = proto.RunMetadata.FromString(recorded)
    ours.DiscardUnknownFields()
    parse = config_pb2.RunMetadata.FromString
    assert parse(ours.SerializeToString()) == parse(recorded)


@pytest.mark.parametrize("modules", ["tensorflow, numflow.proto", "numflow.proto, tensorflow"])
def test_both_import_in_one_process(modules):
    code = f"""import {modules}
ours = numflow.proto.RunOptions(timeout_in_ms=7)
theirs = tensorflow.compat.v1.RunOptions.FromString(ours.SerializeToString())
print(ours.DESCRIPTOR.full_name, theirs.DESCRIPTOR.full_name, theirs.timeout_in_ms)"""
    assert "numflow.RunOptions tensorflow.RunOptions 7" in output_of(sys.executable, "-c", code)
