"""Sorting, and finding the k largest.

`keys.py` turns numbers into signed integers that have the same order, and `quicksort.py` sorts
those. So only two kernels hold the sorting networks, one for each size of integer.
"""
