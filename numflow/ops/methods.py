"""Supplies the functions behind the operators and methods of `Tensor` and `Variable`.

Those classes are below the ops, so they look the functions up in a table that this module fills.
"""

from __future__ import annotations

import functools

from numflow.declarations.freezing import Freezing
from numflow.graph.core import METHODS
from numflow.ops import api, array_api, einops_backend
from numflow.ops.shape import sizes, subscripts
from numflow.ops.stateful import state

_PUBLIC = """
    add subtract multiply divide floor_divide remainder power matmul negative abs
    bitwise_and bitwise_or bitwise_xor invert less less_equal greater greater_equal equal not_equal
    transpose cast reshape swapaxes squeeze repeat take clip
    sum prod mean var std max min any all argmax argmin argsort cumsum round
    bitwise_left_shift bitwise_right_shift
"""

METHODS.update(
    {name: getattr(api, name) for name in _PUBLIC.split()},
    to_device=array_api.to_device,
    check_api_version=array_api.check_version,
    register_with_einops=einops_backend.register,
    as_size=sizes.as_size,
    subscript=subscripts.subscript,
    at=subscripts.Indexer,
    checked_initial=state.checked_initial,
    assign=functools.partial(state.write, state.ASSIGN),
    assign_add=functools.partial(state.write, state.ASSIGN_ADD),
    assign_rows=state.assign_rows,
    note_trainable=lambda variable, value: Freezing.of(variable.graph).note_switch(variable, value),
)
