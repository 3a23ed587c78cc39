"""To be deleted once these functions have moved within ops/."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    for module in "sources", "shape.views", "math.reductions", "shape.filling":
        if name[0] != "_" and hasattr(m := importlib.import_module(f"numflow.ops.{module}"), name):
            return getattr(m, name)
    raise AttributeError(name)
