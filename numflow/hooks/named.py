"""Hooks by name: the built-in ones, and those that plugins offer through `numflow_hooks`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from numflow import discovery
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.hooks.averaging import AverageWeights
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.manager import HookManager
from numflow.hooks.guard import NanGuard
from numflow.hooks.logger import LossLogger, StepRateLogger
from numflow.hooks.plateau import EarlyStopping, ReduceOnPlateau
from numflow.hooks.profiler import Profiler
from numflow.hooks.saver import CheckpointSaver
from numflow.hooks.stopping import StopAfterSeconds, StopAtStep
from numflow.hooks.triggers import StepHookTrigger

Factory = Callable[..., Any]


def _checkpoint(
    directory: str,
    every: int = 1000,
    keep: int | None = 5,
    monitor: str | None = None,
    mode: str | None = None,
    keep_best: int = 1,
) -> CheckpointSaver:
    trigger = StepHookTrigger(every)
    return CheckpointSaver(
        directory, trigger, keep, monitor=monitor, mode=mode, keep_best=keep_best
    )


def _loss(every: int = 100) -> LossLogger:
    return LossLogger(StepHookTrigger(every))


def _profiler(directory: str, every: int = 1000, steps: int = 1) -> Profiler:
    return Profiler(directory, StepHookTrigger(every), steps=steps)


def _step_rate(every: int = 100) -> StepRateLogger:
    return StepRateLogger(StepHookTrigger(every))


# The factories take plain values, which the command line converts by the type annotations.
BUILT_IN: dict[str, Factory] = {
    "average_weights": AverageWeights,
    "checkpoint": _checkpoint,
    "early_stopping": EarlyStopping,
    "loss": _loss,
    "nan_guard": NanGuard,
    "profiler": _profiler,
    "reduce_on_plateau": ReduceOnPlateau,
    "step_rate": _step_rate,
    "stop_after_seconds": StopAfterSeconds,
    "stop_at_step": StopAtStep,
}


def create(name: str, /, **options: Any) -> Any:
    """The hook that numflow or an installed plugin offers as `name`, made with `options`."""
    return make(name, options, with_plugins=True)


def make(name: str, options: dict[str, Any], with_plugins: bool) -> Any:
    """Creates the hook `name`. Options that its factory does not take are an error."""
    found = factory(name, with_plugins)
    try:
        inspect.signature(found).bind(**options)
    except TypeError as error:
        raise InvalidArgumentError(f"The hook {name}{options_of(found)}: {error}.") from None
    return found(**options)


def factory(name: str, with_plugins: bool = True) -> Factory:
    """The function or class that makes the hook `name`."""
    offers = {"numflow": BUILT_IN}
    for plugin in discovery.installed_plugins() if with_plugins else ():
        offers[f"{plugin.name} ({plugin.package})"] = offered_by(
            HookAdapter(plugin.instance(), plugin.name)
        )
    owners = [owner for owner, factories in offers.items() if name in factories]
    if not owners:
        names = ", ".join(sorted({name for factories in offers.values() for name in factories}))
        if not (with_plugins and discovery.is_on()):
            advice = "Plugins are turned off"
        elif broken := [plugin.failure for plugin in discovery.all_plugins() if plugin.error]:
            raise NotFoundError(
                f"The hook {name!r} is not available, and {'; '.join(broken)}. Repair or "
                f"reinstall the package that offers it. The available hooks are {names}."
            )
        else:
            advice = "`numflow plugins` lists what is installed"
        raise NotFoundError(f"No hook is named {name!r}; there are {names}. {advice}.")
    if len(owners) > 1:
        raise InvalidArgumentError(f"The hook {name!r} is offered by both {' and '.join(owners)}.")
    return offers[owners[0]][name]


def offered_by(plugin: HookAdapter) -> dict[str, Factory]:
    """The hook factories that an installed plugin offers, by name."""
    answers = HookManager([plugin]).call("numflow_hooks")
    offers = answers[0][1] if answers else {}
    if not isinstance(offers, Mapping) or not all(map(callable, offers.values())):
        raise InvalidArgumentError(
            f"numflow_hooks of the plugin {plugin.name} gave {offers!r}, not a dict of factories."
        )
    return dict(offers)


def options_of(factory: Factory) -> str:
    """The factory's parameters with their defaults, in brackets."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(factory).parameters.values()]
    return f"({', '.join(map(str, plain))})"
