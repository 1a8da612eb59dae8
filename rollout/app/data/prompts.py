"""The prompts that a config's ``dataset`` names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from rollout.app.data import tables
from rollout.components.columns import ColumnFunction
from rollout.errors import InputError, OptionError, PromptError
from rollout.models.tokenizers import Tokenizer
from rollout.schema import option

Prompt = str | list[dict[str, Any]]
BUNDLED = "rollout://"  # before the name of a file that comes with the package


def _check_chat(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        raise OptionError(name, f"must be true, false or auto, not {value!r}")
    return value


@dataclass
class DatasetConfig:
    """The section ``dataset``."""

    source: str | None = option(
        None, help="A file, or a name or folder for load_dataset. By default, the bundled prompts."
    )
    column: str = option("prompt", help="The column that holds text, or lists of chat messages.")
    chat: Any = option(
        False,
        check=_check_chat,
        help="true makes each text a user's message. auto does so if there is a chat template.",
    )
    name: str | None = option(None, help="The subset, for load_dataset.")
    split: str = option("train", help="The split, for load_dataset.")
    limit: int | None = option(None, at_least=1, help="Use only this many of the first prompts.")


@dataclass(frozen=True)
class PromptSet:
    """A dataset's rows. Each list that is filled has one entry per row."""

    source: str
    prompts: list[Prompt] = field(default_factory=list)  # as typed
    places: list[str] = field(default_factory=list)  # such as "line 7"
    columns: list[dict[str, Any]] = field(default_factory=list)  # the other cells, if asked for
    tokens: list[list[int]] = field(default_factory=list)  # if the dataset encodes its prompts

    def __getitem__(self, rows: slice) -> "PromptSet":
        prompts, places = self.prompts[rows], self.places[rows]
        return PromptSet(self.source, prompts, places, self.columns[rows], self.tokens[rows])

    def where(self, index: int) -> str:
        return f"{self.source}, {self.places[index]}"

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """The engine's errors count prompts. Make them name the file and the line instead."""
        try:
            yield
        except PromptError as error:
            error.locate(self.where(error.index))
            raise

    def match_columns(self, functions: Sequence[ColumnFunction]) -> None:
        """Spell the columns as the functions do, and refuse a row that one of them cannot use."""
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
        raise InputError("the tokenizer has no chat template, so set dataset.chat=false")
    if not (chat and tokenizer.has_chat_template):
        return prompts
    return [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]


def negative_prompts(
    texts: str | list[Prompt] | None, count: int, tokenizer: Tokenizer, chat: bool | str
) -> list[Prompt] | None:
    """A config's ``negative_prompts``, as one for each of ``count`` prompts and in their form."""
    if texts is None:
        return None
    negatives = [texts] * count if isinstance(texts, str) else texts
    if len(negatives) != count:
        raise OptionError("negative_prompts", f"has {len(negatives)} entries for {count} prompts")
    return as_chat(list(negatives), tokenizer, chat)


def local_path(name: str) -> Path:
    if name.startswith(BUNDLED):
        return Path(str(files("rollout.configs") / name.removeprefix(BUNDLED)))
    return Path(name).expanduser()


def read_prompts(config: DatasetConfig, *, with_columns: bool = False) -> PromptSet:
    source = BUNDLED + "prompts.txt" if config.source is None else config.source
    if source.startswith(BUNDLED):
        source = str(local_path(source))
    result = PromptSet(source)
    for place, record in islice(_records(source, config), config.limit):
        name = _prompt_column(record, config.column, f"{source}, {place}")
        result.prompts.append(_prompt(record[name], config.column, f"{source}, {place}"))
        result.places.append(place)
        if with_columns:  # a trailing comma in a header makes a column with no name
            others = {key.strip(): x for key, x in record.items() if key.strip() and key != name}
            result.columns.append(others)
    return result


def _records(source: str, config: DatasetConfig) -> tables.Records:
    path = Path(source).expanduser()
    reader = tables.READERS.get(path.suffix.lower())
    if path.is_file():
        if reader is None:
            raise InputError(f"dataset.source: {source} is not one of {', '.join(tables.READERS)}")
        return reader(path, config.column)
    looks_like_a_path = reader is not None or not source or source.startswith(("/", ".", "~"))
    if looks_like_a_path and not path.is_dir():
        raise InputError(f"dataset.source: there is no file {path.absolute()}")
    from datasets import load_dataset

    try:
        name = str(path) if path.is_dir() else source
        return tables.numbered(load_dataset(name, config.name, split=config.split))
    except Exception as error:  # from the network, the hub or the dataset's own files
        raise InputError(
            f"dataset.source: {source} is not a file, and does not load as a dataset: {error}"
        ) from error


def _prompt_column(record: dict[str, Any], column: str, where: str) -> str:
    """The record's own spelling of ``column``."""
    names = [column] if column in record else [x for x in record if tables.same_name(x, column)]
    if len(names) != 1:
        raise InputError(
            f"{where}: there is no single column {column!r} (dataset.column). The columns are "
            f"{', '.join(map(repr, record))}."
        )
    return names[0]


def _prompt(cell: Any, column: str, where: str) -> Prompt:
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        raise InputError(f"{where}: the {column!r} cell is empty")
    if isinstance(cell, str):
        return cell
    if not isinstance(cell, list) or not all(map(_is_message, cell)):
        raise InputError(
            f"{where}: the {column!r} cell must hold text, or a list of messages that each have a "
            f"role and text as content. It holds {cell!r:.200}."
        )
    # Arrow gives every message the keys of all the others.
    return [{key: value for key, value in m.items() if value is not None} for m in cell]


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    return isinstance(item.get("content"), str) or bool(item.get("tool_calls"))
