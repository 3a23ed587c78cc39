"""Labels the nodes of a graph from a few known labels, with a convolution and edge attention."""

import numpy as np
import scipy.sparse

import numflow as nf

NODES, CLASSES, EDGES, LABELLED, HEADS, WIDTH = 3000, 5, 18_000, 300, 4, 8

# A node's features say little about its class, but two thirds of its links stay within the class.
rng = np.random.default_rng(0)
labels = np.arange(NODES) % CLASSES
features = (np.eye(CLASSES, 16)[labels] + rng.standard_normal((NODES, 16))).astype("float32")
starts, ends = rng.integers(NODES, size=(2, EDGES))
ends = np.where(rng.random(EDGES) < 0.6, ends - ends % CLASSES + labels[starts], ends)
links = scipy.sparse.coo_array((np.ones(EDGES), (starts, ends)), (NODES, NODES))
adjacency = (links + links.T + scipy.sparse.eye_array(NODES)).tocoo()
targets, sources = adjacency.row, adjacency.col
neighbour_mean = adjacency / adjacency.sum(1)[:, None]


def attend(x):
    """Each node takes a weighted mean of its neighbours, with weights from a softmax over edges."""
    messages = nf.nn.Dense(HEADS * WIDTH)(x).reshape(NODES, HEADS, WIDTH)
    scores = nf.tanh(nf.nn.Dense(HEADS)(x)[sources] + nf.nn.Dense(HEADS)(x)[targets])
    weights = nf.exp(scores - nf.stop_gradient(nf.segment_max(scores, targets, NODES))[targets])
    weights /= nf.segment_sum(weights, targets, NODES)[targets]
    return nf.segment_sum(weights[..., None] * messages[sources], targets, NODES).reshape(NODES, -1)


def graph_network(x):
    hidden = nf.nn.relu(nf.sparse_matmul(neighbour_mean, nf.nn.Dense(32)(x)))
    return nf.nn.Dense(CLASSES)(attend(hidden))


for title, model in ("Features alone", nf.nn.Dense(CLASSES)), ("Graph network", graph_network):
    with nf.Graph(seed=0) as graph:
        logits = model(nf.constant(features))
        loss = nf.mean(nf.nn.softmax_cross_entropy(logits[:LABELLED], labels[:LABELLED]))
        train = nf.optimizers.AdamW(1e-2, weight_decay=1.0).minimize(loss)
        accuracy = nf.mean(logits[LABELLED:].argmax(1) == labels[LABELLED:])
    with nf.Session(graph) as session:
        session.loop(train, 100)
        print(f"{title}: {session.run(accuracy):.1%} of the unlabelled nodes")
