"""The records that features keep about a graph."""

import gc
import weakref

import numflow as nf
from numflow.declarations.resources import Resources
from numflow.graph.core import contents
from numflow.graph.declarations import Declarations


class Notes(Declarations):
    pass


class MoreNotes(Notes):
    pass


def test_each_graph_has_one_record_of_each_class():
    first, second = nf.Graph(), nf.Graph()
    assert Notes.of(first) is Notes.of(first)
    assert Notes.of(first).graph is first
    assert Notes.of(second) is not Notes.of(first)
    assert type(MoreNotes.of(first)) is MoreNotes


def test_a_record_lives_as_long_as_its_graph():
    graph = nf.Graph()
    record = weakref.ref(Notes.of(graph))
    gc.collect()
    assert record() is not None
    del graph
    gc.collect()
    assert record() is None


def test_the_revision_changes_only_for_what_sessions_must_catch_up_with(graph):
    def changes(action):
        before = contents(graph).revision
        action()
        return contents(graph).revision != before

    assert changes(lambda: nf.Variable(1.0))
    assert changes(lambda: Resources.of(graph).declare("queue", object()))
    assert not changes(lambda: nf.constant(1.0) + 1)
    assert not changes(lambda: Notes.of(graph))
