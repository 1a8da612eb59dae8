"""The config's metric logger, which also takes tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchtune.training.metric_logging import DiskLogger, StdoutLogger, WandBLogger

from rollout import components
from rollout.app.config.loading import RunConfig, as_literal
from rollout.app.output.terminal import printable


class Logger:
    def __init__(self, node: components.Node | None, config: RunConfig) -> None:
        node = node or {components.COMPONENT: "torchtune.training.metric_logging.DiskLogger"}
        folder = str(config.folder.absolute() / "logs")  # wandb writes from another process
        self._inner = components.build("metric_logger", node, log_dir=folder)
        self._is_text = isinstance(self._inner, DiskLogger | StdoutLogger)
        if not self._is_text:  # those two would only save the config a second time
            self._inner.log_config(as_literal(config.saved_form))

    def log(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._inner.log_dict({printable(k): v for k, v in metrics.items() if v is not None}, step)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
        """TensorBoard's, Comet's and MLflow's loggers take numbers alone."""
        if rows and isinstance(self._inner, WandBLogger):
            import wandb

            table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            self._inner.log_dict({name: table}, step)
        elif self._is_text:
            for row in rows:  # repr keeps each on one line, with no control codes
                self._inner.log_dict({f"{name}/{k}": repr(v) for k, v in row.items()}, step)

    def close(self) -> None:
        # It is let go now: a WandBLogger that is collected later would end the next run.
        if (inner := vars(self).pop("_inner", None)) is not None:
            inner.close()
