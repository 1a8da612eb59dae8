"""A dataset's rows, and a run's seeds.

All randomness is a function of the seed and the step, so a resumed run needs no random state.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from rollout.data.tables import same_name
from rollout.errors import PromptError, PromptTooLong
from rollout.models.images import images_in
from rollout.usercode.columns import ColumnFunction

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Example:
    """One row of the dataset."""

    prompt: Prompt  # as typed
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other cells
    where: str = "the dataset"  # such as "prompts.csv, line 7"
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    formatted: Any = None  # what the engine is to encode, if that is not ``prompt``
    negative: Any = None  # the same of the negative prompt, for guidance
    tokens: list[int] = field(default_factory=list)  # once it is encoded
    part: str = ""  # the ``key`` of its task

    @property
    def part_name(self) -> str:
        return self.part.rpartition(".")[2]

    @property
    def data_source(self) -> str | None:
        """verl's datasets say in this column which task a row is from."""
        return source if isinstance(source := self.columns.get("data_source"), str) else None

    @property
    def input(self) -> Any:
        """Text, messages or token ids."""
        return self.prompt if self.formatted is None else self.formatted

    @property
    def is_chat(self) -> bool:
        return isinstance(self.input, list) and bool(self.input) and isinstance(self.input[0], dict)


@contextmanager
def locating_errors(examples: Sequence[Example]) -> Iterator[None]:
    """The engine's errors count prompts. Make them name the file and the line instead."""
    try:
        yield
    except PromptError as error:
        example = examples[error.index]
        error.locate(example.where)
        if isinstance(error, PromptTooLong) and (example.is_chat or isinstance(example.input, str)):
            error.parts.append(" To leave out long rows, set dataset.max_prompt_tokens.")
        raise


def match_columns(examples: Sequence[Example], functions: Sequence[ColumnFunction]) -> None:
    """Spell the columns as the functions do, and refuse a row that one of them cannot use."""
    paths = [path for function in functions for path in function.paths()]
    spell_columns_as(examples, [*paths, *(path.partition(".")[0] for path in paths)])
    for example in examples:
        for function in functions:
            function.check_row(example.columns, example.where)


def spell_columns_as(examples: Sequence[Example], names: Sequence[str]) -> None:
    """Rename a column such as ``Answer``, if ``names`` has ``answer``."""
    for row in (example.columns for example in examples):
        for name in names:
            alike = [other for other in row if same_name(other, name)]
            if name not in row and len(alike) == 1:
                row[name] = row.pop(alike[0])


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends on the run's ``seed`` and on what it is for."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the prompts' tokens and images, and their order."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.tokens).encode())
        for image in images_in(example.tokens):
            digest.update(image.file.digest.encode())
    return digest.hexdigest()
