"""`SyncReplicas`, which makes one update from the gradients of several worker threads."""

from __future__ import annotations

from numflow._arguments import integer, real
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.resources import Resources
from numflow.errors import InvalidArgumentError
from numflow.graph.build import error_context
from numflow.graph.core import Tensor, Variable
from numflow.graph.dtypes import BOOL
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.optimizers.contribution import (
    Contribution,
    StepSpec,
    placeholder_like,
    tensors_in,
    tensors_of,
)
from numflow.optimizers.remote_update import remote_update
from numflow.optimizers.update_rule import Rule
from numflow.optimizers.variants import Variant
from numflow.optimizers.wrapper import Wrapper, for_sending
from numflow.runtime.host import containers, host_ops, replicas


class SyncReplicas(Wrapper):
    """Gives `optimizer` the weighted mean of the first `replicas_to_aggregate` workers' gradients.

    Each of `total_replicas` workers runs a session of its own, on a thread of its own. A run gives
    its gradients, waits for the update, and takes the new variables. A worker that is too late has
    all of its gradients dropped, and catches up. For several batches from each worker in one
    update, wrap this optimizer in `Accumulate`.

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
        if not isinstance(optimizer, Rule):
            raise InvalidArgumentError(
                f"SyncReplicas needs an update rule, such as Adam, not {optimizer!r}. To "
                "accumulate too, write Accumulate(SyncReplicas(rule, ...), every)."
            )
        super().__init__(optimizer, weight, "sync_replicas")
        self._total_replicas = integer("total_replicas", total_replicas, 1)
        self._replicas_to_aggregate = integer(
            "replicas_to_aggregate", replicas_to_aggregate, 1, self._total_replicas
        )
        self._timeout = None if timeout is None else real("timeout", timeout)
        containers.check_names(container, shared_name)
        self._container, self._shared_name = container, shared_name
        self._variables: list[Variable] = []  # In the order in which the group takes gradients.
        self._settings: list[Tensor] = []  # What the update is fed besides the gradients.

    def _apply(self, spec: StepSpec) -> Variant:
        terms = self._weighted_terms(spec, self._replicas_to_aggregate)
        return self._submit(Contribution(for_sending(terms)), spec)

    def _fixed_by(self) -> str | None:
        return "all workers of a SyncReplicas must train the same variables"

    def _submit(self, contribution: Contribution, spec: StepSpec) -> Variant:
        """The ops that hand `contribution` to the group of workers, and wait for the update."""
        graph = contribution.terms[0].weight.graph
        path = self._path_in(graph)
        if not self._variables:
            self._declare(contribution, spec, path)
        elif not contribution.is_remainder:
            complaint = "can be applied only once; make another for another loss"
            raise InvalidArgumentError(error_context("SyncReplicas", path)(complaint))
        is_due = contribution.is_due
        is_due = sources.scalar(True, BOOL, graph) if is_due is None else is_due
        terms = [{w: gradient for gradient, w in term.pairs} for term in contribution.terms]
        gradients = (x for term in terms for w in self._variables for x in tensors_of(term[w]))
        inputs = [
            is_due,
            contribution.weights(),
            contribution.losses(),
            *gradients,
            *self._settings,
        ]
        attrs = {"sets_step": spec.advance_step, "timeout": self._timeout}
        sync = host_ops.build(replicas.SYNC, graph, path, inputs, **attrs)  # type: ignore[arg-type]
        return Variant([*contribution.effects, sync], remote_update(self, path, contribution, spec))

    def _declare(self, contribution: Contribution, spec: StepSpec, path: str) -> None:
        """Builds the update that the group makes of its means, and declares the group."""
        means = [(placeholder_like(g, w), w) for g, w in contribution.terms[0].pairs]
        graph, fed_means = means[0][1].graph, dict.fromkeys(tensors_in(means))
        effects = self._update_rule._update_ops(means, spec, None)
        fed = (x for x in ancestors([spec.rate, *effects]) if x.op is sources.PLACEHOLDER)
        settings = [x for x in fed if isinstance(x, Tensor) and x not in fed_means]
        update = Request(graph, (spec.rate,), tuple(effects), (*fed_means, *settings))
        written = tuple(Pruned(update).writes)
        # Each worker has its own window, and its own step unless the update advances that.
        own = {graph.global_step, *contribution.own_variables()}
        used = set(ancestors([*contribution.tensors, *effects])) - own
        shared = tuple(dict.fromkeys([*written, *(v for v in graph.variables if v in used)]))
        key = self._container, self._shared_name or path
        sizes = self._replicas_to_aggregate, self._total_replicas
        replica = replicas.Replica(*key, *sizes, update, len(fed_means), written, shared)
        Resources.of(graph).declare(path, replica)
        self._variables, self._settings = [w for _, w in means], settings
