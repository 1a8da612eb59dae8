"""The prompts that a config's ``dataset`` names."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rollout.data import cells, image_columns, tables
from rollout.data.examples import Example, Prompt
from rollout.errors import BadInput, InputError, OptionError
from rollout.files import BUNDLED, local_path
from rollout.schema import Checked, option

# Each record comes with its source and its place there, and the folder of its relative paths.
Placed = Iterator[tuple[str, dict[str, Any], Path]]


@dataclass(frozen=True)
class Rows:
    """A dataset that is in memory: dicts, or else prompts by themselves."""

    rows: Iterable[Any]
    name: str  # for messages

    def __str__(self) -> str:
        return self.name


def _check_chat(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        raise OptionError(name, f"must be true, false or auto, not {value!r}")
    return value


def check_source(name: str, value: Any) -> Any:
    if isinstance(value, dict) and "_component_" in value:  # the config turns it into ``Rows``
        return value
    if not isinstance(value, list | dict):
        return value if isinstance(value, Rows) else str(value)
    if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
        raise OptionError(name, f"must be a file or a name, or a list of those, not {value!r:.80}")
    return value


@dataclass
class DatasetOptions(Checked):
    """The section ``dataset``."""

    source: Any = option(
        None,
        check=check_source,
        help="A file, a name or folder for load_dataset, a list of those, or a component that "
        "returns rows. By default, the bundled prompts.",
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

    @property
    def sources(self) -> list[str | Rows]:
        source = BUNDLED + "prompts.txt" if self.source is None else self.source
        every = source if isinstance(source, list) else [source]
        return [str(local_path(x)) if str(x).startswith(BUNDLED) else x for x in every]

    @property
    def label(self) -> str:
        return ", ".join(map(str, self.sources))

    def elsewhere(self, **changes: Any) -> "DatasetOptions":
        """The same keys, for another ``source`` or ``split``."""
        changed = replace(self, **changes, limit=None)
        if "split" in changes and not all(map(_has_splits, changed.sources)):
            raise InputError(
                f"eval.split: {'eval' if 'source' in changes else 'dataset'}.source is a file, and "
                "a file has no splits. Give another file as eval.source, or hold out some rows "
                "with eval.holdout."
            )
        if any(map(_has_splits, changed.sources)):
            return changed
        return replace(changed, name=DatasetOptions.name, split=DatasetOptions.split)


def read_examples(dataset: DatasetOptions, *, may_lack_prompts: bool = False) -> list[Example]:
    """With ``may_lack_prompts``, environments give them. Then there need be no dataset at all."""
    if may_lack_prompts and dataset.source is None:
        return [Example([{"role": "user", "content": ""}], where="environment_factory, its prompt")]
    examples, records = [], chain.from_iterable(_records(x, dataset) for x in dataset.sources)
    for place, record, folder in islice(records, min(dataset.limit or sys.maxsize, sys.maxsize)):
        try:
            cells.require_shallow(record)
            name = None
            if may_lack_prompts and not cells.has_column(record, dataset.column):
                prompt: Prompt = [{"role": "user", "content": ""}]
            else:
                name = cells.prompt_column(record, dataset.column)
                prompt = cells.read_prompt(record, name, parse_json=dataset.parse_json)
            cells.require_no_media(record, name)
            # A trailing comma in a header makes a column with no name.
            others = {key.strip(): x for key, x in record.items() if key.strip() and key != name}
            files = image_columns.read_image_columns(others, folder, place)
            prompt = image_columns.with_parts_read(prompt, files, folder, place)
            prompt = cells.plain_prompt(prompt, parse_json=dataset.parse_json)
            shown = image_columns.showing(prompt, files) if files else None
            examples.append(
                Example(prompt, others, place, cells.read_template_kwargs(record), shown)
            )
        except BadInput as error:
            error.prefix(f"{place}: ")
            raise
    if not examples:
        raise InputError(f"dataset: {dataset.label} holds no prompts")
    return examples


def _has_splits(source: str | Rows) -> bool:
    """Whether it is a name or a folder for ``load_dataset``."""
    if not isinstance(source, str) or (path := Path(source).expanduser()).is_file():
        return False
    looks_like_a_path = path.suffix.lower() in tables.READERS or source[:1] in ("", "/", ".", "~")
    return path.is_dir() or not looks_like_a_path


def _records(source: str | Rows, config: DatasetOptions) -> Placed:
    folder = Path()
    if isinstance(source, Rows):
        records = tables.from_python(source.name, source.rows, config.column)
    elif _has_splits(source):
        return _from_datasets(source, config)
    elif not (path := Path(source).expanduser()).is_file():
        raise InputError(f"dataset.source: there is no file {path.absolute()}")
    elif reader := tables.READERS.get(path.suffix.lower()):
        records, folder = reader(path, config.column), path.parent
    else:
        raise InputError(f"dataset.source: {source} is not one of {', '.join(tables.READERS)}")
    for key in ("split", "name"):
        if getattr(config, key) != getattr(DatasetOptions, key):
            raise InputError(
                f"dataset.{key} is {getattr(config, key)}, and {source} has no splits and no "
                "subsets. Leave the key out, or give the file that you mean."
            )
    return _placed(str(source), records, folder)


def _from_datasets(source: str, config: DatasetOptions) -> Placed:
    """``datasets`` finds the split's files. We read those of text, so that cells stay as typed."""
    import datasets

    path = Path(source).expanduser()
    name = str(path) if path.is_dir() else source
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            rows = datasets.load_from_disk(name)  # the folder is from ``save_to_disk``
            if isinstance(rows, dict) and config.split not in rows:
                raise LookupError(f"it has the splits {', '.join(rows)}, and not {config.split}")
            if not isinstance(rows, dict) and config.split != DatasetOptions.split:
                raise LookupError(f"it has no splits, and so not {config.split}")
            rows = rows[config.split] if isinstance(rows, dict) else rows
            return _placed(source, tables.numbered(rows, config.column), path)
        builder = datasets.load_dataset_builder(name, config.name)
        names = [str(x) for x in (builder.config.data_files or {}).get(config.split, ())]
        readers = [tables.text_reader_for(each) for each in names]
        if not names or None in readers or _has_own_layout(builder.config):
            rows = datasets.load_dataset(name, config.name, split=config.split)
            return _placed(source, tables.numbered(rows, config.column), Path(name))
        local_files = datasets.DownloadManager().download_and_extract(names)
    except Exception as error:  # from the network, the hub or the dataset's own files
        raise InputError(
            f"dataset.source: {source} is not a file, and does not load as a dataset: {error}"
        ) from error
    each_file = zip(names, readers, local_files, strict=True)
    return chain.from_iterable(
        _placed(each, read(Path(file), config.column), Path(each).parent)
        for each, read, file in each_file
        if read
    )


def _has_own_layout(config: Any) -> bool:
    """Whether a dataset tells its reader how to read its files, beyond what we can tell."""
    usual = vars(type(config)())
    changed = {key for key, value in vars(config).items() if value != usual.get(key)}
    if getattr(config, "sep", None) in (",", ";", "\t"):
        changed.discard("sep")
    return bool(changed - {"name", "version", "data_dir", "data_files", "description", "features"})


def _placed(source: str, records: tables.Records, folder: Path) -> Placed:
    return ((f"{source}, {place}", record, folder) for place, record in records)
