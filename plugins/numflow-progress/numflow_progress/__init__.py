"""A progress bar for numflow, with the loss, the rate and the time left."""

import numflow as nf
from numflow_progress._hook import Progress

__all__ = ["Progress"]


@nf.hookimpl
def numflow_hooks() -> dict[str, type[nf.hooks.Hook]]:
    return {"progress": Progress}
