"""A model's summary, and a graph's lists of layers and weights."""

from xml.etree import ElementTree

import numflow as nf
from numflow import nn


def cells(layer):
    return [line.split() for line in layer.summary().splitlines()[1:]]


def test_a_summary_has_each_layer_once_with_its_first_output(graph):
    shared = nn.Dense(4)
    model = nn.Sequential(shared, nn.relu, nn.Sequential(shared, nn.BatchNorm()), nn.Dense(300))
    assert [row[-4:] for row in cells(model)[:-1]] == [["not", "called", "0", "0"]] * 5
    model(nf.placeholder("float32", [None, 4]), training=True)
    model(nf.placeholder("float32", [7, 4]), training=False)
    shared.trainable = False
    assert repr(model) == repr(model.summary()) == str(model)
    assert repr(model).splitlines() == [
        "Layer               Class       Output              Parameters  Trainable",
        "sequential          Sequential  float32[None, 300]       1,536      1,508",
        "  dense             Dense       float32[None, 4]            20          0",
        "  sequential        Sequential  float32[None, 4]            36          8",
        "    dense (shared)  Dense       float32[None, 4]            20          0",
        "    batch_norm      BatchNorm   float32[None, 4]            16          8",
        "  dense_1           Dense       float32[None, 300]       1,500      1,500",
        "1,536 parameters in 6,144 bytes",
    ]


def test_a_users_layer_keeps_its_own_attributes_and_may_hold_itself(graph):
    class Own(nn.Layer):
        def __init__(self):
            assert repr(self).startswith("<")
            super().__init__()
            self.path, self.summary, self.parts = "data.csv", 3, {"me": [self], "x": nn.Dense(1)}

        def call(self, x):
            return {"a": nn.Dropout(0.5)(x, training=False), "b": (x > 0, "text")}

    layer = Own()
    layer(nf.zeros([2]))
    rows = [line.split()[:4] for line in repr(layer).splitlines()[1:-1]]
    assert rows[0] == ["own", "Own", "float32[2],", "bool[2]"]
    assert ([row[1] for row in rows[1:]], layer.path) == (["Dropout", "Dense"], "data.csv")


def test_names_stay_text():
    name = "<img src=x onerror='a'>&"
    model = nn.Sequential(nn.Dense(1, name=name), nn.Dense(1, name="a\n\x1b[2J"))
    for shown in model, model.summary():
        page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
        names = [row[0].text.strip() for row in page.iter("tr")]
        assert names == ["Layer", "sequential", name, r"'a\n\x1b[2J'"]
    assert all(map(str.isprintable, repr(model).split("\n")))
    assert len(cells(model)) == 4


def test_a_graph_lists_its_layers_and_the_models_variables(graph):
    class Counts(nf.hooks.Hook):
        def begin(self):
            nf.Variable(0, "count")

    model, own = nn.Sequential(nn.Dense(2), nn.BatchNorm()), nf.Variable(1.0)
    loss = own * nf.mean(model(nf.ones([3, 2]), training=True))
    model(nf.ones([1, 2]), training=False)
    nf.optimizers.Adam(0.1).minimize(loss)
    nn.metrics.Mean(loss)
    nf.MonitoredSession(graph, [Counts()]).close()
    assert [id(x) for x in graph.layers] == [id(x) for x in (model, *model.layers)]
    assert graph.layers[2].path == "sequential/batch_norm"
    assert [v.name for v in graph.model_variables] == [v.name for v in (own, *model.variables)]
