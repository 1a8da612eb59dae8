"""A user's function that takes a dataset's columns by name, as rewards and environments do.

A name may be a dotted path into nested cells, such as ``reward_model.ground_truth``.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollout.errors import USER_EXCEPTIONS, InputError, UserCodeError, summarise
from rollout.usercode import kwargs_name, named_parameters


class ColumnFunction:
    """Knows which columns ``function`` wants, and checks that each row has them.

    Args:
        label: What errors call it, such as "the environment".
        provided: The arguments that the recipe gives it, which are no columns.
        bindings: For some of its arguments, the dotted path of the column that fills them.
    """

    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        provided: Sequence[str] = (),
        bindings: Mapping[str, str] | None = None,
    ) -> None:
        self.label, self.function, self.provided = label, function, provided
        self.bindings = dict(bindings or {})
        self.parameters, self.kwargs_name = named_parameters(function), kwargs_name(function)
        # An object may also list columns that it reads from ``**kwargs``.
        named = (*self.parameters, *getattr(function, "columns", ()))
        self.columns = [name for name in named if name not in provided]

    def paths(self) -> list[str]:
        """The columns that it reads by name."""
        unbound = [name for name in self.columns if name not in self.bindings]
        return [*unbound, *self.bindings.values()]

    def takes(self, name: str) -> bool:
        return name in self.parameters or self.kwargs_name is not None

    def taken_from(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: cell for name, cell in row.items() if self.takes(name)}

    def bind(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's cells, and those that the bindings pick under their arguments' names."""
        return {**row, **{name: cell_at(row, path) for name, path in self.bindings.items()}}

    def check_row(self, row: Mapping[str, Any], where: str) -> None:
        """Refuse a row of the dataset that lacks what the function needs."""
        if problem := self._problem_with_columns(row):
            raise InputError(f"{where}: for {self.label}, {problem}")
        try:
            if own_check := getattr(self.function, "check_row", None):
                own_check(self.bind(row))
        except ValueError as error:  # that is how such a check refuses a row
            raise InputError(f"{where}: for {self.label}, {error}") from error
        except USER_EXCEPTIONS as error:
            raise UserCodeError(f"{where}: {self.label} raised {summarise(error)}") from error

    def explain_missing(self, name: str, row: Mapping[str, Any]) -> str:
        return f"there is no column {name!r}, and the config sets no such argument. {_others(row)}"

    def _problem_with_columns(self, row: Mapping[str, Any]) -> str | None:
        if clashes := [name for name in row if name in self.provided]:
            return f"{clashes[0]!r} is an argument of its own, so rename that column"
        for name, path in self.bindings.items():
            if not has_cell(row, path):
                return f"columns.{name} is {path!r}, and there is no such column. {_others(row)}"
        row = self.bind(row)
        for name in self.columns:
            parameter = self.parameters.get(name)
            is_optional = parameter is not None and parameter.default is not parameter.empty
            if not (has_cell(row, name) or is_optional):
                return self.explain_missing(name, row)
        from_config = getattr(self.function, "keywords", ())  # of a functools.partial
        if clashes := [name for name in row if name in from_config]:
            return f"{clashes[0]} comes from both the config and a column. Rename one."
        return None


def _others(row: Mapping[str, Any]) -> str:
    return f"The other columns are {list(paths_in(row))!r:.500}."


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
