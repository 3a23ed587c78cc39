"""Trains a classifier on scikit-learn's handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numflow as nf

images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(
    images / 16, labels, test_size=0.2, stratify=labels, random_state=0
)

with nf.Graph(seed=0) as graph:
    x, y = nf.data.Dataset((train_images, train_labels)).shuffle().repeat().batch(32).next()
    model = nf.nn.Sequential(nf.nn.Dense(128), nf.nn.relu, nf.nn.Dropout(0.2), nf.nn.Dense(10))
    loss = nf.mean(nf.nn.softmax_cross_entropy(model(x, training=True), y))
    train = nf.optimizers.Adam(1e-3).minimize(loss)
    logits = model(x, training=False)

logger = nf.hooks.TensorLogger({"loss": loss}, nf.hooks.StepHookTrigger(500))
with nf.MonitoredSession(graph, hooks=[logger, nf.hooks.StopAtStep(4500)]) as session:
    session.loop(train)
    predicted = session.run(logits, {x: test_images}).argmax(1)

print(f"Held-out accuracy: {(predicted == test_labels).mean():.2%}")
