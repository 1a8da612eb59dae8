"""``output_dir``: one run at a time writes to it, and none replaces another's results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rollout.app.config.loading import SAVED_NAME


def require_usable(record: Path, *others: Path, resume: bool, can_resume: bool = True) -> None:
    """A run makes the file ``record`` when it starts. That and ``others`` hold its results."""
    folder = record.parent
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"output_dir: {folder} cannot be a folder, as a file has that name")
    if resume:
        if not (record.exists() or any(path.is_dir() and any(path.iterdir()) for path in others)):
            raise ValueError(f"resume_from_checkpoint: there is no {record} to resume")
        return
    for path in (record, *others):
        if any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size:
            raise ValueError(
                f"output_dir: {path} already holds results. Choose another output_dir"
                f"{', or go on with resume_from_checkpoint=true' * can_resume}."
            )
    if (folder / SAVED_NAME).exists() and not record.exists():
        raise ValueError(
            f"output_dir: saving the config would replace {folder / SAVED_NAME}. Rename that "
            "file, or choose another output_dir."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. A crash gives the lock up."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise ValueError(f"output_dir: another run is writing to {folder}") from error
    with lock:
        yield
