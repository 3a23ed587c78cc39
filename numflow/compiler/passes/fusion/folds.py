"""Fusion across folds: merges reductions and the groups of maps around them into one kernel.

A fold along the last axes of an array with many rows is a *row fold*. All maps and folds over the
same rows can share a kernel, which then finishes one row before it starts the next. So a softmax
or a layer normalization is one kernel, although this pass knows neither. The same goes for a fold
over the pixels of each image of a batch, where a *row* is one channel of one image.

Any other fold has too few results to keep several threads busy. It takes in only a few cheap maps
that nothing else reads, which spares writing their results and reading them back.

As in `groups.py`, the walk goes backwards and a group joins its earliest user, so no cycle forms.
A second walk merges neighbours that this leaves apart.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from numflow.compiler.kernel import FEW_TERMS, MAX_BUFFERED_TERMS
from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.fusion.groups import Group
from numflow.graph import shapes
from numflow.graph.core import Tensor
from numflow.graph.op import Kind
from numflow.graph.shapes import Shape
from numflow.ops.math import scalars
from numflow.ops.shape import views

MAX_ROW_OPS = 56
_MANY_ROWS = 8
_FEW_ELEMENTS = 2**14  # An array this small gains nothing from threads, however few rows it has.
_LONGEST_ROW = 2**17
_MOST_PIXELS = 4096  # CUDA must be free to cut a longer fold into pieces.
_MOST_PASSED = 16  # The teams that one may move back over. Its results then live for longer.
_CHEAP_PRIMITIVES = 24
_CHEAP_ARRAYS = 2
_MOST_REPEATED_PRIMITIVES = 72  # Enough for one exponential or tanh.


class _Space(NamedTuple):
    """The shape of a fold's input, and the axes that it folds."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def terms(self) -> int | None:
        return shapes.product(self.shape[axis] for axis in self.axes)

    @property
    def is_last(self) -> bool:
        return self.axes[-1] == len(self.shape) - 1

    @property
    def is_rows(self) -> bool:
        rows, terms = shapes.product(self.shape[: self.axes[0]]), self.terms
        if terms == 1:
            return False
        if not self.is_last:
            is_image = self.axes[0] > 0 and self.axes[-1] == len(self.shape) - 2
            return is_image and bool(self.shape[-1]) and FEW_TERMS < (terms or 0) <= _MOST_PIXELS
        if terms is None:
            return len(self.axes) == 1 and (rows is None or rows >= _MANY_ROWS)
        is_shared = rows is None or rows >= _MANY_ROWS or rows * terms <= _FEW_ELEMENTS
        return is_shared and terms <= _LONGEST_ROW

    @property
    def per_row(self) -> list[Shape]:
        """The shapes of a tensor with one element for each row: with axes of size 1, and without.

        With two run-time sizes, a reshape from one form to the other might regroup the rows.
        """
        rows = self.shape[: self.axes[0]]
        if not self.is_last:
            return [(*rows, *[1] * len(self.axes), *self.shape[self.axes[-1] + 1 :])]
        return [(*rows, *[1] * len(self.axes)), rows][: 1 + (rows.count(None) < 2)]

    def sizes_in(self, x: Tensor) -> Shape:
        """The sizes of `x`, broadcast to this space, along the folded axes."""
        shape = (1,) * (len(self.shape) - x.ndim) + x.shape
        return tuple(shape[axis] for axis in self.axes)


def fuse_folds(groups: list[Group], kept: set[Tensor], graph: PrimitiveGraph) -> list[Group]:
    """`groups`, with some merged. `kept` are the tensors that must be stored in any case."""
    if not (spaces := _spaces(groups)):
        return groups
    while True:
        teams = _Merger(groups, spaces, kept, graph).teams()
        # Maps that met for a fold's sake, which then joined another user, are better off apart.
        idle = [team for team in teams if len(team) > 1 and all(g.core is None for g in team)]
        if not idle:
            return [
                _merged(team, readers, kept) for readers in [_readers(groups)] for team in teams
            ]
        for team in idle:
            del spaces[team[0]]


def _is_fusible(group: Group) -> bool:
    """Whether the group is a fold or built-in maps. One that writes a variable works in place."""
    if group.writes or group.core is not None:
        return not group.writes and group.nodes[0].op.kind is Kind.REDUCE
    return all(node.op.rule or node.op is scalars.REQUIRE for node in group.nodes)


