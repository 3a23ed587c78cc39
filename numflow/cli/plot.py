"""Plotting a run's loss and accuracy by epoch."""

from __future__ import annotations

import io

from matplotlib.figure import Figure


def curves(
    points: list[dict[str, float]], steps_per_epoch: int, kept: float, baseline: dict[str, float]
) -> bytes:
    """Draws a PNG with a panel for each metric in `baseline`. `kept` is the saved model's step."""
    figure = Figure((5.5 * len(baseline), 3.8), dpi=110, layout="constrained")
    epochs = [point["step"] / steps_per_epoch for point in points]
    marker = "." if len(points) <= 50 else ""
    for i, (metric, trivial) in enumerate(baseline.items()):
        axes = figure.add_subplot(1, len(baseline), i + 1)
        axes.plot(epochs, [point[metric] for point in points], marker=marker, label="held out")
        if metric == "val_loss":
            axes.plot(epochs, [p["train_loss"] for p in points], marker=marker, label="training")
        axes.axhline(trivial, color="grey", linestyle="--", label="baseline")
        axes.axvline(kept / steps_per_epoch, color="green", linestyle=":", label="saved model")
        axes.set(title=metric.removeprefix("val_"), xlabel="epoch")
        axes.grid(alpha=0.3)
        axes.legend(loc="best")  # Left to the default, a busy machine gets a warning.
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
