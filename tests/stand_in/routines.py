"""Runs a scalar function's routine on NumPy's scalars, one primitive at a time."""

import functools
import operator

import numpy as np


def _quotient(a, b):
    assert b != 0, "a processor would trap"
    quotient = abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1)
    return type(a)(quotient)  # NumPy raises if it does not fit, where a processor would trap too.


_PRIMITIVES = {
    "select": lambda test, a, b: a if test else b,
    "fma": lambda a, b, c: np.longdouble(a) * b + c,
    "floordiv": _quotient,
    "mod": np.fmod,
    "pow": np.power,
}


@functools.cache
def _steps(routine):
    """Each step, with its dtype as a type, and the function that computes it if there is one."""
    return [
        (
            name,
            _PRIMITIVES.get(name) or getattr(operator, name, None) or getattr(np, name, None),
            np.dtype(dtype).type,
            numbers,
            literal,
        )
        for name, dtype, numbers, literal in routine.steps
    ]


def interpret(routine, *arguments):
    steps = _steps(routine)
    values, at, loops = [*arguments, *[None] * (len(steps) - len(arguments))], 0, []
    while at < len(steps):
        name, function, kind, numbers, literal = steps[at]
        inputs = [values[i] for i in numbers]
        if name in ("loop", "end"):
            start = at if name == "loop" else loops.pop()
            values[start + 1 : start + 1 + len(inputs)] = inputs
            if inputs[0]:
                loops.append(start)
                at = start + len(inputs)
            else:
                at = next(i for i in range(at, len(steps)) if steps[i][0] == "end")
        elif name == "input":
            values[at] = kind(values[at])
        elif name == "literal":
            values[at] = kind(literal)
        elif name == "convert":
            values[at] = inputs[0].astype(kind)
        elif name == "bits":
            values[at] = inputs[0].view(kind)
        else:
            values[at] = kind(function(*inputs))
        at += 1
    return values[routine.result]
