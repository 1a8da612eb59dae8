"""A run's curves, as one image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Rows = Sequence[dict[str, Any]]
_PANELS = {
    "reward": "reward",
    "kl": "KL from the reference, nats per sample",
    "entropy": "entropy, nats per token",
    "response_length": "tokens per sample",
    "clip_fraction": "share of tokens clipped",
    "loss": "loss",
}


def save_curves(metrics: Rows, evaluations: Rows, path: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    keys = dict.fromkeys(key for row in metrics for key in row if key.startswith("reward/"))
    names = [key for key in keys if key.rpartition("/")[0] not in keys]  # no reward's other numbers
    panels = dict(_PANELS)
    if any("teacher_kl" in row for row in metrics):
        del panels["clip_fraction"]
        panels["teacher_kl"] = "KL from the teacher, nats per token"
    for axes, (key, title) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        curves = [("training", metrics, key, ".-"), ("held out", evaluations, key, "o--")]
        if key == "reward" and len(names) > 1:
            curves += [(name, metrics, name, ":") for name in names]
        for label, rows, column, style in curves:
            if points := [(x["step"], x[column]) for x in rows if x.get(column) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_visible(bool(axes.lines))
        if len(axes.lines) > 1:
            for text in axes.legend().get_texts():
                text.set_parse_math(False)  # a reward's name may hold a $
    figure.savefig(path, dpi=100)