def _readers(groups: Iterable[Group]) -> dict[Tensor, list[Group]]:
    readers: dict[Tensor, list[Group]] = collections.defaultdict(list)
    for group in groups:
        for base in group.reads:
            readers[base].append(group)
    return readers


def _spaces(groups: list[Group]) -> dict[Group, _Space]:
    """The space of each fold, and of each group of maps that goes on from a row fold's results."""
    spaces: dict[Group, _Space] = {}
    inherited: dict[Tensor, _Space] = {}
    for group in filter(_is_fusible, groups):
        if group.core is not None:
            spaces[group] = _Space(group.core.inputs[0].shape, group.core.attrs["axes"])
        else:
            for x in sorted(group.reads & inherited.keys(), key=lambda x: x.index):
                if group.nodes[0].shape in (inherited[x].shape, *inherited[x].per_row):
                    spaces[group] = inherited[x]
        if group in spaces and spaces[group].is_rows:
            inherited |= dict.fromkeys(group.stored, spaces[group])
    return spaces


class _Merger:
    """Puts groups into teams. A team has the space of its first member, which runs last."""

    def __init__(
        self,
        groups: list[Group],
        spaces: dict[Group, _Space],
        kept: set[Tensor],
        graph: PrimitiveGraph,
    ) -> None:
        self._groups, self._spaces, self._kept, self._graph = groups, spaces, kept, graph

    def teams(self) -> list[list[Group]]:
        """The teams, in the order that they run."""
        readers, teams = _readers(self._groups), list[list[Group]]()
        number_of: dict[Group, int] = {}
        for group in reversed(self._groups):
            users = {number_of[g] for x in group.stored for g in readers[x] if g is not group}
            if users and self._can_join(group, teams[max(users)], len(users) == 1):
                number_of[group] = max(users)
                teams[max(users)].append(group)
            else:
                number_of[group] = len(teams)
                teams.append([group])
        return self._with_siblings(teams[::-1])

    def _with_siblings(self, teams: list[list[Group]]) -> list[list[Group]]:
        """Moves a team back into an earlier one whose rows it reads, if nothing must come between.

        That joins a loss, which has an earlier user of its own, with its gradient.
        """
        done: list[list[Group]] = []
        for team in teams:
            done.append(team)
            if (space := self._spaces.get(team[0])) is None or not space.is_rows:
                continue
            for at in reversed(range(max(len(done) - _MOST_PASSED, 0), len(done) - 1)):
                earlier, between = done[at], done[at + 1 : -1]
                if self._spaces.get(earlier[0]) == space and _are_related(earlier, team, space):
                    later = [earlier]
                    for other in between:
                        later += [other] * any(_feeds(x, other) for x in later)
                    joins = (self._can_join(g, team + earlier[:i]) for i, g in enumerate(earlier))
                    if not any(_feeds(x, team) for x in later[1:]) and all(joins):
                        sooner = [other for other in between if other not in later]
                        done[at:] = *sooner, team + earlier, *later[1:]
                    break
        return done

    def _can_join(self, group: Group, team: list[Group], is_only_user: bool = False) -> bool:
        space = self._spaces.get(team[0])
        if space is None or group.when is not team[0].when or not _is_fusible(group):
            return False
        nodes, own = [node for member in team for node in member.nodes], self._spaces.get(group)
        has_terms = group.core is None and group.nodes[0].shape == space.shape
        if space.is_rows:
            is_wanted = len(nodes) + len(group.nodes) <= MAX_ROW_OPS and (has_terms or own == space)
            is_wanted = is_wanted and _is_light(nodes + group.nodes, space)
        else:
            is_private = is_only_user and self._kept.isdisjoint(group.stored)
            is_wanted = has_terms and is_private and self._is_cheap(nodes + group.nodes, space)
        return (
            is_wanted
            and all(
                self._is_even(x, space)
                for node in _with_terms(nodes + group.nodes, space)
                for x in node.inputs
            )
            and all(
                self._is_aligned(x, node, space)
                for node in nodes
                for x in node.inputs
                if self._graph.layouts[x].base in group.stored
            )
            and _have_equal_terms(group.nodes, nodes, space)
        )

    def _is_cheap(self, nodes: list[Tensor], space: _Space) -> bool:
        maps = nodes[1:]
        if any(node.op is scalars.REQUIRE for node in maps):
            return False
        read = {x for node in maps for x in node.inputs}.difference(maps)
        return (
            sum(map(_primitives, maps)) <= _CHEAP_PRIMITIVES
            and sum(x.shape == space.shape for x in read) <= _CHEAP_ARRAYS
            and all(map(self._graph.is_dense, read))
        )

    def _is_even(self, x: Tensor, space: _Space) -> bool:
        """Whether one stride leads from each of the terms of `x` to the next."""
        own, full = space.sizes_in(x), tuple(space.shape[axis] for axis in space.axes)
        is_one_axis = len(full) - full.count(1) < 2
        return is_one_axis or set(own) == {1} or (own == full and self._graph.is_dense(x))

    def _is_aligned(self, x: Tensor, reader: Tensor, space: _Space) -> bool:
        """Whether, through `x`, each row of `reader` reads only that same row of the base."""
        if x.ndim != reader.ndim:
            return False
        while x.op.kind is Kind.VIEW:
            parent = x.inputs[0]
            if x.op is views.RESHAPE:
                is_kept = len(space.per_row) == 2 and {x.shape, parent.shape} <= {*space.per_row}
            else:
                is_whole = x.shape == space.shape and parent.ndim == x.ndim
                is_kept = x.op is views.BROADCAST_TO and is_whole
            if not is_kept:
                return False
            x = parent
        return True


