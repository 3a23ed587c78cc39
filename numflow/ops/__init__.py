"""One record per op, and the functions that build them. Knows no back end.

The modules use each other's functions (a gradient is made of ops), so they import each other as
modules and look names up at call time.
"""
