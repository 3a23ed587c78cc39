"""`numflow train`."""

from __future__ import annotations

import math
import time
from typing import Any

from rich.progress import MofNCompleteColumn, Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numflow as nf

_LOSS_LINES = 10


class _ProgressBar(nf.hooks.TriggeredHook):
    def __init__(self, progress: Progress, steps: int) -> None:
        super().__init__(nf.hooks.TimeHookTrigger(0.05))
        self._progress = progress
        self._task = progress.add_task("compiling", total=steps)

    def on_trigger(self, step: int, elapsed: Any, run_result: Any, session: nf.Session) -> None:
        self._progress.update(self._task, completed=step, description="training")


class _LossLines(nf.hooks.TriggeredHook):
    def __init__(self, progress: Progress, loss: nf.Tensor, every: int) -> None:
        super().__init__(nf.hooks.StepHookTrigger(every))
        self._console, self.fetches = progress.console, loss

    def on_trigger(self, step: int, elapsed: Any, run_result: Any, session: nf.Session) -> None:
        if not math.isfinite(run_result.values):
            raise nf.errors.NonFiniteError(
                f"the loss is {run_result.values} at step {step}; try a lower --learning-rate."
            )
        self._console.print(f"step {step:>6}  loss {run_result.values:.4f}", highlight=False)


def train_digits(
    epochs: int, batch_size: int, learning_rate: float, seed: int, threads: int | None, device: str
) -> None:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    data = nf.data.Dataset((train_images, train_labels)).shuffle().repeat(epochs).batch(batch_size)
    steps = epochs * data.steps_per_epoch

    with nf.Graph(seed=seed) as graph:
        x, y = data.next()
        model = nf.nn.Sequential(nf.nn.Dense(128), nf.nn.relu, nf.nn.Dropout(0.2), nf.nn.Dense(10))
        loss = nf.mean(nf.nn.softmax_cross_entropy(model(x, training=True), y), name="loss")
        train = nf.optimizers.Adam(learning_rate).minimize(loss)
        logits = model(x, training=False)

    nf.Session(
        nf.Graph(), device=device
    ).close()  # A missing GPU is one line, with no bar before it.
    print(f"Training a 64-128-10 network on {len(train_images)} handwritten digits.", flush=True)
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn())
    hooks = [_LossLines(progress, loss, -(-steps // _LOSS_LINES)), _ProgressBar(progress, steps)]
    start = time.perf_counter()
    with progress, nf.MonitoredSession(graph, hooks, device=device, threads=threads) as session:
        session.loop(train)
        right = session.run(logits, {x: test_images}).argmax(1) == test_labels
    print(f"{steps} steps in {time.perf_counter() - start:.2f} s, with any compiling.")
    print(f"Held-out accuracy: {right.mean():.2%} ({right.sum()} of {right.size})")
