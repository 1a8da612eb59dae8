"""``output_dir``: one run at a time writes to it, and none replaces another's results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rollout.config import components, saved
from rollout.config.run_config import RunConfig
from rollout.config.secrets import secrets_in, without_secrets
from rollout.errors import InputError
from rollout.files import read_text, write_text
from rollout.logger import Logger, is_wandb

_WANDB_ID = "wandb_id.txt"  # in logs/. A resumed run goes on with that run of wandb's


def require_usable(marker: Path, *others: Path, resume: bool, can_resume: bool = True) -> None:
    """Refuse a folder that this run must not write to.

    Args:
        marker: The file of results that a run makes in the folder when it starts.
        others: Further files and folders of results.
        can_resume: Whether the recipe can resume at all, which changes the advice.
    """
    folder = marker.parent
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"output_dir: {folder} cannot be a folder, as a file has that name")
    if resume:
        if not (marker.exists() or any(path.is_dir() and _has_content(path) for path in others)):
            raise InputError(f"resume_from_checkpoint: there is no {marker} to resume")
        return
    for path in (marker, *others):
        if _has_content(path):
            or_resume = ", or go on with resume_from_checkpoint=true" if can_resume else ""
            raise InputError(
                f"output_dir: {path} already holds results. Choose another output_dir{or_resume}."
            )
    if (folder / saved.FILE_NAME).exists() and not marker.exists():
        raise InputError(
            f"output_dir: saving the config would replace {folder / saved.FILE_NAME}. Rename that "
            "file, or choose another output_dir."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. A crash gives the lock up."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"output_dir: another run is writing to {folder}") from error
    with lock:
        yield


def open_logger(cfg: RunConfig) -> Logger:
    """It gets the config without its secrets. What the caller of ``fit`` has opened stays open."""
    node = cfg.logger_node
    log_dir = str(cfg.folder.absolute() / "logs")  # wandb has its own process
    had_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None
    secrets, command_line = secrets_in(cfg.saved_form), sys.argv
    id_file, resumes = Path(log_dir, _WANDB_ID), cfg.resume_from_checkpoint is True
    if resumes and id_file.exists() and is_wandb(components.resolve("metric_logger", node)):
        node = {"id": read_text(id_file), "resume": "allow", "allow_val_change": True} | node
    try:
        sys.argv = without_secrets(command_line, secrets)  # wandb records it
        inner = components.build("metric_logger", node, log_dir=log_dir)
    finally:
        sys.argv = command_line
    logger = Logger(inner, Path(node.get("log_dir") or log_dir))
    if had_wandb_run and logger.is_wandb:  # which may have the config of an earlier call
        from rollout.internals.torchtune import leave_wandb_run_open

        inner.config_allow_val_change, logger.on_close = True, leave_wandb_run_open
    elif logger.is_wandb:
        id_file.parent.mkdir(exist_ok=True)
        write_text(id_file, sys.modules["wandb"].run.id)
    if components.is_instance(node):
        logger.on_close = lambda _: None
    if not logger.is_text:  # those would only save the config a second time
        inner.log_config(saved.as_literal(without_secrets(cfg.saved_form, secrets)))
    return logger


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0
