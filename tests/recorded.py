"""Plays the accumulator cases in goldens/, which were recorded from TensorFlow 2.22.

`play(case, make)` calls `make(dtype, shape, reduction_type=)`, and on the result `apply_grad`,
`take_grad`, `set_global_step` and `num_accumulated`, as an accumulator on arrays has them.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from numflow.errors import InvalidArgumentError


def _cases(name):
    return json.loads((Path(__file__).parent / "goldens" / name).read_text())["cases"]


# These warts leave TensorFlow in a state that numflow does not reach.
_OTHER_RESULTS = {"duplicate_indices", "unsorted_indices", "negative_index"}

# TensorFlow's dense kernel takes an empty shape as a scalar's, so it refuses what numflow accepts.
DENSE = [
    case
    for case in _cases("accumulator_cases.json")
    if case["shape"] != [] or not any(op.get("grad", {}).get("shape") for op in case["ops"])
]
SPARSE = [
    case
    for case in _cases("sparse_accumulator_cases.json")
    if not _OTHER_RESULTS & set(case["quirks"])
]


def play(case, make):
    accumulator = make(case["dtype"], case["shape"], reduction_type=case["reduction"])
    for op in case["ops"]:
        if "error" in op:
            with pytest.raises(InvalidArgumentError):
                _perform(accumulator, op, case["dtype"])
            continue
        try:
            result = _perform(accumulator, op, case["dtype"])
        except InvalidArgumentError:
            # numflow validates a stale gradient, which TensorFlow drops unseen.
            if "stale_skips_validation" in case["quirks"] and op.get("accepted") is False:
                continue
            raise
        if op["op"] == "apply":
            assert bool(result) is op["accepted"]
        elif op["op"] == "num_accumulated":
            assert result == op["result"]
        elif op["op"] == "take":
            _compare(result, op["result"], case["dtype"])


def _tensor(recorded, dtype):
    return np.array(recorded["data"], dtype).reshape(recorded["shape"])


def _perform(accumulator, op, dtype):
    if op["op"] == "take":
        return accumulator.take_grad(op["n"])
    if op["op"] == "set_global_step":
        return accumulator.set_global_step(op["step"])
    if op["op"] == "num_accumulated":
        return accumulator.num_accumulated()
    if "grad" in op:
        return accumulator.apply_grad(_tensor(op["grad"], dtype), local_step=op["local_step"])
    indices, values = np.array(op["indices"], np.int64), _tensor(op["values"], dtype)
    return accumulator.apply_grad(indices, values, op["dense_shape"], local_step=op["local_step"])


def _compare(actual, recorded, dtype):
    if "indices" in recorded:
        assert actual.indices.tolist() == recorded["indices"]
        assert actual.dense_shape.tolist() == recorded["dense_shape"]
        actual, recorded = actual.values, recorded["values"]
    expected = _tensor(recorded, dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if dtype == "float16":  # TensorFlow rounds every partial sum, of up to 64, to float16.
        np.testing.assert_allclose(actual, expected, rtol=2**-9, atol=2**-5)
    else:
        assert actual.tobytes() == expected.tobytes()
