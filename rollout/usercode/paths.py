"""Columns by dotted paths, such as ``reward_model.ground_truth``, in a row of nested cells."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


def cell_at(row: Mapping[str, Any], path: str) -> Any:
    """The value at ``path``, or a ``KeyError``. A column whose own name has the dot comes first."""
    if path in row:
        return row[path]
    value: Any = row
    for name in path.split("."):
        value = as_structure(value)
        if isinstance(value, Mapping) and name in value:
            value = value[name]
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            raise KeyError(path)
    return value


def has_cell(row: Mapping[str, Any], path: str) -> bool:
    try:
        cell_at(row, path)
    except KeyError:
        return False
    return True


def column_at(columns: Mapping[str, Any], path: str) -> list[Any]:
    """The value at ``path`` for each sample, given the batch's columns."""
    if path in columns:
        return columns[path]
    name = path.partition(".")[0]
    return [cell_at({name: cell}, path) for cell in columns[name]]


def paths_in(row: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The path of each value in the row that is no dict."""
    for name, cell in row.items():
        if isinstance(cell, Mapping) and cell:
            yield from paths_in(cell, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def as_structure(cell: Any) -> Any:
    """The dict that a cell holds as JSON text, as in a CSV file. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith('{"'):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return cell
