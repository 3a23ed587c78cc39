"""The session that hooks are given, and what it shares with the monitored one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.passes.lower import Request
from numflow.errors import InvalidArgumentError
from numflow.graph.node import Node
from numflow.graph.tensor import Tensor
from numflow.runtime import options as run_options
from numflow.runtime import requests
from numflow.runtime.engine import Engine
from numflow.runtime.session import Session

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


@dataclass
class Training:
    """Attributes:
    listener: Passes reported metrics to the hooks.
    ended: The draws of training data that has run out.
    last_feeds: Those of the last monitored step, if there was one.
    rewound: Data positions as that step left them, where they have been rewound since.
    """

    listener: Callable[[dict[str, Any]], None]
    ended: set[Node | None] = field(default_factory=set)
    last_feeds: dict[Tensor, Array] | None = None
    rewound: dict[Tensor, Any] = field(default_factory=dict)
    is_closing: bool = False


class BareSession(Session):
    """Its runs call no hooks."""

    _belongs_to_hooks = True

    def __init__(self, engine: Engine, training: Training) -> None:
        self._engine, self._training = engine, training

    def run(
        self,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        options: RunOptions | None = None,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """As `Session.run`, but a run that only reads always sees the last training draw."""
        engine = self._engine
        if options is not None or run_metadata is not None:
            run_options.check(options, run_metadata)
        request, nodes, values = requests.prepare(engine.graph, fetches, feeds, targets)
        request = request._replace(by_hook=self._belongs_to_hooks)
        with engine.lock:
            engine.catch_up(nodes or request.targets)
            results = engine.run(request, list(values.values()), options, run_metadata)
        return requests.shape_results(fetches, nodes, results)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to the `on_metrics` of each hook."""
        if not isinstance(metrics, Mapping):
            raise InvalidArgumentError(f"report takes a dict of metrics, not {metrics!r}.")
        with self._engine.lock:
            if not self._engine.is_closed:
                self._training.listener(dict(metrics))

    def _replay(self, fetches: Any) -> Any:
        """A run that writes nothing, on the batch and the feeds of the last monitored step."""
        engine, training = self._engine, self._training
        request, nodes, feeds = requests.prepare(engine.graph, fetches, training.last_feeds, ())
        if not nodes:
            return fetches
        with engine.lock:
            engine.catch_up(nodes)
            now = {counter: self.get(counter) for counter in training.rewound}
            try:
                engine.store(training.rewound)
                results = read_apart(engine, request.fetches, feeds)
            finally:
                engine.store(now)
        return requests.shape_results(fetches, nodes, results)

    def _rewinding(self, draw: Tensor) -> None:
        self._training.rewound.setdefault(draw.inputs[0], self.get(draw.inputs[0]))
        self._training.ended.discard(draw)

    def _resumed(self) -> None:
        self._training.ended.clear()
        self._training.last_feeds, self._training.rewound = None, {}


def read_apart(
    engine: Engine, fetches: tuple[Tensor, ...], feeds: dict[Tensor, Array]
) -> list[Any]:
    """The values of `fetches`, from a run that writes nothing and repeats the last draws.

    If `feeds` has only a part of a batch that the fetches need, all of it comes from the dataset.
    """
    while fetches:
        request = Request(engine.graph, fetches, (), tuple(feeds), dry=True)
        if not (partial := {x for batch in engine.survey(request).mixed for x in batch.fed}):
            return engine.run(request, list(feeds.values()))
        feeds = {x: array for x, array in feeds.items() if x not in partial}
    return []


def is_closing(session: Session) -> bool:
    return isinstance(session, BareSession) and session._training.is_closing
