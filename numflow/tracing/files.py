import sys

from numflow.tracing import trace_files

sys.modules[__name__] = trace_files
