"""Keeps numflow's metrics as CSV or JSON Lines, and draws their curves."""

import numflow as nf
from numflow_history._hook import History

__all__ = ["History"]


@nf.hookimpl
def numflow_hooks() -> dict[str, type[nf.hooks.Hook]]:
    return {"history": History}
