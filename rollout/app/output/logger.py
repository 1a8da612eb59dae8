"""The config's metric logger, which also takes tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune.training.metric_logging import DiskLogger, StdoutLogger, WandBLogger

from rollout import components
from rollout.app.config.saved import as_literal
from rollout.app.config.trees import Tree
from rollout.errors import printable


class Logger:
    def __init__(self, node: components.Node | None, folder: Path, config: Tree) -> None:
        node = node or {components.COMPONENT: "torchtune.training.metric_logging.DiskLogger"}
        log_dir = str(folder.absolute() / "logs")  # wandb writes from another process
        self._inner: Any = components.build("metric_logger", node, log_dir=log_dir)
        self._is_text = isinstance(self._inner, DiskLogger | StdoutLogger)
        if not self._is_text:  # those two would only save the config a second time
            self._inner.log_config(as_literal(config))

    def log(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._inner.log_dict({printable(k): v for k, v in metrics.items() if v is not None}, step)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
        """Log rows of text where the logger can. TensorBoard's, Comet's and MLflow's cannot."""
        if rows and isinstance(self._inner, WandBLogger):
            import wandb

            table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            self._inner.log_dict({name: table}, step)
        elif self._is_text:
            for row in rows:  # repr keeps each on one line, with no control codes
                self._inner.log_dict({f"{name}/{k}": repr(v) for k, v in row.items()}, step)

    def close(self) -> None:
        if self._inner is not None:
            self._inner.close()
            self._inner = None  # a WandBLogger that is collected later would end the next run
