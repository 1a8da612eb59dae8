"""A run's curves, as one image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollout.errors import printable

Rows = Sequence[dict[str, Any]]
_PANELS = {
    "reward": "reward",
    "frac_reward_zero_std": "share of groups with equal rewards",
    "stop_rate": "share of samples that ended by themselves",
    "response_length": "tokens per sample",
    "entropy": "entropy, nats per token",
    "kl": "KL from the reference, nats per sample",
    "teacher_kl": "KL from the teacher, nats per token",
    "grad_norm": "norm of the gradient",
    "clip_fraction": "share of tokens clipped",
    "loss": "loss",
    "value_loss": "value loss",
    "explained_variance": "variance that the values explain",
}
_SHARES = ("frac_reward_zero_std", "stop_rate")
_SIZES = ("response_length", "entropy", "grad_norm", "clip_fraction")  # whose axes start at 0
_COLUMNS, _MOST_CURVES = 3, 10


class _Curve(NamedTuple):
    label: str
    style: str
    points: list[tuple[int, float]]


def save_curves(metrics: Rows, evaluations: Rows, file: Path | IO[bytes]) -> None:
    figure_of(metrics, evaluations).savefig(file, format="png", dpi=100)


def figure_of(metrics: Rows, evaluations: Rows) -> Figure:
    """A panel for each metric that the run has. A legend stands below its panel."""
    panels = [(key, curves) for key in _PANELS if (curves := _curves(key, metrics, evaluations))]
    lines = max(math.ceil(len(panels) / _COLUMNS), 1)
    figure = Figure(figsize=(13, 3.4 * lines), layout="constrained")
    for line, part in enumerate(figure.subfigures(lines, squeeze=False).flat):
        own = panels[line * len(panels) // lines : (line + 1) * len(panels) // lines]
        for column, (key, curves) in enumerate(own, 1):
            axes = part.add_subplot(1, len(own), column, title=_PANELS[key], xlabel="step")
            drawn = [axes.plot(*zip(*x.points, strict=True), x.style)[0] for x in curves]
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if key in _SHARES:
                axes.set_ylim(-0.05, 1.05)
            elif key in _SIZES:
                top = max(y for curve in curves for _, y in curve.points) or 1
                axes.set_ylim(-0.05 * top, 1.05 * top)
            if len(curves) > 1:
                labels = [printable(f"{curve.label:.40}") for curve in curves]
                below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.25), "ncols": 2}
                legend = axes.legend(drawn, labels, frameon=False, fontsize="small", **below)
                for text in legend.get_texts():
                    text.set_parse_math(False)  # a reward's name may hold a $
    return figure


def _curves(key: str, metrics: Rows, evaluations: Rows) -> list[_Curve]:
    """The run's own, and then those of its parts and sets. The reward's panel has each reward."""
    wanted = [("training", ".-", metrics, key), ("held out", "o--", evaluations, key)]
    for label, style, rows in (("{}", ".:", metrics), ("{}, held out", "o:", evaluations)):
        names = dict.fromkeys(name for row in rows for name in row)
        prefixes = [x.removesuffix("/stop_rate") for x in names if x.endswith("/stop_rate")]
        if len(prefixes) > 1:
            wanted += [(label.format(x), style, rows, f"{x}/{key}") for x in prefixes]
    names = dict.fromkeys(name for row in metrics for name in row if name.startswith(f"{key}/"))
    rewards = [x for x in names if x.rpartition("/")[0] not in names]  # not their other numbers
    wanted += [(name, ":", metrics, name) for name in rewards if len(rewards) > 1]
    curves = [
        _Curve(label, style, [(x["step"], x[name]) for x in rows if x.get(name) is not None])
        for label, style, rows, name in wanted
    ]
    return [curve for curve in curves if curve.points][:_MOST_CURVES]
