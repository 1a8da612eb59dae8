"""Local files as records, with every cell as it was typed.

The loaders of ``datasets`` turn ``007`` into 7 and ``NA`` into nothing, and cannot name a line.
"""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from rollout.errors import InputError
from rollout.files import read_text

# Each record comes with where it stands, such as "line 7".
Records = Iterator[tuple[str, dict[str, Any]]]

IMAGE_COLUMNS = ("image", "images")
MAX_DEPTH = 100  # of the lists and objects in one cell
MAX_CSV_LINE = 2**25  # characters

_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")  # with its end, as it was typed
_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text
_ROWS_ABOVE_HEADER = 50
_ROWS_AT_ONCE = 128  # of a Parquet file with images
_HEADER_CHARACTERS = 2**20
_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\w*\s*")
_NOT_SPACE = re.compile(r"\S")


class _Header(NamedTuple):
    first_mention: int  # the first line that names the prompts' column, which may be a title
    last_line: int
    names: list[str]
    delimiter: str


def same_name(name: object, column: str) -> bool:
    """Whether a header, as someone typed it, spells ``column``."""
    first, second = (text.strip().casefold().replace(" ", "_") for text in (str(name), column))
    return first == second


def read_lines(path: Path, column: str) -> Records:
    lines = read_text(path).split("\n")
    _require_no_fence(path, lines)
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", {column: line}


def read_json(path: Path, column: str) -> Records:
    """Read one JSON value per line, or one array. A value is an object, or the text itself."""
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            _require_no_fence(path, text.split("\n"))
            raise InputError(
                f"{path}, line {error.lineno}: the value that starts on line {line} is not valid "
                f"JSON: {error.msg}"
            ) from error
        except RecursionError:
            problem = f"a value is nested more than {MAX_DEPTH} levels deep"
            raise InputError(f"{path}, line {line}: {problem}") from None
        except ValueError as error:  # Python reads no integer of thousands of digits
            raise InputError(f"{path}, line {line}: {error}") from error
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"item {number}" if isinstance(value, list) else f"line {line}"
            yield place, item if isinstance(item, dict) else {column: item}


