"""Attention and its gradients, computed in blocks of scores that never leave the cache.

`kernel.py` has the loops, `scores.py` makes one block, and `arithmetic.py` has the innermost loops.
`layout.py` describes the kernel's table and its scratch space.
"""
