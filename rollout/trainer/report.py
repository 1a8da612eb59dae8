"""A run's report: one HTML file with no script, that loads nothing."""

import base64
import io
import json
import re
from collections.abc import Iterable
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from rollout.errors import printable
from rollout.trainer import diagnosis
from rollout.trainer.folder import EVALUATIONS, IMAGES, METRICS, SAMPLES, read_rows
from rollout.trainer.plot import save_curves

Row = dict[str, Any]
# A sample's other entries are listed under it.
_WITH_A_PLACE = (
    "version", "step", "group", "part", "data_source", "where", "row", "prompt", "answer", "images",
    "completion", "reasoning", "calls", "reward", "advantage", "tokens", "finish_reason", "error",
)  # fmt: skip
_IN_THE_TABLE = ("reward", "stop_rate", "response_length", "entropy", "kl", "grad_norm", "lr")


def report(folder: Path, config: str) -> str:
    """``config`` is the run's, as text without secrets."""
    metrics, evaluations = read_rows(folder / METRICS), read_rows(folder / EVALUATIONS)
    save_curves(metrics, evaluations, curves := io.BytesIO())
    found: dict[str, str] = {}
    for end in range(1, len(metrics) + 1):
        for kind, text in diagnosis.findings(metrics[max(end - diagnosis.STEPS_READ, 0) : end]):
            found.setdefault(kind, text)
    by_step = groupby(read_rows(folder / SAMPLES), key=lambda sample: sample["step"])
    sections = [(f"Step {step}", _groups(samples)) for step, samples in by_step]
    sections += [(f"Held out, at step {x['step']}", _groups(x["samples"])) for x in evaluations]

    def image(path: Any) -> str | None:
        """Only the run's own copies, whatever path a row names."""
        file = folder / IMAGES / Path(str(path)).name
        return _data_url("jpeg", file.read_bytes()) if file.is_file() else None

    pages = Environment(autoescape=True, undefined=StrictUndefined, finalize=_as_text)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return pages.from_string(template).render(
        name=folder.resolve().name,
        config=config,
        metrics=metrics,
        columns=[key for key in _IN_THE_TABLE if any(x.get(key) is not None for x in metrics)],
        findings=list(found.values()),
        without_signal=sum(map(diagnosis.has_no_signal, metrics)),
        curves=_data_url("png", curves.getvalue()),
        evaluations=[(row["step"], _scores(row)) for row in evaluations],
        sections=sections,
        image=image,
        others=lambda x: {k: x[k] for k in x if k not in _WITH_A_PLACE and x[k] is not None},
    )


def _groups(samples: Iterable[Row]) -> list[list[Row]]:
    """An earlier release did not number them."""
    groups = groupby(
        samples, key=lambda x: (x.get("part"), x.get("group"), x.get("where") or x["prompt"])
    )
    return [list(group) for _, group in groups]


def _scores(evaluation: Row) -> Row:
    is_score = re.compile(r"(^|/)(pass@|teacher_kl)[^/]*$|reward$").search
    given = {name: x for name, x in evaluation.items() if x is not None and "lowest/" not in name}
    return {name: x for name, x in given.items() if is_score(name)}


def _as_text(value: Any) -> str:
    """What the template shows for a value. Jinja then escapes it."""
    if isinstance(value, Markup):  # a macro's output
        return value
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict | list):
        value = json.dumps(value, indent=2, ensure_ascii=False)
    return "none" if value is None else printable(str(value))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
