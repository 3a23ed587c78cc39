"""The matrix product: one kernel for each dtype, for any sizes, strides and epilogue.

Each element is summed in the order of k, in blocks whose length follows from its shapes. In a very
deep product the sums of groups of blocks are added in float64. Nothing else (tiles, packing,
turning, skipped zeros, threads) can change a bit of the result.
"""
