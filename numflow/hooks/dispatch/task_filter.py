"""Keeping one task's tensors out of another task's runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch.adapter import Registered
from numflow.hooks.dispatch.updates import Updates
from numflow.hooks.run import SessionRunArgs, SessionRunContext
from numflow.hooks.triggered import TriggeredHook
from numflow.runtime import requests


def own_fetches(
    hooks: list[Registered], context: SessionRunContext, updates: Updates, feeds: Iterable[Tensor]
) -> list[Registered]:
    """`hooks`, or stand-ins for them that fetch only what belongs to this run.

    All hooks are asked first, because what can be computed depends on what any of them feeds.
    """
    context._has_other_tasks = True
    answers = [hook.call("before_session_run", context) for hook in hooks]
    given = (x.feeds for x in answers if isinstance(getattr(x, "feeds", None), Mapping))
    found = (requests.find(updates.graph, key) for each in given for key in each)
    fed = frozenset([*feeds, *(x for x in found if isinstance(x, Tensor))])
    stand_ins = []
    for registered, args in zip(hooks, answers, strict=True):
        hook = registered.hook
        asked = args.fetches if isinstance(args, SessionRunArgs) else None
        if isinstance(hook, TriggeredHook) and asked is not None and asked is hook.fetches:
            own = hook._fetches_for(updates, fed)
            context._passed_over += (id(hook),) if own is None else ()
            stand_ins.append(registered.answering(dataclasses.replace(args, fetches=own)))
        else:
            stand_ins.append(registered.answering(args))
    return stand_ins
