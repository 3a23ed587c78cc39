"""What several test modules share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import settings

import numflow as nf
from numflow.backends.cpu import device as cpu_device
from numflow.backends.cpu.run import sections
from numflow.backends.cpu.run.interpreter import Opcode
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.request import Request
from numflow.graph.core import contents
from numflow.graph.walk import ancestors
from numflow.ops.control.custom_gradient import CUSTOM_GRADIENT
from numflow.runtime.session import engine_of

ROOT = Path(__file__).parent.parent
cpu_device.THREADS_PER_CORE = 64  # So that a small machine tests every way to share the work.


def examples(factor):
    """Settings with `factor` times the profile's number of examples."""
    return settings(max_examples=int(settings.default.max_examples * factor))


def hook_scripts():
    """How many random scripts `check_hook` should add to its fixed ones: 1, or 12 when fuzzing."""
    return max(settings.default.max_examples // 12, 1)


def evaluate(tensors, given):
    """Op by op with the NumPy references. `given` holds the placeholders and variables."""
    values = dict(given)

    def inputs(node):
        return () if node in given else node.inputs[: 1 if node.op is CUSTOM_GRADIENT else None]

    with np.errstate(all="ignore"):
        for node in ancestors(tensors, inputs):
            if node not in values and node.op is CUSTOM_GRADIENT:
                values[node] = values[node.inputs[0]]
            elif node not in values:
                result = node.op.reference(*(values[x] for x in node.inputs), **node.attrs)
                values[node] = np.asarray(result).astype(node.dtype)
    return [values[tensor] for tensor in tensors]


def run_poisoned(session, fetches, feeds=None, targets=()):
    """A run that starts with NaN in all of the arena and scratch space."""
    variables = contents(session.graph).state
    before = session.get(variables)
    session.run(fetches, feeds, targets=targets)
    session.set(dict(zip(variables, before, strict=True)))
    device = engine_of(session).device
    for memory in device.arena, *device._scratch:
        memory[...] = 0xFF
    return session.run(fetches, feeds, targets=targets)


@contextlib.contextmanager
def shares_in_turn(order):
    """Runs each fork's shares one after another, so that a missing meeting always shows.

    `order` is `iter` or `reversed`. One of the two runs a share before the one that it needs.
    """

    def fork(assembler, shares):
        return [(Opcode.CALL, *launch, 0) for share in order(shares) for launch in share]

    with (
        mock.patch.object(sections.Assembler, "fork", fork),
        mock.patch.object(sections, "_sections", weakref.WeakKeyDictionary()),
    ):
        yield


def compute(function, *arrays, threads=None):
    """`function` of placeholders that are fed `arrays`."""
    arrays = [np.asarray(array) for array in arrays]
    with nf.Graph(seed=0) as graph:
        inputs = [nf.placeholder(array.dtype, array.shape) for array in arrays]
        result = function(*inputs)
    with nf.Session(graph, threads=threads) as session:
        return run_poisoned(session, result, dict(zip(inputs, arrays, strict=True)))


def assert_close(actual, expected, ulps=64):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = ulps * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_identical(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def classifier(rows=100, batch=16, epochs=None, widths=(8, 16, 3), dropout=0.25, rate=1e-2):
    """A small shuffled training job with a short last batch."""
    random = np.random.default_rng(1)
    features = random.standard_normal((rows, widths[0]), np.float32)
    labels = features[:, : widths[-1]].argmax(1)
    with nf.Graph(seed=0) as graph:
        data = nf.data.Dataset((features, labels)).shuffle().repeat(epochs).batch(batch)
        x, y = data.next()
        hidden = [(nf.nn.Dense(n), nf.nn.relu, nf.nn.Dropout(dropout)) for n in widths[1:-1]]
        model = nf.nn.Sequential(*sum(hidden, ()), nf.nn.Dense(widths[-1]))
        logits = model(x, training=True)
        loss = nf.mean(nf.nn.softmax_cross_entropy(logits, y, name="entropy"), name="loss")
        optimizer = nf.optimizers.Adam(rate)
        train = optimizer.minimize(loss)
    return SimpleNamespace(**locals())


def state_of(session):
    """Every variable, data position and random counter."""
    return session.get(contents(session.graph).state)


def plan_for(*targets, fetches=(), feeds=()):
    graph = (*targets, *fetches)[0].graph
    return compile_plan(Request(graph, tuple(fetches), targets, tuple(feeds))).plan


def calls_of(plan):
    return [call for stage in plan.stages for call in stage.calls()]


def start_python(code, **environment):
    """Runs `code` in a new process that can import this module. `None` unsets a variable."""
    merged = os.environ | {"PYTHONPATH": os.path.dirname(__file__)} | environment
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return SimpleNamespace(out=out, errors=errors)


def run_python(code, **environment):
    return finish(start_python(code, **environment))


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def accuracy_in(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])
