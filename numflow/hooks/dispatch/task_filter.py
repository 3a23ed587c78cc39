"""Keeps one task's tensors out of another task's runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from numflow.graph.core import Tensor
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.run import SessionRunArgs, SessionRunContext
from numflow.hooks.support.task_scope import TaskScope
from numflow.hooks.triggered import TriggeredHook
from numflow.runtime import requests


def own_fetches(
    hooks: list[HookAdapter], context: SessionRunContext, scope: TaskScope, feeds: Iterable[Tensor]
) -> list[HookAdapter]:
    """Copies of `hooks` for one run, which fetch only what belongs to the run's task.

    Every `before_session_run` is called first, because what can be computed depends on what any of
    the hooks feeds.
    """
    context._has_other_tasks = True
    answers = [hook.call("before_session_run", context) for hook in hooks]
    given = (x.feeds for x in answers if isinstance(getattr(x, "feeds", None), Mapping))
    found = (requests.find(scope.graph, key) for each in given for key in each)
    fed = frozenset([*feeds, *(x for x in found if isinstance(x, Tensor))])
    filtered = []
    for adapter, args in zip(hooks, answers, strict=True):
        hook = adapter.hook
        asked = args.fetches if isinstance(args, SessionRunArgs) else None
        if isinstance(hook, TriggeredHook) and asked is not None and asked is hook.fetches:
            own = hook._fetches_in_scope(scope, fed)
            context._skipped_hooks += (id(hook),) if own is None else ()
            filtered.append(adapter.answering(dataclasses.replace(args, fetches=own)))
        else:
            filtered.append(adapter.answering(args))
    return filtered
