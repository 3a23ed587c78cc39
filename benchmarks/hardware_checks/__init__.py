"""The parts of the hardware report, benchmarks/hardware.py.

The report's own process imports only the standard library. Every check runs in a child, so that
neither a missing package nor a crash ends the report.
"""
