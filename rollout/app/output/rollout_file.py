"""``rollouts.jsonl``: one line per sample, in prompt order, written as the samples end."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.app.data.prompts import Prompt
from rollout.app.output import folder
from rollout.engine.row import Row
from rollout.errors import InputError, require_version

VERSION = 1
_SHORTEST_LINE = 140  # bytes
Record = dict[str, Any]


class RolloutFile:
    """Making one writes nothing. It refuses a folder that this run must not write to."""

    def __init__(self, output: Path, prompts: list[Prompt], n: int, *, resume: bool) -> None:
        self.path, self.prompts, self.n, self.resume = output / "rollouts.jsonl", prompts, n, resume
        self._inspect()
        self._require_disk()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with folder.locked(self.path.parent):
            self._inspect()  # another run may have been here while the model loaded
            self.path.touch()
            yield

    def append(self, rows: Iterable[Row]) -> Iterator[Record]:
        """Write ``rows``, which may come in any order, and yield each record once it is written."""
        waiting: dict[int, Row] = {}
        with self.path.open("ab") as file:
            file.truncate(self._whole_bytes)
            for row in rows:
                if row.index >= self.count:  # a resumed run repeats its last prompt's samples
                    waiting[row.index] = row
                while self.count in waiting:
                    record = self._record(waiting.pop(self.count))
                    file.write(json.dumps(record, default=str).encode() + b"\n")
                    file.flush()
                    self.count += 1
                    yield record

    def _record(self, row: Row) -> Record:
        record: Record = {
            "version": VERSION,
            "prompt_index": row.prompt_index,
            "prompt": self.prompts[row.prompt_index],
            "completion": row.text,
            "prompt_tokens": row.prompt,
            "tokens": row.completion,
            "logprobs": row.logprobs.tolist(),
            "finish_reason": row.finish_reason,
        }
        if row.replies:
            record["response_mask"] = row.response_mask
        if row.error is not None:
            record["error"] = row.error
        return record

    def _inspect(self) -> None:
        self.count = self._whole_bytes = 0
        folder.require_usable(self.path, resume=self.resume)
        if self.resume:
            self._count_rows()

    def _require_disk(self) -> None:
        rows = len(self.prompts) * self.n
        nearest = next(path for path in self.path.absolute().parents if path.exists())
        least, size = rows * _SHORTEST_LINE, shutil.disk_usage(nearest).total
        if 0 < size < least:  # some file systems report no size
            raise InputError(
                f"{rows:,} rows need over {least // 10**9:,} GB in output_dir, whose disk has "
                f"{size / 1e9:,.1f} GB. Lower n or dataset.limit."
            )

    def _count_rows(self) -> None:
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # cut short by a crash, so it is made again
                    break
                self._require_own_row(line)
                self.count += 1
                self._whole_bytes += len(line)

    def _require_own_row(self, line: bytes) -> None:
        where, index = f"cannot resume: {self.path}, line {self.count + 1}", self.count // self.n
        try:
            record = json.loads(line)
            version, found = record["version"], (record["prompt_index"], record["prompt"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{where} is damaged") from error
        require_version(where, version, VERSION)
        if index >= len(self.prompts) or found != (index, self.prompts[index]):
            raise InputError(
                f"{where} is not a sample of prompt {index}, so n, dataset.limit or the "
                "dataset has changed"
            )
