"""The files that come with the package, and writing ones that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rollout.errors import InputError, WriteError, require_version

BUNDLED = "rollout://"  # before the name of a file that comes with the package
RECIPES = ("generate", "grpo", "ppo", "eleuther_eval")


def local_path(name: str) -> Path:
    if name.startswith(BUNDLED):
        return Path(str(files("rollout.configs") / name.removeprefix(BUNDLED)))
    return Path(name).expanduser()


def read_text(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from error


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
def new_folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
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
            remove_folder(path)
            draft.rename(path)
            sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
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


def bundled_configs(recipe: str) -> dict[str, Path]:
    """A recipe's configs, by names such as ``smollm2/grpo``."""
    paths = sorted(Path(str(files("rollout.configs"))).glob(f"*/{recipe}*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def json_lines(path: Path, newest_version: int, *keys: str) -> Iterator[tuple[bytes, Any]]:
    """Each line of a run's file, with its row, which must have ``keys``. The file may be absent."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # cut short by a crash, so it is made again
                return
            where = f"cannot resume: {path}, line {number}"
            try:
                row = json.loads(line)
                version, *_ = [row[key] for key in ("version", *keys)]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{where} is damaged") from error
            require_version(where, version, newest_version)
            yield line, row
