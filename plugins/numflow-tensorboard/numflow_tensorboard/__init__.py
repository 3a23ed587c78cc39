"""Writes numflow's scalars, histograms, graph and traces for TensorBoard."""

import numflow as nf
from numflow_tensorboard._hook import TensorBoard

__all__ = ["TensorBoard"]


@nf.hookimpl
def numflow_hooks() -> dict[str, type[nf.hooks.Hook]]:
    return {"tensorboard": TensorBoard}
