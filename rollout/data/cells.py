"""The cells of one record that make its prompt, checked."""

import ast
import json
import re
from typing import Any

from rollout.data.examples import Prompt
from rollout.data.tables import MAX_DEPTH, same_name
from rollout.engine.options import check_template_kwargs
from rollout.errors import InputError
from rollout.models.chat import Verbatim, plain_messages, without_nulls
from rollout.schema import is_nested_deeper
from rollout.usercode.columns import cell_at, has_cell

Record = dict[str, Any]

# As JSON, or as pandas writes a list into a CSV file.
_CHAT_AS_TEXT = re.compile(
    r"\s*\[\s*\{\s*(?:\"(?:role|content)\"|(?P<python>'(?:role|content)'))\s*:"
)
_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")


def require_shallow(record: Record) -> None:
    for name, cell in record.items():
        if is_nested_deeper(cell, MAX_DEPTH):
            raise InputError(f"the {name!r} cell is nested more than {MAX_DEPTH} levels deep")


def require_no_media(record: Record, prompt_name: str | None) -> None:
    for name, cell in record.items():
        is_empty = cell is None or (isinstance(cell, str | list) and not len(cell))
        if name != prompt_name and not is_empty and any(same_name(name, x) for x in _MEDIA_COLUMNS):
            raise InputError(
                f"the policy would not see the column {name!r}, as only text and images are "
                "supported. If it is meant for a reward or an environment alone, rename it."
            )


def has_column(record: Record, column: str) -> bool:
    return has_cell(record, column) or any(same_name(name, column) for name in record)


def prompt_column(record: Record, column: str) -> str:
    """The record's own spelling of ``column``, which may be a dotted path."""
    if has_cell(record, column):
        return column
    names = [name for name in record if same_name(name, column)]
    if len(names) != 1:
        raise InputError(
            f"there is no single column {column!r} (dataset.column). The columns are "
            f"{', '.join(map(repr, record)):.500}."
        )
    return names[0]


def read_prompt(record: Record, column: str, *, parse_json: bool = True) -> Prompt:
    """Text, or messages as the cell has them."""
    cell = cell_at(record, column)
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        raise InputError(f"the {column!r} cell is empty")
    if isinstance(cell, str):
        if not (parse_json and (found := _CHAT_AS_TEXT.match(cell))):
            return cell
        try:
            cell = ast.literal_eval(cell.strip()) if found["python"] else json.loads(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError) as error:
            raise InputError(
                f"the {column!r} cell starts as a chat does, and cannot be read as one: {error}. "
                "If it is meant as text, set dataset.parse_json=false."
            ) from error
        require_shallow({column: cell})
    if not isinstance(cell, list) or not all(map(_is_message, cell)):
        raise InputError(
            f"the {column!r} cell must hold text, or a list of messages that each have a role and "
            f"text as content. It holds {cell!r:.200}."
        )
    return cell


def plain_prompt(prompt: Prompt, *, parse_json: bool = True) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    messages = plain_messages(prompt)
    for call in () if parse_json else (x for each in messages for x in each.get("tool_calls", ())):
        function = call.get("function", call)
        if isinstance(function.get("arguments"), str):
            function["arguments"] = Verbatim(function["arguments"])
    return messages


def read_template_kwargs(record: Record) -> dict[str, Any]:
    """The arguments for the chat template, from the columns that TRL reads for them."""
    kwargs = _structured_cell(record, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        problem = f"must hold names and their values, not {kwargs!r:.80}"
        raise InputError(f"the 'chat_template_kwargs' cell {problem}")
    tools = _structured_cell(record, "tools")
    if isinstance(tools, dict):
        tools = [tools]
    # Without any schema, such as a list of names, it is a column for a reward or an environment.
    if isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools):
        if not all(isinstance(tool, dict) for tool in tools):
            raise InputError("only some entries of the 'tools' cell are JSON schemas")
        kwargs = kwargs | {"tools": tools}
    return check_template_kwargs("chat_template_kwargs", kwargs) if kwargs else kwargs


def _structured_cell(record: Record, column: str) -> Any:
    """A cell's value. JSON as text is read, because a CSV file has no other way to hold it."""
    cell = next((value for name, value in record.items() if same_name(name, column)), None)
    if isinstance(cell, list):
        return [_from_json(item, column) for item in cell]
    return _from_json(cell, column)


def _from_json(value: Any, column: str) -> Any:
    if isinstance(value, str):
        value = value.strip()
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            if "{" not in value:
                return value  # free text in brackets, such as a list of names
            raise InputError(f"the {column!r} cell is not valid JSON: {error}") from error
        require_shallow({column: value})
    return without_nulls(value)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    is_result = item["role"] == "tool" and item.get("content") is not None
    return isinstance(item.get("content"), str | list) or is_result or bool(item.get("tool_calls"))
