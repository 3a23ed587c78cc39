"""The messages, against an installed TensorFlow."""

import json
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from google.protobuf import descriptor_pb2
from numflow_tensorboard import TensorBoard
from support import ROOT, classifier, output_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline

import numflow as nf
from numflow import proto
from numflow.cli.main import main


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


@pytest.fixture(params=["steps", "function", "wait"])
def metadata(request, tmp_path):
    """As TensorFlow parses it."""
    ours, everything = nf.RunMetadata(), nf.RunOptions(trace_level=3, output_partition_graphs=True)
    if request.param == "steps":
        job = classifier(rows=512, batch=128, widths=(200, 100, 3))
        profiler = nf.hooks.Profiler(tmp_path, nf.hooks.StepHookTrigger(10), steps=3)
        with nf.MonitoredSession(job.graph, [profiler], threads=2) as session:
            session.loop(job.train, 12)
        ours.ParseFromString((tmp_path / "trace-10.pb").read_bytes())
    elif request.param == "function":
        f = nf.grad(lambda x: nf.sum(nf.tanh(nf.matmul(x, x, name="a = f(b, c):1\n<i>")) @ x))
        f.run(np.eye(8), options=everything, run_metadata=ours)
    else:
        with nf.Graph() as graph:
            accumulator = nf.ConditionalAccumulator("float32", (2,))
            applied = accumulator.apply_grad(nf.Variable([1.0, 2.0]) * 2)
            total = nf.sum(accumulator.take_grad(1, after=applied))
        with nf.Session(graph) as session:
            session.run(total, options=everything, run_metadata=ours)
    return config_pb2.RunMetadata.FromString(ours.SerializeToString())


def test_tensorflow_knows_every_field_of_a_trace(metadata):
    size = metadata.ByteSize()
    metadata.DiscardUnknownFields()
    assert metadata.ByteSize() == size > 1000


def test_tensorflows_timeline_draws_a_trace(metadata):
    [stats] = metadata.step_stats.dev_stats
    names = sorted(node.node_name for node in stats.node_stats)
    drawn = timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True)
    events = json.loads(drawn)["traceEvents"]
    bars = [event for event in events if event["ph"] == "X"]
    assert sorted(bar["args"]["name"] for bar in bars) == names
    assert "unknown" not in {bar["name"] for bar in bars}
    inputs = {x for bar in bars for key, x in bar["args"].items() if key.startswith("input")}
    assert inputs & set(names)
    assert any(event["ph"] == "C" for event in events)


def test_tensorboard_loads_the_graph_and_a_trace(tmp_path):
    job = classifier()
    board = TensorBoard(tmp_path, every=2, trace=True)
    with nf.MonitoredSession(job.graph, [board]) as session:
        session.loop(job.train, 2)
    [path] = tmp_path.iterdir()
    kinds = {event.WhichOneof("what") for event in tf.train.summary_iterator(str(path))}
    assert {"graph_def", "tagged_run_metadata"} <= kinds
    run = EventAccumulator(str(tmp_path)).Reload()
    nodes = {node.name for node in run.Graph().node}
    timed = {
        node.node_name for node in run.RunMetadata("step_2").step_stats.dev_stats[0].node_stats
    }
    assert "loss" in nodes
    assert {name.partition("/part")[0] for name in timed} <= nodes


def test_the_command_reads_a_new_trace_of_tensorflows(tmp_path, capsys):
    with tf.Graph().as_default(), tf.Session() as session:
        x, theirs = tf.placeholder("float32", (500, 500)), tf.RunMetadata()
        ask = {"options": tf.RunOptions(trace_level=3), "run_metadata": theirs}
        session.run(tf.matmul(x, x, name="product"), {x: np.ones((500, 500))}, **ask)
    (tmp_path / "t.pb").write_bytes(theirs.SerializeToString())
    assert main(["trace", str(tmp_path / "t.pb"), "--html", str(tmp_path / "t.html")]) == 0
    assert " product " in capsys.readouterr().out
