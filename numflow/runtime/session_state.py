"""The values of a session's variables and counters, which live on its device."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, cast

from numflow._memory import Array
from numflow.backends.interface import Device
from numflow.compiler import store
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.passes import counters
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.plan import Plan
from numflow.compiler.request import Request
from numflow.declarations.training import Trained
from numflow.graph.core import Graph, Tensor, Variable, contents
from numflow.graph.dtypes import INT64
from numflow.graph.variables import initial_value
from numflow.graph.walk import ancestors, explain
from numflow.ops import sources
from numflow.ops.shape import views
from numflow.runtime.executable import Executable

# Initial values that are computed together are all in the arena at once, and the arena stays.
_MOST_BYTES_TOGETHER = 4 * 2**20


class SessionState:
    """Allocates, initialises, reads and stores the state of one graph on one device.

    The state is the graph's variables, and the side counters that plans need: the positions that
    runs which do not train have reached in the training data and in its random streams.
    With `only`, the state is just the global step and those variables, and starts as zeros.
    """

    def __init__(
        self, graph: Graph, device: Device, seed: int | None, only: Sequence[Variable] | None
    ) -> None:
        self.graph, self.device = graph, device
        self._graph_contents, self._trained = contents(graph), Trained.of(graph)
        self._is_partial = only is not None
        # The graph's own list grows with the graph.
        self._variables = contents(graph).state if only is None else [graph.global_step, *only]
        self._first_seed = next(
            s for s in (seed, contents(graph).seed, secrets.randbits(63)) if s is not None
        )
        self._initialised = 0  # How many of the graph's variables have values.
        self._trained_draws_seen = len(self._trained.draws)
        self._side_counters: set[str] = set()  # The names of the side counters on the device.

    @property
    def seed(self) -> int:
        """The seed in use, which a checkpoint may have replaced."""
        return int(self.read(self._graph_contents.seed_slot))

    def has_value(self, variable: Tensor) -> bool:
        return variable.index <= self._variables[self._initialised - 1].index

    def read(self, variable: Tensor) -> Array:
        """Returns a copy of a variable's value."""
        return self.device.read(variable.name)

    def store(self, values: Mapping[Tensor, Any]) -> None:
        """Stores all of `values`, even if Ctrl-C comes in the middle.

        Nothing else is told of the change. `Engine.write` sets variables on the user's behalf.
        """
        self.store_by_name({variable.name: value for variable, value in values.items()})

    def store_by_name(self, values: Mapping[str, Any]) -> None:
        """As `store`, by name, so that it reaches the side counters too."""

        def write_all() -> None:
            for name, value in values.items():
                self.device.write(name, value)

        try:
            write_all()
        except KeyboardInterrupt:
            write_all()
            raise

    def initialise_new_variables(self) -> None:
        """Gives their initial values to the variables that the graph has gained."""
        while self._initialised < len(self._variables):
            self._initialised += self._initialise(self._variables[self._initialised :])
        # Runs made before any training was built on a counter have not used up its draws.
        draws = self._trained.draws[self._trained_draws_seen :]
        self.store({draw.inputs[0]: 0 for draw in draws})
        self._trained_draws_seen += len(draws)

    def reset(self, variable: Variable) -> None:
        """Gives `variable` its initial value, which may depend on the others' values now."""
        if isinstance(value := self._first_value(variable), Tensor):
            run = Pruned(Request(self.graph, (value,), dry=True))
            plan = store.plan_for(run, self.device.offers)
            [value] = Executable(self.device, [(plan, 1)], (), ()).run(())
        self.device.write(variable.name, value)

    def add_side_counters(self, plan: Plan) -> None:
        """Allocates the side counters that `plan` uses and the device lacks."""
        for name in sorted(counters.names_in(plan) - self._side_counters):
            self.device.add_state(name, (), INT64, "A counter {}.".format)
            self.device.write(name, 0)
            self._side_counters.add(name)

    def reset_side_counters(self, written: Mapping[Tensor, Any]) -> None:
        """Zeroes the side counters that count from a variable in `written`.

        A side counter is an offset from its draw's counter, valid at one global step.
        """
        for draw in self._trained.draws if self._side_counters else ():
            if draw.inputs[0] in written or self.graph.global_step in written:
                offsets = {counters.offset_name(draw, by_hook) for by_hook in (False, True)}
                for name in offsets & self._side_counters:
                    self.device.write(name, 0)

    def _initialise(self, variables: Sequence[Variable]) -> int:
        """Initialises as many of the first `variables` as one plan can serve, and counts them.

        The plan ends before a variable that starts from one of its results, or makes it too large.
        """
        computed: dict[Variable, Tensor] = {}
        count = total = 0
        for variable in variables:
            value, shape = self._first_value(variable), cast(Sizes, variable.shape)
            if isinstance(value, Tensor):
                total += math.prod(shape) * variable.dtype.itemsize
                is_full = total > _MOST_BYTES_TOGETHER
                if computed and (is_full or not computed.keys().isdisjoint(ancestors([value]))):
                    break
                computed[variable] = value
            in_context = functools.partial(explain, variable)
            self.device.add_state(variable.name, shape, variable.dtype, in_context)
            if variable not in computed:
                self.device.write(variable.name, value)
            count += 1
        if computed:
            run = Pruned(Request(self.graph, tuple(computed.values()), dry=True))
            plan = store.plan_for(run, self.device.offers)
            results = Executable(self.device, [(plan, 1)], (), ()).run(())
            self.store(dict(zip(computed, results, strict=True)))
        return count

    def _first_value(self, variable: Variable) -> Any:
        """A number or an array to fill `variable` with, or else the tensor to compute for it."""
        if self._is_partial:
            return 0
        if variable is self._graph_contents.seed_slot:
            return self._first_seed
        value = initial_value(variable)
        if not isinstance(value, Tensor):
            return value
        given = value.inputs[0] if value.op is views.BROADCAST_TO else value
        is_known = given.op is sources.CONSTANT and given.shape in ((), value.shape)
        return given.attrs["value"] if is_known else value