def _primitives(node: Tensor) -> float:
    """The length of a map's routine. It counts as endless if it has a loop or a power."""
    if node.op.rule is None:
        return 0
    steps = scalars.routine(node.op, *(x.dtype for x in node.inputs), **node.attrs).steps
    return math.inf if any(step.primitive in ("loop", "pow") for step in steps) else len(steps)


def _is_light(nodes: list[Tensor], space: _Space) -> bool:
    """Whether the maps among `nodes` cost little enough to share a kernel over these rows.

    Without buffers, each loop computes its terms again. And rows of a run-time length may be so
    short that most of each vector is wasted.
    """
    if space.is_last and space.terms is not None and space.terms <= MAX_BUFFERED_TERMS:
        return True
    lengths = map(_primitives, set(_with_terms(nodes, space)))
    return sum(n for n in lengths if n > _CHEAP_PRIMITIVES) <= _MOST_REPEATED_PRIMITIVES


def _feeds(first: list[Group], second: list[Group]) -> bool:
    """Whether the team `second` reads a result of the team `first`."""
    return any(not b.reads.isdisjoint(a.stored) for a in first for b in second)


def _are_related(first: list[Group], second: list[Group], space: _Space) -> bool:
    """Whether the team `second` reads a result of `first`, or the same images."""
    ours, theirs = ({x for group in team for x in group.reads} for team in (first, second))
    shares_images = not space.is_last and any(x.shape == space.shape for x in ours & theirs)
    return shares_images or _feeds(first, second)


def _with_terms(nodes: list[Tensor], space: _Space) -> list[Tensor]:
    """Those of `nodes` that work on each term."""
    return [x for x in nodes if x.shape == space.shape or x.op.kind is Kind.REDUCE]


def _have_equal_terms(first: list[Tensor], second: list[Tensor], space: _Space) -> bool:
    """Whether two lists of nodes are sure to have rows of one length.

    Two sizes that are known only at run time are equal if a map or a fold links them.
    """

    def linked(nodes: list[Tensor]) -> set[Tensor]:
        found = {x for node in _with_terms(nodes, space) for x in (node, *node.inputs)}
        found |= {x for node in found if node.op.kind is Kind.MAP for x in node.inputs}
        return {x for x in found if x.shape[-1:] == (None,) and x.ndim == len(space.shape)}

    if space.terms is not None or not space.is_rows:
        return True
    ours, theirs = linked(first), linked(second)
    return not (ours and theirs) or not ours.isdisjoint(theirs)


def _merged(team: list[Group], readers: dict[Tensor, list[Group]], kept: set[Tensor]) -> Group:
    """One group for `team`, which stores only what others need. Its core is the last fold."""
    if len(team) == 1:
        return team[0]
    core = next(group.core for group in team if group.core is not None)
    stored = (x for group in reversed(team) for x in group.stored)
    needed = (x for x in stored if x in kept or any(g not in team for g in readers[x]))
    nodes = dict.fromkeys(node for group in reversed(team) for node in reversed(group.nodes))
    return Group([*nodes][::-1], team[0].when, core, dict.fromkeys(needed))
