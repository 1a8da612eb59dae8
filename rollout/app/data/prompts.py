"""The prompts that a config's ``dataset`` names."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rollout import live_objects
from rollout.app.data import cells, tables
from rollout.app.data.cells import Prompt
from rollout.components.columns import ColumnFunction
from rollout.engine.prompts import is_chat
from rollout.errors import BadInput, InputError, OptionError, PromptError, PromptTooLong
from rollout.schema import option

BUNDLED = "rollout://"  # before the name of a file that comes with the package


def _check_chat(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        raise OptionError(name, f"must be true, false or auto, not {value!r}")
    return value


def check_source(name: str, value: Any) -> str | list[str]:
    if not isinstance(value, list | dict):
        return str(value)
    if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
        raise OptionError(name, f"must be a file or a name, or a list of those, not {value!r:.80}")
    return value


@dataclass
class DatasetConfig:
    """The section ``dataset``."""

    source: Any = option(
        None,
        check=check_source,
        help="A file, a name or folder for load_dataset, or a list of those. By default, the "
        "bundled prompts.",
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
    system_prompt: str | None = option(None, help="A system message for each row that has none.")
    parse_json: bool = option(
        True, help="Read a chat, and a tool call's arguments, that are stored as JSON text."
    )
    prefill: bool = option(
        False, help="Train on chats that end with the start of the assistant's answer."
    )
    max_prompt_tokens: int | None = option(
        None, at_least=1, help="Leave out the rows whose prompts have more tokens."
    )


@dataclass(frozen=True)
class PromptSet:
    """A dataset's rows. Each list that is filled has one entry per row."""

    source: str
    prompts: list[Prompt] = field(default_factory=list)  # as typed
    places: list[str] = field(default_factory=list)  # such as "prompts.csv, line 7"
    columns: list[dict[str, Any]] = field(default_factory=list)  # the other cells, if asked for
    template_kwargs: list[dict[str, Any]] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)  # for the engine: text, messages or token ids
    advice_if_too_long: str = ""

    def __getitem__(self, rows: slice) -> "PromptSet":
        return self.select(range(len(self.prompts))[rows])

    def select(self, indices: Sequence[int]) -> "PromptSet":
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        filled = {name: x for name, x in values.items() if isinstance(x, list) and x}
        selected: dict[str, Any] = {name: [x[i] for i in indices] for name, x in filled.items()}
        return replace(self, **selected)

    def where(self, index: int) -> str:
        return self.places[index]

    @property
    def has_chats(self) -> bool:
        return any(map(is_chat, self.inputs))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """The engine's errors count prompts. Make them name the file and the line instead."""
        try:
            yield
        except PromptError as error:
            error.locate(self.where(error.index))
            if isinstance(error, PromptTooLong):
                error.parts.append(self.advice_if_too_long)
            raise

    def match_columns(self, functions: Sequence[ColumnFunction]) -> None:
        """Spell the columns as the functions do, and refuse a row that one of them cannot use."""
        paths = [path for function in functions for path in function.paths()]
        self.spell_columns_as([*paths, *(path.partition(".")[0] for path in paths)])
        for index, row in enumerate(self.columns):
            for function in functions:
                function.check_row(row, self.where(index))

    def spell_columns_as(self, names: Sequence[str]) -> None:
        """Rename a column such as ``Answer``, if ``names`` has ``answer``."""
        for row in self.columns:
            for name in names:
                alike = [other for other in row if tables.same_name(other, name)]
                if name not in row and len(alike) == 1:
                    row[name] = row.pop(alike[0])


def local_path(name: str) -> Path:
    if name.startswith(BUNDLED):
        return Path(str(files("rollout.configs") / name.removeprefix(BUNDLED)))
    return Path(name).expanduser()


