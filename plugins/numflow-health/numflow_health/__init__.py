"""Reports each layer's gradient norm and update ratio, and rolls back after a loss spike."""

import numflow as nf
from numflow_health._layers import Health
from numflow_health._spikes import LossSpikeError, SpikeRollback

__all__ = ["Health", "LossSpikeError", "SpikeRollback"]


@nf.hookimpl
def numflow_hooks() -> dict[str, type[nf.hooks.Hook]]:
    return {"health": Health, "spike_rollback": SpikeRollback}
