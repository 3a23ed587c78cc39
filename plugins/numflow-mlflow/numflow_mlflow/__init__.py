"""Logs numflow's parameters, metrics and run status to MLflow."""

import numflow as nf
from numflow_mlflow._hook import MLflow

__all__ = ["MLflow"]


@nf.hookimpl
def numflow_hooks() -> dict[str, type[nf.hooks.Hook]]:
    return {"mlflow": MLflow}
