"""A scalar op is defined once, by its rule, and then runs on every device."""

import gpus
import numpy as np
import pytest

import numflow as nf
from numflow.graph.dtypes import FLOAT32, INT32
from numflow.graph.op import REGISTRY
from numflow.graph.scalar import iterate, select, trace
from numflow.ops.math import elementwise, scalars

gpu = gpus.fixture("host", "simulator")


def _digits(x):
    return iterate(lambda left, count: [left >= 10, left // 10, count + 1], x > 0, x, x.like(0))[1]


@pytest.fixture
def define():
    """Defines a scalar op on integers, in place of the last one that it defined."""

    def defined(rule):
        REGISTRY.pop("trial", None)
        return elementwise.unary(scalars.scalar_op("trial", "T -> T, T: integer", None, rule=rule))

    yield defined
    REGISTRY.pop("trial", None)


NUMBERS = np.int32([0, 7, 10, 99, 2**31 - 1, -4] * 3)


def test_a_new_rule_with_a_loop_runs_on_the_cpu(define):
    assert nf.function(define(_digits))(NUMBERS).tolist() == [0, 1, 2, 2, 10, 0] * 3


def test_a_new_rule_with_a_loop_runs_on_cuda(define, gpu):
    assert nf.function(define(_digits), device="cuda")(NUMBERS).tolist() == [0, 1, 2, 2, 10, 0] * 3


def test_an_edited_rule_gets_a_kernel_of_its_own(define):
    for amount in 1, 2:
        function = nf.function(define(lambda x, amount=amount: x + amount))
        assert function(NUMBERS[:2]).tolist() == [amount, 7 + amount]


def test_a_rule_may_neither_branch_nor_mix_dtypes():
    with pytest.raises(TypeError, match="cannot branch"):
        trace("bad", lambda x: x if x > 0 else -x, FLOAT32)
    with pytest.raises(TypeError, match="mixes float32 and int32"):
        trace("bad", lambda x, n: select(x > 0, x, n), FLOAT32, INT32)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transcendental_functions_have_the_same_bits_on_both_devices(dtype, rng):
    def functions(x):
        return [f(x) for f in (nf.exp, nf.log, nf.tanh, nf.erf, nf.sin, nf.nn.sigmoid)]

    x = (rng.uniform(0.01, 9, 300)).astype(dtype)
    with gpus.using("gpu" if gpus.HAS_DRIVER else "host"):
        on_gpu = nf.function(functions, device="cuda")(x)
    np.testing.assert_array_equal(on_gpu, nf.function(functions)(x))
