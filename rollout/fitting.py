"""``fit``: the training recipes, called from a script or a notebook."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn


@dataclass(frozen=True, repr=False, kw_only=True)
class Run:
    """A training run that has ended."""

    metrics: list[dict[str, Any]]  # one row per step, as in metrics.jsonl
    evaluations: list[dict[str, Any]]  # as in eval.jsonl
    policy: nn.Module  # the model that was trained, inside any wrapper that lora.rank added
    output_dir: Path
    best_checkpoint: Path | None  # with keep_best

    def __repr__(self) -> str:
        return f"Run({len(self.metrics)} steps, in {self.output_dir})"


def fit(recipe: str, config: str | Path | None = None, **keys: Any) -> Run:
    """Run a training recipe in this process. A model that is passed in is trained in place.

    Args:
        recipe: ``"grpo"`` or ``"ppo"``.
        config: A bundled config's name, or a YAML file.
        keys: Config keys, which override those of ``config``. A section is a dict. An object may
            stand where a config names a component, and a list of dicts or a ``datasets.Dataset``
            where it names a file.
    """
    # The recipes' imports are slow, and the engine needs none of them.
    return import_module("rollout.config.fit").fit(recipe, config, keys)
