"""The public op functions. `numflow` exports all of these, and `nn` and `optimizers` build on them.

To export a function, import it here. `name as name` tells type checkers and editors that the name
is exported, so no `__all__` has to repeat it.
"""

# ruff: noqa: I001
from math import e as e, inf as inf, nan as nan, pi as pi

from numflow.graph import dtypes as _dtypes
from numflow.graph.core import Variable as Variable
from numflow.ops.control.conditional import cond as cond, while_loop as while_loop
from numflow.ops.array_api import (
    astype as astype,
    bitwise_invert as bitwise_invert,
    can_cast as can_cast,
    conj as conj,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    positive as positive,
    pow as pow,
    real as real,
    reciprocal as reciprocal,
    result_type as result_type,
)
from numflow.ops.control.custom import custom_op as custom_op
from numflow.ops.control.custom_gradient import custom_gradient as custom_gradient
from numflow.ops.control.scan import scan as scan
from numflow.ops.linalg.einsum import einsum as einsum
from numflow.ops.linalg.matmul import matmul as matmul
from numflow.ops.linalg.sparse import sparse_matmul as sparse_matmul
from numflow.ops.linalg.products import (
    matrix_transpose as matrix_transpose,
    tensordot as tensordot,
    vecdot as vecdot,
)
from numflow.ops.math.special import erf as erf
from numflow.ops.math.cumsum import cumsum as cumsum
from numflow.ops.math.elementwise import (
    abs as abs,
    add as add,
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    cast as cast,
    ceil as ceil,
    clip as clip,
    cos as cos,
    divide as divide,
    equal as equal,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    identity as identity,
    invert as invert,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    power as power,
    remainder as remainder,
    sign as sign,
    sin as sin,
    sqrt as sqrt,
    square as square,
    stop_gradient as stop_gradient,
    subtract as subtract,
    tanh as tanh,
    where as where,
)
from numflow.ops.math.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from numflow.ops.math.elementary import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    cosh as cosh,
    hypot as hypot,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    sinh as sinh,
    tan as tan,
)
from numflow.ops.math.exact import (
    bitwise_left_shift as bitwise_left_shift,
    bitwise_right_shift as bitwise_right_shift,
    copysign as copysign,
    nextafter as nextafter,
    round as round,
    signbit as signbit,
    trunc as trunc,
)
from numflow.ops.math.gamma import digamma as digamma, lgamma as lgamma
from numflow.ops.math.statistics import (
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
    logsumexp as logsumexp,
)
from numflow.ops.shape.creation import (
    arange as arange,
    asarray as asarray,
    eye as eye,
    from_dlpack as from_dlpack,
    linspace as linspace,
    meshgrid as meshgrid,
    tril as tril,
    triu as triu,
)
from numflow.ops.shape.rearranging import (
    broadcast_arrays as broadcast_arrays,
    concat as concat,
    flip as flip,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    repeat as repeat,
    roll as roll,
    tile as tile,
    unstack as unstack,
)
from numflow.ops.shape.filling import (
    empty as empty,
    empty_like as empty_like,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from numflow.ops.shape.indexing import take as take, take_along_axis as take_along_axis
from numflow.ops.shape.padding import pad as pad
from numflow.ops.shape.searching import (
    count_nonzero as count_nonzero,
    nonzero as nonzero,
    searchsorted as searchsorted,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from numflow.ops.shape.selection import (
    one_hot as one_hot,
    scatter_add as scatter_add,
    segment_max as segment_max,
    segment_sum as segment_sum,
)
from numflow.ops.shape.slicing import concatenate as concatenate, split as split, stack as stack
from numflow.ops.shape.sorting import argsort as argsort, sort as sort, top_k as top_k
from numflow.ops.shape.views import (
    broadcast_to as broadcast_to,
    expand_dims as expand_dims,
    reshape as reshape,
    squeeze as squeeze,
    swapaxes as swapaxes,
    transpose as transpose,
)
from numflow.ops.sources import (
    constant as constant,
    placeholder as placeholder,
    shape as shape,
)
from numflow.ops.stateful.state import (
    after as after,
    check as check,
    group as group,
)

float32, float64, int32, int64, uint8, bool = _dtypes.DTYPES
newaxis = None
