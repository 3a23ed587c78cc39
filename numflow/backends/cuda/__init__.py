"""The CUDA back end.

A bound plan becomes jobs (`jobs.py`), the jobs become a few kernels and cuBLAS calls
(`schedule.py`, `run.py`), and those are captured as a graph that `program.py` replays.
"""
