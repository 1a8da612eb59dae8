"""``metrics.jsonl`` and ``eval.jsonl``: one JSON object per line, in the order of their steps."""

import json
import os
from pathlib import Path
from typing import Any

from rollout.errors import InputError, require_version

VERSION = 1


def count_rows(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


class History:
    """One such file. Opening it drops the rows after ``last_step``, which a resume makes again."""

    def __init__(self, path: Path, last_step: int) -> None:
        self.path, size = path, 0
        self.rows: list[dict[str, Any]] = []
        if not path.exists():
            return
        for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
            if not line.endswith(b"\n"):  # cut short by a crash
                break
            row = self._parse(line, number)
            if row["step"] > last_step:
                break
            self.rows.append(row)
            size += len(line)
        os.truncate(path, size)

    def add(self, step: int, values: dict[str, Any]) -> None:
        row = {"version": VERSION, "step": step, **values}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, default=str) + "\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of its rows
        self.rows.append(row)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        where = f"cannot resume: {self.path}, line {number}"
        try:
            row = json.loads(line)
            version, row["step"] = row["version"], int(row["step"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{where} is damaged") from error
        require_version(where, version, VERSION)
        return row