def read_prompts(
    config: DatasetConfig, *, with_columns: bool = False, may_lack_prompts: bool = False
) -> PromptSet:
    """With ``may_lack_prompts``, environments give them. Then there need be no dataset at all."""
    if may_lack_prompts and config.source is None:
        return PromptSet(
            "environment_factory", [_empty_chat()], ["environment_factory, its prompt"], [{}], [{}]
        )
    source = ", ".join(sources_of(config))
    advice = " To leave out long rows, set dataset.max_prompt_tokens."
    result = PromptSet(source, advice_if_too_long=advice)
    limit = min(config.limit or sys.maxsize, sys.maxsize)
    for place, record in islice(
        chain.from_iterable(_records(x, config) for x in sources_of(config)), limit
    ):
        try:
            cells.require_shallow(record)
            if may_lack_prompts and not cells.has_column(record, config.column):
                name, prompt = None, _empty_chat()
            else:
                name = cells.prompt_column(record, config.column)
                prompt = cells.read_prompt(record, name, parse_json=config.parse_json)
            cells.require_no_media(record, name)
            result.prompts.append(prompt)
            result.template_kwargs.append(cells.read_template_kwargs(record))
        except BadInput as error:
            error.prefix(f"{place}: ")
            raise
        result.places.append(place)
        if with_columns:  # a trailing comma in a header makes a column with no name
            others = {key.strip(): x for key, x in record.items() if key.strip() and key != name}
            result.columns.append(others)
    if not result.prompts:
        raise InputError(f"dataset: {source} holds no prompts")
    return result


def _empty_chat() -> Prompt:
    return [{"role": "user", "content": ""}]


def sources_of(config: DatasetConfig) -> list[str]:
    source = BUNDLED + "prompts.txt" if config.source is None else config.source
    names = source if isinstance(source, list) else [source]
    return [str(local_path(name)) if name.startswith(BUNDLED) else name for name in names]


def has_splits(source: str) -> bool:
    """Whether it is a name or a folder for ``load_dataset``, and no file or rows from Python."""
    path = Path(source).expanduser()
    if live_objects.is_name(source) or path.is_file():
        return False
    looks_like_a_path = path.suffix.lower() in tables.READERS or source[:1] in ("", "/", ".", "~")
    return path.is_dir() or not looks_like_a_path


def _records(source: str, config: DatasetConfig) -> tables.Records:
    """Each comes with its source and its place there."""
    if has_splits(source):
        return _from_datasets(source, config)
    path = Path(source).expanduser()
    if live_objects.is_name(source):
        rows = live_objects.find(source.removeprefix(live_objects.PREFIX), source)
        records = tables.from_python(source, rows, config.column)
    elif not path.is_file():
        raise InputError(f"dataset.source: there is no file {path.absolute()}")
    elif reader := tables.READERS.get(path.suffix.lower()):
        records = reader(path, config.column)
    else:
        raise InputError(f"dataset.source: {source} is not one of {', '.join(tables.READERS)}")
    for key in ("split", "name"):
        if getattr(config, key) != getattr(DatasetConfig, key):
            raise InputError(
                f"dataset.{key} is {getattr(config, key)}, and {source} has no splits and no "
                "subsets. Leave the key out, or give the file that you mean."
            )
    return _placed(source, records)


def _from_datasets(source: str, config: DatasetConfig) -> tables.Records:
    """``datasets`` finds the split's files. We read those of text, so that cells stay as typed."""
    import datasets

    path = Path(source).expanduser()
    name = str(path) if path.is_dir() else source
    try:
        builder = datasets.load_dataset_builder(name, config.name)
        names = [str(x) for x in (builder.config.data_files or {}).get(config.split, ())]
        readers = [tables.text_reader_for(each) for each in names]
        if not names or None in readers or _has_own_layout(builder.config):
            rows = datasets.load_dataset(name, config.name, split=config.split)
            return _placed(source, tables.numbered(rows))
        local_files = datasets.DownloadManager().download_and_extract(names)
    except Exception as error:  # from the network, the hub or the dataset's own files
        raise InputError(
            f"dataset.source: {source} is not a file, and does not load as a dataset: {error}"
        ) from error
    each_file = zip(names, readers, local_files, strict=True)
    return chain.from_iterable(
        _placed(each, read(Path(file), config.column)) for each, read, file in each_file if read
    )


def _has_own_layout(config: Any) -> bool:
    """Whether a dataset tells its reader how to read its files, beyond what we can tell."""
    usual = vars(type(config)())
    changed = {key for key, value in vars(config).items() if value != usual.get(key)}
    if getattr(config, "sep", None) in (",", ";", "\t"):
        changed.discard("sep")
    return bool(changed - {"name", "version", "data_dir", "data_files", "description", "features"})


def _placed(source: str, records: tables.Records) -> tables.Records:
    return ((f"{source}, {place}", record) for place, record in records)
