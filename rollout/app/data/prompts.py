"""The prompts that a config's ``dataset`` names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from rollout.app.data import tables
from rollout.engine.options import integer
from rollout.models.tokenizers import Tokenizer
from rollout.rewards.calling import RowFunction

Prompt = str | list[dict[str, Any]]
BUNDLED = "rollout://"  # before the name of a file that comes with the package


@dataclass
class DatasetConfig:
    source: str | None = None  # the bundled prompts
    column: str = "prompt"
    chat: Any = False  # true, false or "auto"
    name: str | None = None
    split: str = "train"
    limit: int | None = None

    def check(self) -> None:
        if not isinstance(self.chat, bool) and self.chat != "auto":
            raise ValueError(f"dataset.chat must be true, false or auto, not {self.chat!r}")
        if self.limit is not None:
            integer("dataset.limit", self.limit, 1)


@dataclass(frozen=True)
class PromptSet:
    source: str
    prompts: list[Prompt]  # as typed
    places: list[str]
    columns: list[dict[str, Any]] = field(default_factory=list)  # each row's others, if asked for
    tokens: list[list[int]] = field(default_factory=list)  # if the dataset encodes its prompts

    def __getitem__(self, rows: slice) -> "PromptSet":
        lists = self.prompts, self.places, self.columns, self.tokens
        return PromptSet(self.source, *(each[rows] for each in lists))  # type: ignore[arg-type]

    def where(self, index: int) -> str:
        return f"{self.source}, {self.places[index]}"

    def fit_to(self, functions: Sequence[RowFunction]) -> None:
        """Spell columns as the functions do, and refuse a row that one of them cannot use."""
        wanted = [name for function in functions for name in function.columns]
        for index, row in enumerate(self.columns):
            for name in wanted:
                alike = [other for other in row if tables.same_name(other, name)]
                if name not in row and len(alike) == 1:
                    row[name] = row.pop(alike[0])
            for function in functions:
                function.check_row(row, self.where(index))


def as_chat(prompts: list[Prompt], tokenizer: Tokenizer, chat: bool | str) -> list[Prompt]:
    """The prompts for the engine: with ``chat``, each text becomes a user's message."""
    if chat is True and not tokenizer.has_chat_template:
        raise ValueError("the tokenizer has no chat template, so set dataset.chat=false")
    if not (chat and tokenizer.has_chat_template):
        return prompts
    return [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]


def local_path(name: str) -> Path:
    if name.startswith(BUNDLED):
        return Path(str(files("rollout.configs") / name.removeprefix(BUNDLED)))
    return Path(name).expanduser()


def read_prompts(config: DatasetConfig, *, with_columns: bool = False) -> PromptSet:
    source = BUNDLED + "prompts.txt" if config.source is None else config.source
    if source.startswith(BUNDLED):
        source = str(local_path(source))
    result = PromptSet(source, [], [])
    for place, record in islice(_records(source, config), config.limit):
        name = _prompt_column(record, config.column, f"{source}, {place}")
        result.prompts.append(_prompt(record[name], config.column, f"{source}, {place}"))
        result.places.append(place)
        if with_columns:  # a trailing comma in a header makes a column with no name
            result.columns.append(
                {k.strip(): x for k, x in record.items() if k.strip() and k != name}
            )
    return result


def _records(source: str, config: DatasetConfig) -> tables.Records:
    path = Path(source).expanduser()
    reader = tables.READERS.get(path.suffix.lower())
    if path.is_file():
        if reader is None:
            raise ValueError(f"dataset.source: {source} is not one of {', '.join(tables.READERS)}")
        return reader(path, config.column)
    if not path.is_dir() and (reader or not source or source.startswith(("/", ".", "~"))):
        raise ValueError(f"dataset.source: there is no file {path.absolute()}")
    from datasets import load_dataset

    try:
        name = str(path) if path.is_dir() else source
        return tables.numbered(load_dataset(name, config.name, split=config.split))
    except Exception as error:  # from the network, the hub or the dataset's own files
        raise ValueError(
            f"dataset.source: {source} is not a file, and does not load as a dataset: {error}"
        ) from error


def _prompt_column(record: dict[str, Any], column: str, where: str) -> str:
    names = [column] if column in record else [n for n in record if tables.same_name(n, column)]
    if len(names) != 1:
        raise ValueError(
            f"{where}: there is no single column {column!r} (dataset.column). The columns are "
            f"{', '.join(map(repr, record))}."
        )
    return names[0]


def _prompt(cell: Any, column: str, where: str) -> Prompt:
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        raise ValueError(f"{where}: the {column!r} cell is empty")
    if isinstance(cell, str):
        return cell
    if not isinstance(cell, list) or not all(map(_is_message, cell)):
        raise ValueError(
            f"{where}: the {column!r} cell must hold text, or a list of messages that each have a "
            f"role and text as content. It holds {cell!r:.200}."
        )
    # Arrow gives every message the keys of all the others.
    return [{key: value for key, value in m.items() if value is not None} for m in cell]


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    return isinstance(item.get("content"), str) or bool(item.get("tool_calls"))
