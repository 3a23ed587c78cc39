"""For each op with generated kernels of its own: when the CPU uses them, and their tasks.

`device.py` imports these modules. This file may not, since the back end's fingerprint imports it.
"""
