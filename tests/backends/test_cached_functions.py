"""Custom ops in the disk cache: what their key covers, and a new process that finds them."""

import collections
import ctypes
import types

import gpus
import numba
import numpy as np
import pytest
from support import run_python

from numflow.backends import function_keys, user_functions
from numflow.graph.dtypes import FLOAT32, FLOAT64
from numflow.ops.control.custom import Variant

thorough = pytest.mark.skipif(not gpus.IS_THOROUGH, reason="`tox -e cuda-sweep` runs it")
SOURCE = """
import math, numpy as np
from numpy import tanh as squash
SCALE, TABLE, PAIR = 0.0, np.arange(6.0).reshape(2, 3), Pair(1, (2, "a"))
settings = module(rate=1, inner=module(depth=2), passed=3, named=4)

@njit
def leaf(x, given, default=5):
    return x * SCALE + given.passed + default + (leaf(x - 1, given) if x > 0 else 0)

@njit
def middle(x):
    return leaf(x, settings) + getattr(settings, "named")

def make(offset):
    def f(x):
        nested = lambda y: y * 6 + TABLE[0, 1] + PAIR.b[0] + settings.inner.depth
        if x in {7, 8}:
            raise ValueError("bad")
        return squash(nested(middle(x))) + math.sin(x) * settings.rate + offset + abs(x)
    return f

f = make(9)
"""


def module(**attributes):
    vars(made := types.ModuleType("settings")).update(attributes)
    return made


def key(source, dtype=FLOAT32, **more):
    scope = {"njit": numba.njit, "module": module, "Pair": collections.namedtuple("Pair", "a b")}
    exec(source, scope := scope | more)
    variant = Variant("f", scope["f"], (dtype,), dtype, None, None, {})
    return function_keys.key_of(variant, user_functions.copied(variant, "the CPU"))


def test_every_edit_that_reaches_the_function_changes_its_key(monkeypatch):
    edits = [
        *(("0.0,", new) for new in ("-0.0,", "0,", "False,", "np.float32(0),", "np.zeros(()),")),
        *(("6.0)", new) for new in ("6)", "1, 7.0)")),
        *((".reshape(2, 3)", new) for new in (".reshape(3, 2)", ".reshape(2, 3).copy('F')")),
        *((f"={n}", "=0") for n in range(1, 6)),
        ('(2, "a")', '(3, "a")'),
        ("Pair(1, ", "Pair(2, "),
        ("tanh as", "exp as"),
        ("math.sin", "math.cos"),
        ("x * SCALE", "x + SCALE"),
        ("* 6", "* 6.0"),
        ("{7, 8}", "{7, 9}"),
        ("ValueError", "KeyError"),
        ("make(9)", "make(10)"),
        ("f = make", "abs = np.sign\nf = make"),
    ]
    keys = [key(SOURCE), key(SOURCE, FLOAT64), *(key(SOURCE.replace(*edit)) for edit in edits)]
    keys.append(key(with_pi := SOURCE.replace("abs(x)", "np.pi")))
    monkeypatch.setattr(np, "pi", 3)
    keys.append(key(with_pi))
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key(f"UNUSED = object()\n# Lines move.\n{SOURCE}") == keys[0]


@pytest.mark.parametrize(
    "callee",
    [
        lambda: numba.njit("f8(f8)")(lambda x: x),
        lambda: numba.njit(locals={"x": numba.float32})(lambda x: x),
        lambda: numba.vectorize(lambda x: x),
        lambda: ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs),
        lambda: lambda x: x,
        lambda: module(real=numba.njit(lambda x: x)),
        lambda: module(__getattr__=lambda name: 1),
        lambda: (numba.njit(lambda x: x),),
        lambda: numba.objmode,
    ],
)
def test_a_function_that_reaches_what_cannot_be_described_has_no_key(callee):
    assert key("def f(x): return callee.real(x)", callee=callee()) is None


PROGRAM = """
    import contextlib, math, sys, numpy as np, numflow as nf
    TABLE = np.full({size}, {value})

    @nf.custom_op
    def scalar(x):
        if x < 0:
            raise ValueError("negative")
        return math.exp(x) * TABLE[1]

    @nf.custom_op(shape=lambda x: x)
    def whole(x, out):
        for i in range(len(x)):
            out[i] = {element}

    def run(x):
        try:
            return nf.function(lambda x: whole(scalar(x)), device={device!r})(np.array([x, x]))[0]
        except nf.errors.InvalidArgumentError as error:
            return repr(error.__cause__)
"""


def program(then, value=2.0, size=2, element="x[i]", device="cpu"):
    return PROGRAM.format(value=value, size=size, element=element, device=device) + then


def test_a_new_process_needs_no_numba_until_the_function_raises_or_changes():
    then = """
    print(run(0.0), "numba" in sys.modules, run(-1.0))
    TABLE[1] = 5
    print(run(0.0))
    """
    run_python(program(then))
    found = run_python(program(then)).out.split()
    assert found == ["2.0", "False", "ValueError('negative')", "5.0"]


def test_a_function_that_allocates_is_cached_and_one_that_holds_an_address_is_not():
    then = """
    from numflow.backends.cpu.kernels import user_call
    print(run(0.0), len(user_call._kept))
    """
    code = program(then, size=10**6, element="(x + 1).sum()")
    run_python(code)
    assert run_python(code).out.split() == ["6.0", "1"]


def test_nothing_is_cached_once_numba_has_a_users_own_version_of_a_library_function():
    code = """
        import numpy as np, numflow as nf
        from numba.extending import overload
        overload(np.i0)(lambda x: lambda x: x + {})
        print(nf.function(nf.custom_op(lambda x: np.i0(x)))(1.0))
    """
    assert [run_python(code.format(n)).out for n in (1, 2)] == ["2.0\n", "3.0\n"]


@thorough
@gpus.needs_extra
def test_cuda_caches_the_kernels_that_call_a_function():
    then = """
    import gpus
    from numflow.backends.cuda.codegen import loader
    with gpus.using("gpu" if gpus.HAS_DRIVER else "host"):
        print(run(0.0), run(-1.0), loader.counts["compiled"])
        TABLE[1] = 5
        print(run(0.0))
    """
    run_python(code := program(then, device="cuda"))
    assert run_python(code).out.split() == ["2.0", "ValueError('negative')", "0", "5.0"]
