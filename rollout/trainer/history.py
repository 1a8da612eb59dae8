"""A training run's JSONL files: one JSON object per line, in the order of their steps."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollout.errors import InputError, require_version
from rollout.files import write_text, writing

VERSION = 1


def count_rows(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.is_file() else 0


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for _, row in _read(path, sys.maxsize)]


def copy_rows(source: Path, target: Path, last_step: int) -> None:
    """Give a run that starts from another's checkpoint that run's rows up to ``last_step``."""
    lines = [line for line, _ in _read(source, last_step)]
    if lines:
        write_text(target, b"".join(lines).decode())


class History:
    """One such file. Opening it drops the rows after ``last_step``, which a resume makes again."""

    def __init__(self, path: Path, last_step: int) -> None:
        self.path, kept = path, list(_read(path, last_step))
        self.rows = [row for _, row in kept]
        if path.exists():
            os.truncate(path, sum(len(line) for line, _ in kept))

    def add(self, step: int, *values: dict[str, Any]) -> None:
        rows = [{"version": VERSION, "step": step, **each} for each in values]
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of its rows
        self.rows += rows


def _read(path: Path, last_step: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each whole line up to ``last_step``, with its row."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        if not line.endswith(b"\n"):  # cut short by a crash
            return
        row = _parse(line, f"cannot resume: {path}, line {number}")
        if row["step"] > last_step:
            return
        yield line, row


def _parse(line: bytes, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        version, row["step"] = row["version"], int(row["step"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{where} is damaged") from error
    require_version(where, version, VERSION)
    return row
