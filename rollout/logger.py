"""A run's metric logger, which also takes tables."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollout.errors import literal, printable
from rollout.files import writing
from rollout.terminal import say


class TextFile:
    """The default ``metric_logger``. It writes a line for each call to a file in ``log_dir``."""

    def __init__(self, log_dir: str | Path, filename: str | None = None) -> None:
        path = Path(log_dir, filename or f"log_{int(time.time())}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8", buffering=1)
        say(f"Writing logs to {path}")

    def log_dict(self, values: Mapping[str, Any], step: int) -> None:
        self._file.write(f"Step {step} | {''.join(f'{k}:{x} ' for k, x in values.items())}\n")

    def close(self) -> None:
        self._file.close()


def is_wandb(component: Any) -> bool:
    return "WandBLogger" in _kinds(component)


def _kinds(component: Any) -> set[str]:
    """By name, to import no library."""
    return {cls.__name__ for cls in getattr(component, "__mro__", ())}


class Logger:
    """``inner`` has the methods of torchtune's loggers."""

    def __init__(self, inner: Any, log_dir: Path) -> None:
        self._inner, self._log_dir = inner, log_dir
        self.on_close: Callable[[Any], object] = lambda inner: inner.close()
        self.is_wandb = is_wandb(type(inner))
        self.is_text = bool(_kinds(type(inner)) & {"TextFile", "DiskLogger", "StdoutLogger"})

    def log(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._write({name: value for name, value in metrics.items() if value is not None}, step)

    def log_table(
        self, name: str, rows: Sequence[Mapping[str, Any]], step: int, folder: Path = Path()
    ) -> None:
        """Log rows of text where the logger can. TensorBoard's, Comet's and MLflow's cannot.

        A column ``images`` holds lists of paths, which start from ``folder``.
        """
        if rows and self.is_wandb:
            import wandb

            def cell(column: str, value: Any) -> Any:
                if column == "images":
                    return [wandb.Image(str(folder / path)) for path in value or ()]
                return json.dumps(value, default=str) if isinstance(value, list | dict) else value

            data = [[cell(*entry) for entry in row.items()] for row in rows]
            table = wandb.Table(columns=list(rows[0]), data=data, allow_mixed_types=True)
            self._write({name: table}, step)
        elif self.is_text:
            for row in rows:  # as literals, each stays on one line and has no control codes
                self._write({f"{name}/{k}": literal(v) for k, v in row.items()}, step)

    def close(self) -> None:
        inner, self._inner = self._inner, None  # one that is collected later would end the next run
        if inner is not None:
            with writing(self._log_dir):
                self.on_close(inner)

    def _write(self, values: Mapping[str, Any], step: int) -> None:
        with writing(self._log_dir):
            self._inner.log_dict({printable(name): x for name, x in values.items()}, step)