def read_csv(path: Path, column: str) -> Records:
    """The rows below the first one that names ``column``. That row also shows the delimiter."""
    lines = _LINE.findall(read_text(path, newline=""))
    for number, text in enumerate(lines, 1):
        if len(text) > MAX_CSV_LINE:
            raise InputError(
                f"{path}, line {number} has {len(text):,} characters, and a line of a CSV file may "
                f"have {MAX_CSV_LINE:,}"
            )
    csv.field_size_limit(2**31 - 1)
    found = [header for each in _DELIMITERS if (header := _find_header(path, lines, each, column))]
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path} has no header with the column {column!r} (dataset.column). It starts with "
            f"{first[:200]!r}."
        )
    # The earliest header counts, under the delimiter that gives it the most columns.
    _, above, names, delimiter = min(found, key=lambda x: (x.first_mention, -len(x.names), *x[1:]))
    _require_no_fence(path, lines[:above])
    reader = csv.reader(
        lines[above:],
        delimiter=delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=len(names) > 1 and all(name[:1] == " " for name in names[1:]),
        strict=True,
    )
    if len({name for name in names if same_name(name, column)}) < _count(names, column):
        raise InputError(f"{path}, line {above}: two columns are named {column!r}")
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote is out of place ({error}). Put the whole cell in "
                "quotes, and double the quotes inside it."
            ) from error
        if cells is None:
            return
        if cells != [""] and not _filled(cells):  # a lone "" is an empty cell, not a blank line
            continue
        if _filled(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: there are {len(cells)} cells under a header of "
                f"{len(names)}. Put text that holds {delimiter!r} in quotes."
            )
        if len(names) == 1 or cells != names:  # files joined end to end repeat their header
            yield f"line {line}", dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _require_no_fence(path: Path, lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if _FENCE.fullmatch(line):
            raise InputError(
                f"{path}, line {number} is a Markdown code fence, and no data. Remove the fences, "
                "and any text outside them."
            )


def _find_header(path: Path, lines: list[str], delimiter: str, column: str) -> _Header | None:
    """The header, if the file has one under this delimiter."""
    # No header is long, so a long row is not worth parsing once for each delimiter.
    reader = csv.reader((line[:_HEADER_CHARACTERS] for line in lines), delimiter=delimiter)
    rows = [(reader.line_num, row) for row in islice(filter(_filled, reader), _ROWS_ABOVE_HEADER)]
    for index, (line, row) in enumerate(rows):
        if not _count(row, column):
            continue
        next_line, next_row = rows[index + 1] if index + 1 < len(rows) else (0, [])
        # A spreadsheet's title, such as "Prompt,,", may stand above the real header.
        may_be_title = _filled(row) == 1 and _filled(next_row) > 1 and _count(next_row, column)
        if not may_be_title:
            return _Header(line, line, row, delimiter)
        if len(row) != len(next_row):
            raise InputError(
                f"{path}: lines {line} and {next_line} could each be the header. Remove the first "
                "if it is a title, or quote the second if it is text."
            )
        return _Header(line, next_line, next_row, delimiter)
    return None


def _filled(cells: list[str]) -> int:
    """The number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _count(names: list[str], column: str) -> int:
    """The number of ``names`` that spell ``column``."""
    return sum(same_name(name.strip().strip('"'), column) for name in names)


def read_parquet(path: Path, column: str) -> Records:
    """A file with images may outgrow the memory, so it is read from the cache of ``datasets``."""
    from datasets import Dataset
    from datasets.exceptions import DatasetGenerationError
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:  # given a name, datasets takes its brackets as a pattern
            if not any("binary" in str(x.type) for x in parquet.read_schema(file)):
                return numbered(Dataset(parquet.read_table(file)), column)
        pattern = glob.escape(str(path.absolute()))
        return numbered(Dataset.from_parquet(pattern, batch_size=_ROWS_AT_ONCE), column)
    except (ArrowException, DatasetGenerationError) as error:
        problem = error.__cause__ or error
        raise InputError(f"{path} is not a valid Parquet file: {problem}") from error


def numbered(rows: Any, column: str) -> Records:
    """The images of a ``Dataset`` stay where they are. A record has functions that read them."""
    from datasets import Dataset

    names: list[str] = []
    if isinstance(rows, Dataset) and rows.format["type"] is None:
        wanted = column, *IMAGE_COLUMNS
        names = [x for x in rows.column_names if any(same_name(x, each) for each in wanted)]
        rows = rows.with_format(None)  # a copy
        for name in names:
            _stop_decoding(rows.info.features[name])
    for index, row in enumerate(rows):
        for name in names:
            row[name] = _lazy(row[name], rows, index, name)
        yield f"row {index + 1}", row


def _stop_decoding(feature: Any) -> None:
    if isinstance(feature, dict):
        for each in feature.values():
            _stop_decoding(each)
    elif hasattr(feature, "feature"):
        _stop_decoding(feature.feature)
    elif hasattr(feature, "decode"):
        feature.decode = False


def _lazy(value: Any, rows: Any, *keys: Any) -> Any:
    """``value`` is what those keys pick out of ``rows``."""
    if isinstance(value, bytes):
        return partial(reduce, getitem, keys, rows)
    if isinstance(value, dict):
        return {key: _lazy(x, rows, *keys, key) for key, x in value.items()}
    if isinstance(value, list):
        return [_lazy(x, rows, *keys, index) for index, x in enumerate(value)]
    return value


def from_python(source: str, rows: Any, column: str) -> Records:
    """Each of ``rows`` is a dict, or else a prompt by itself."""
    for place, row in numbered(rows, column):
        record = row if isinstance(row, Mapping) else {column: row}
        if not all(isinstance(name, str) for name in record):
            raise InputError(f"{source}, {place}: the names of columns must be text")
        yield place, dict(record)


READERS: dict[str, Callable[[Path, str], Records]] = {
    ".csv": read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".parquet": read_parquet,
    ".tsv": read_csv,
    ".txt": read_lines,
}


def text_reader_for(name: str) -> Callable[[Path, str], Records] | None:
    """For a file of text, which may be compressed, as in ``train.csv.gz``."""
    suffixes = [suffix.lower() for suffix in Path(name).suffixes[-2:]]
    is_read = ".parquet" not in suffixes and not {".zip", ".tar"} & {*suffixes}
    return next((READERS[x] for x in suffixes[::-1] if x in READERS and is_read), None)
