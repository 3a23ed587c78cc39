"""Cases for the array API's scalar functions, special functions and random integers."""

from numflow.ops.stateful import hashing
from op_cases.basic import bits


def bounded_integer(c):
    counter = bits(c)
    shape = c.feeds[counter].shape
    most = c.random.integers(-(2**63), 2**63, shape) >> c.random.integers(0, 64, shape)
    return hashing.bounded_integer(bits(c, ()), counter, c.feed(most))


CASES = {"bounded_integer": bounded_integer}
