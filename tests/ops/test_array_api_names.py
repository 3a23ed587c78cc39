"""The names of the array API standard, version 2024.12: each exists, or the docs say why not."""

import re

from support import ROOT

import numflow as nf

NAMESPACE = """
    __array_api_version__ __array_namespace_info__ e inf nan newaxis pi
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128
    arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like
    tril triu zeros zeros_like
    astype can_cast finfo iinfo isdtype result_type
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp
    expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative nextafter not_equal positive pow real reciprocal remainder round sign signbit
    sin sinh sqrt square subtract tan tanh trunc
    broadcast_arrays broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll
    squeeze stack tile unstack
    take take_along_axis argmax argmin count_nonzero nonzero searchsorted where argsort sort
    unique_all unique_counts unique_inverse unique_values
    cumulative_prod cumulative_sum max mean min prod std sum var all any diff
    matmul matrix_transpose tensordot vecdot fft linalg
"""
LINALG = """
    cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank
    matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm
"""
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
SPECIAL_METHODS = """
    abs neg pos invert lt le gt ge eq ne getitem setitem array_namespace
    bool complex float index int dlpack dlpack_device
"""
ATTRIBUTES = "dtype device mT ndim shape size T to_device"


def test_the_docs_name_exactly_what_is_left_out():
    special = [*SPECIAL_METHODS.split(), *(r + op for op in OPERATORS.split() for r in ("", "r"))]
    members = [*ATTRIBUTES.split(), *(f"__{name}__" for name in special)]
    missing = {name for name in NAMESPACE.split() if not hasattr(nf, name)}
    missing |= {name for name in members if not hasattr(nf.Tensor, name)}
    missing |= {name for name in LINALG.split() if not hasattr(nf.linalg, name)}
    table = (ROOT / "docs" / "ops.md").read_text().partition("| Left out |")[2].partition("\n\n")[0]
    first_cells = "".join(re.findall(r"(?m)^\|(.*?)\|", table))
    missing |= {"__bool__", "__setitem__"}  # These only raise.
    assert set(re.findall(r"`(\w+)`", first_cells)) == missing
