"""Hooks by name: the built-in ones, and those that plugins offer through `numflow_hooks`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from numflow import discovery
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.hooks.guard import NanGuard
from numflow.hooks.logger import LossLogger, StepRateLogger
from numflow.hooks.plateau import EarlyStopping, ReduceOnPlateau
from numflow.hooks.profiler import Profiler
from numflow.hooks.registered import Registered
from numflow.hooks.saver import CheckpointSaver
from numflow.hooks.stopping import StopAfterSeconds, StopAtStep
from numflow.hooks.triggers import StepHookTrigger

Factory = Callable[..., Any]

# Their options are plain values, which can be typed on a command line.
BUILT_IN: dict[str, Factory] = {
    "checkpoint": lambda directory, every=1000, keep=5: CheckpointSaver(
        directory, StepHookTrigger(every), keep
    ),
    "early_stopping": EarlyStopping,
    "loss": lambda every=100: LossLogger(StepHookTrigger(every)),
    "nan_guard": NanGuard,
    "profiler": lambda directory, every=1000, steps=1: Profiler(
        directory, StepHookTrigger(every), steps=steps
    ),
    "reduce_on_plateau": ReduceOnPlateau,
    "step_rate": lambda every=100: StepRateLogger(StepHookTrigger(every)),
    "stop_after_seconds": StopAfterSeconds,
    "stop_at_step": StopAtStep,
}


def create(name: str, /, **options: Any) -> Any:
    """The hook that numflow or an installed plugin offers as `name`, made with `options`."""
    return make(name, options, with_plugins=True)


def make(name: str, options: dict[str, Any], with_plugins: bool) -> Any:
    offers = {"numflow": BUILT_IN}
    for plugin in discovery.installed_plugins() if with_plugins else ():
        offers[f"{plugin.name} ({plugin.package})"] = offered_by(
            Registered(plugin.instance(), plugin.name)
        )
    owners = [owner for owner, factories in offers.items() if name in factories]
    if not owners:
        names = ", ".join(sorted({name for factories in offers.values() for name in factories}))
        advice = "`numflow plugins` lists what is installed"
        advice = advice if with_plugins and discovery.is_on() else "Plugins are turned off"
        raise NotFoundError(f"No hook is named {name!r}; there are {names}. {advice}.")
    if len(owners) > 1:
        raise InvalidArgumentError(f"The hook {name!r} is offered by both {' and '.join(owners)}.")
    factory = offers[owners[0]][name]
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise InvalidArgumentError(f"The hook {name}{options_of(factory)}: {error}.") from None
    return factory(**options)


def offered_by(plugin: Registered) -> dict[str, Factory]:
    offers = plugin.call("numflow_hooks") or {}
    if not isinstance(offers, Mapping) or not all(map(callable, offers.values())):
        raise InvalidArgumentError(
            f"numflow_hooks of the plugin {plugin.name} gave {offers!r}, not a dict of factories."
        )
    return dict(offers)


def options_of(factory: Factory) -> str:
    """Its parameters with their defaults, in brackets."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(factory).parameters.values()]
    return f"({', '.join(map(str, plain))})"
