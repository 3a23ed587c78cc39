"""One update from the gradients of several workers."""

from __future__ import annotations

import numflow as nf
from numflow._arguments import integer, real
from numflow.compiler.passes.lower import Pruned, Request
from numflow.errors import InvalidArgumentError
from numflow.graph.build import blaming
from numflow.graph.node import Node, ancestors
from numflow.graph.tensor import Tensor
from numflow.ops.sources import PLACEHOLDER
from numflow.optimizers.optimizer import Gradient, Pairs, tensors_of
from numflow.optimizers.rules import Rule
from numflow.optimizers.wrapper import Term, Wrapper
from numflow.runtime import containers, host_ops, replicas


class SyncReplicas(Wrapper):
    """Gives `optimizer` the weighted mean of the first `replicas_to_aggregate` workers' gradients.

    Each of `total_replicas` workers runs a session of its own, on a thread of its own. A run gives
    its gradients, waits for the update, and takes the new variables. A worker that is too late has
    all of its gradients dropped, and catches up.

    Args:
        weight: As for `Accumulate`: by default what the loss is a mean over.
        timeout: The longest wait for an update, in seconds, or `None`.
        container, shared_name: Open sessions that agree on these train together.
    """

    def __init__(
        self,
        optimizer: Rule,
        replicas_to_aggregate: int,
        total_replicas: int,
        *,
        weight: Tensor | float | None = None,
        timeout: float | None = 60.0,
        container: str = "",
        shared_name: str | None = None,
    ) -> None:
        super().__init__(optimizer, weight, "sync_replicas")
        self._total = integer("total_replicas", total_replicas, 1)
        self._needed = integer("replicas_to_aggregate", replicas_to_aggregate, 1, self._total)
        self._timeout = None if timeout is None else real("timeout", timeout)
        containers.check_names(container, shared_name)
        self._container, self._shared_name = container, shared_name

    def _apply(self, pairs: Pairs, advance_step: bool) -> list[Node]:
        gradients, graph = [x for g, _ in pairs for x in tensors_of(g)], pairs[0][1].graph
        path = self._join(graph)
        if self._applied:
            complaint = "can be applied only once; make another for another loss"
            raise InvalidArgumentError(blaming("SyncReplicas", path)(complaint))
        means = [(placeholder_like(g, w), w) for g, w in pairs]
        effects = self._optimizer._apply(means, advance_step)
        own = dict.fromkeys(x for mean, _ in means for x in tensors_of(mean))
        fed = (x for x in ancestors(effects) if isinstance(x, Tensor) and x.op is PLACEHOLDER)
        settings = [x for x in fed if x not in own]  # Such as a fed learning rate.
        update = Request(graph, (), tuple(effects), (*own, *settings))
        used, written = set(ancestors([*gradients, *effects])), tuple(Pruned(update).writes)
        # A step that the update leaves alone is each worker's own.
        shared = [v for v in graph.variables if v in used and v is not graph.global_step]
        graph._resources[path] = replicas.Replica(
            self._container,
            self._shared_name or path,
            self._needed,
            self._total,
            update,
            len(own),
            written,
            tuple(dict.fromkeys([*written, *shared])),
        )
        graph._revision += 1
        terms = self._terms(pairs, self._needed)
        inputs = [weights_of(terms), *(x for term in terms for x in term.tensors), *settings]
        attrs = {"trains": True, "sets_step": advance_step, "timeout": self._timeout}
        return [host_ops.build(replicas.SYNC, graph, path, inputs, **attrs)]  # type: ignore[arg-type]


def weights_of(terms: list[Term]) -> Tensor:
    """The terms' weights, as one vector."""
    return nf.concatenate([term.weight for term in terms], axis=None)


def placeholder_like(gradient: Gradient, w: Tensor) -> Gradient:
    if isinstance(gradient, Tensor):
        return nf.placeholder(w.dtype, w.shape)
    indices, rows = nf.placeholder("int64", [None]), nf.placeholder(w.dtype, (None, *w.shape[1:]))
    return gradient._replace(indices=indices, values=rows)
