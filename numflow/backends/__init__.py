"""Back ends, which make the kernels for a plan and run them.

`interface.py` says what a back end must provide, and `registry.py` finds one by a device's name.
"""
