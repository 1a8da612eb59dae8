"""The config's metric logger, which also takes tables."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune.training.metric_logging import DiskLogger, StdoutLogger, WandBLogger

from rollout import components, live_objects
from rollout.app.config.saved import as_literal
from rollout.app.config.secrets import secrets_in, without_secrets
from rollout.app.config.trees import Tree
from rollout.errors import literal, printable
from rollout.internals.torchtune import leave_wandb_run_open
from rollout.train.atomic import writing


class Logger:
    def __init__(self, node: components.Node | None, folder: Path, config: Tree) -> None:
        node = node or {components.COMPONENT: "torchtune.training.metric_logging.DiskLogger"}
        log_dir = str(folder.absolute() / "logs")  # wandb writes from another process
        self._log_dir = Path(node.get("log_dir") or log_dir)
        had_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None
        secrets, command_line = secrets_in(config), sys.argv
        try:
            sys.argv = without_secrets(command_line, secrets)  # wandb records it
            self._inner: Any = components.build("metric_logger", node, log_dir=log_dir)
        finally:
            sys.argv = command_line
        # What the caller of rollout.fit has opened stays open.
        self._is_callers = live_objects.is_instance(node)
        self._joins_callers_run = had_wandb_run and isinstance(self._inner, WandBLogger)
        if self._joins_callers_run:  # which may have the config of an earlier call
            self._inner.config_allow_val_change = True
        self._is_text = isinstance(self._inner, DiskLogger | StdoutLogger)
        if not self._is_text:  # those two would only save the config a second time
            self._inner.log_config(as_literal(without_secrets(config, secrets)))

    def log(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._write({name: value for name, value in metrics.items() if value is not None}, step)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
        """Log rows of text where the logger can. TensorBoard's, Comet's and MLflow's cannot."""
        if rows and isinstance(self._inner, WandBLogger):
            import wandb

            data = [list(row.values()) for row in rows]
            table = wandb.Table(columns=list(rows[0]), data=data, allow_mixed_types=True)
            self._write({name: table}, step)
        elif self._is_text:
            for row in rows:  # as literals, each stays on one line and has no control codes
                self._write({f"{name}/{k}": literal(v) for k, v in row.items()}, step)

    def close(self) -> None:
        # A WandBLogger that is collected later would end the next run.
        inner, self._inner = self._inner, None
        if inner is None or self._is_callers:
            return
        if self._joins_callers_run:
            leave_wandb_run_open(inner)
        else:
            with writing(self._log_dir):
                inner.close()

    def _write(self, values: Mapping[str, Any], step: int) -> None:
        with writing(self._log_dir):
            self._inner.log_dict({printable(name): x for name, x in values.items()}, step)
