"""Files and folders that appear whole or not at all, even if the machine loses power."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from rollout.errors import WriteError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name ``path`` in any error from writing. The system's message for a full disk names none."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, SafetensorError) as error:
        raise WriteError(f"cannot write {path}: {error}") from error


def write_text(path: Path, text: str, *, is_private: bool = False) -> None:
    draft = path.with_name(f".{path.name}.new")
    with writing(path):
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if is_private else 0o666)
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)


@contextmanager
def folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the place of ``path``."""
    draft = draft or path.with_name(f".{path.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(path):
            draft.mkdir(parents=True)
            yield draft
            _follow_umask(draft)
            for each in (*draft.rglob("*"), draft):
                sync(each)
            remove(path)
            draft.rename(path)
            sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a part of it never passes for the whole."""
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(old))


def _follow_umask(folder: Path) -> None:
    """safetensors makes files that only their owner can read. A new folder shows the umask."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(OSError):  # some mounted file systems have no modes
                path.chmod(mode)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
