"""``rollouts.jsonl``: one line per sample, in prompt order, written as the samples end."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rollout.config import output_dir
from rollout.data.examples import Example
from rollout.engine.snapshot import Snapshot
from rollout.errors import InputError
from rollout.files import json_lines, writing
from rollout.models.chat import has_image, text_of, without_nulls
from rollout.models.image_files import ImageFile, mapped
from rollout.models.images import images_in, plain_ids
from rollout.result import RECORDS
from rollout.rewards.episodes import Episode

VERSION = 1
_NAME = "rollouts.jsonl"
_SHORTEST_LINE = 140  # bytes
Record = dict[str, Any]


def require_writable(output: Path, rows: int, *, resume: bool) -> None:
    """The checks that need no tokenizer: the folder is usable, and its disk holds the rows."""
    output_dir.require_usable(output / _NAME, resume=resume)
    nearest = next(path for path in (output / _NAME).absolute().parents if path.exists())
    least, size = rows * _SHORTEST_LINE, shutil.disk_usage(nearest).total
    if 0 < size < least:  # some file systems report no size
        raise InputError(
            f"{rows:,} rows need over {least // 10**9:,} GB in output_dir, whose disk has "
            f"{size / 1e9:,.1f} GB. Lower n or dataset.limit."
        )


class RolloutFile:
    """Making one writes nothing. It refuses a folder that this run must not write to."""

    def __init__(self, output: Path, examples: Sequence[Example], n: int, *, resume: bool) -> None:
        self.path, self.n, self.resume = output / _NAME, n, resume
        self.examples = examples
        self._inspect()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with output_dir.locked(self.path.parent):
            self._inspect()  # another run may have been here while the model loaded
            with writing(self.path):
                self.path.touch()
            yield

    def require_same_tokens(self, prompt_tokens: Sequence[Sequence[int]]) -> None:
        """Refuse to resume if the saved rows' prompts are encoded differently now."""
        for row, record in enumerate(self.records()):
            tokens = list(prompt_tokens[row // self.n])
            if record.get("prompt_images", []) != _digests(tokens):
                raise InputError(
                    f"cannot resume: an image of {self.path}, line {row + 1} has changed"
                )
            if record.get("prompt_tokens") != plain_ids(tokens):
                raise InputError(
                    f"cannot resume: the prompt in {self.path}, line {row + 1} has other tokens "
                    "now, so the tokenizer or the row's other columns have changed"
                )

    def records(self) -> Iterator[Record]:
        return (record for _, record in self._lines())

    def append(self, episodes: Iterable[tuple[Episode, Record]]) -> Iterator[Record]:
        """Write episodes, each with further fields, and yield each record once it is written."""
        os.truncate(self.path, self._whole_bytes)
        for episode, fields in episodes:
            if episode.last_row.id >= self.count:  # a resumed run repeats its last prompt's samples
                record = with_paths(self._record(episode) | fields, self.path.parent)
                with writing(self.path), self.path.open("ab") as file:
                    file.write(json.dumps(record, default=str).encode() + b"\n")
                self.count += 1
                yield record

    def _record(self, episode: Episode) -> Record:
        last, (first, *later) = episode.last_row, map(_row_record, episode.rows)
        example = self.examples[last.prompt_id]
        record: Record = {
            "version": VERSION,
            "prompt_index": last.prompt_id,
            "prompt": example.prompt,
            "completion": episode.whole.text if episode.calls is None else episode.text,
            **first,
            "finish_reason": last.finish_reason,
        }
        if last.tool_calls:
            record |= {"tool_calls": last.tool_calls, "tool_errors": last.tool_errors}
        optional = {"later_rows": later, "calls": episode.calls, "error": last.error}
        return record | {k: x for k, x in (optional | {"columns": example.columns}).items() if x}

    def _inspect(self) -> None:
        self.count = self._whole_bytes = 0
        output_dir.require_usable(self.path, resume=self.resume)
        for line, record in self._lines():
            index = self.count // self.n
            prompts = [_comparable(x.prompt) for x in self.examples[index : index + 1]]
            if record["prompt_index"] != index or _comparable(record["prompt"]) not in prompts:
                raise InputError(
                    f"cannot resume: {self.path}, line {self.count + 1} is not a sample of prompt "
                    f"{index}, so n, dataset.limit or the dataset has changed"
                )
            self.count += 1
            self._whole_bytes += len(line)

    def _lines(self) -> Iterator[tuple[bytes, Record]]:
        return json_lines(self.path, VERSION, "prompt_index", "prompt")


def _row_record(row: Snapshot) -> Record:
    records = row.records
    record: Record = {"prompt_tokens": row.prompt, "tokens": row.completion}
    record["logprobs"] = records["logprobs"].tolist()
    if digests := _digests(row.prompt):
        record["prompt_images"] = digests
    if row.replies:
        record["response_mask"] = row.response_mask
    for name, (_, option) in RECORDS.items():
        if option and name in (records.dtype.names or ()):
            # JSON has no infinity, which is the logprob of a token that the model rules out.
            record[name] = np.nan_to_num(records[name].tolist()).tolist()
    return record


def with_paths(value: Any, folder: Path) -> Any:
    """With each image's path in its place. One that has none is saved in ``folder/images``."""

    def path_of(file: ImageFile) -> str:
        if file.path is not None:
            return file.path
        kind, data = file.portable()
        with writing(path := folder.absolute() / "images" / f"{file.digest}.{kind}"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        return str(path)

    return mapped(value, path_of)


def _comparable(prompt: Any) -> Any:
    """An image may have moved. ``require_same_tokens`` compares its content."""
    if not isinstance(prompt, str):
        prompt = [x | {"content": text_of(x)} if has_image(x) else x for x in prompt]
    return without_nulls(prompt)


def _digests(tokens: list[int]) -> list[str]:
    return [image.file.digest for image in images_in(tokens)]
