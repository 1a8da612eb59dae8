"""``output_dir``: one run at a time writes to it, and none replaces another's results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rollout.app.config import saved
from rollout.errors import InputError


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


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0
