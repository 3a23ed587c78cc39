"""Tools for testing models, hooks and accumulators. They need the extra `testing`."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "AccumulatorMachine",
    "SparseAccumulatorMachine",
    "arrays",
    "check_gradients",
    "check_hook",
    "shapes",
    "triggers",
]

if TYPE_CHECKING:
    from numflow.testing.accumulators import AccumulatorMachine, SparseAccumulatorMachine
    from numflow.testing.gradients import check_gradients
    from numflow.testing.hooks import check_hook
    from numflow.testing.strategies import arrays, shapes, triggers
else:
    _MODULES = {"check_gradients": "gradients", "check_hook": "hooks"}
    _MODULES |= dict.fromkeys(("AccumulatorMachine", "SparseAccumulatorMachine"), "accumulators")

    def __getattr__(name: str) -> Any:
        """Imports a tool on first use.

        Every run of pytest imports this package, whether Hypothesis is installed or not.
        """
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(
            importlib.import_module(f"{__name__}.{_MODULES.get(name, 'strategies')}"), name
        )
