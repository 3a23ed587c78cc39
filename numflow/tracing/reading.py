from numflow.tracing.analysis import *  # noqa: F403
from numflow.tracing.analysis import KernelTotals, TraceBar

Bar, Row = TraceBar, KernelTotals
