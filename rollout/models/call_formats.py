"""How models write tool calls in a turn's text. ``parsing`` chooses a format, and finds the calls.

A call is read from its start onwards, so an argument's text may hold the marks that end one.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

Schema = dict[str, Any]


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it is malformed


class Reading(NamedTuple):
    calls: list[Call]  # none, if it is only text that looks like a call
    end: int


class CallFormat(NamedTuple):
    opening: re.Pattern[str]
    read: Callable[[str, int, Sequence[Schema]], Reading]  # from the end of the opening


class _Tags(NamedTuple):
    """A format in which each argument stands as text between tags."""

    name: re.Pattern[str]
    key: re.Pattern[str]
    value: re.Pattern[str]  # up to its closing tag, after which the call must go on or end
    end: re.Pattern[str]
    shape: str


_SPACE = re.compile(r"\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|(?=<tool_call>)|\Z)")
_JSON_TYPES = {bool: "boolean", list: "array", dict: "object", type(None): "null"}
_QWEN_CODER = _Tags(
    name=re.compile(r"\s*<function=([^>]*)>"),
    key=re.compile(r"\s*<parameter=([^>]*)>"),
    value=re.compile(r"\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL),
    end=re.compile(r"\s*</function>" + _CLOSING.pattern),
    shape="<function=name>, parameters that are each closed, and </function>",
)
_GLM = _Tags(
    name=re.compile(r"\s*([^\s<]+)"),
    key=re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>"),
    value=re.compile(r"(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))", re.DOTALL),
    end=_CLOSING,
    shape="a name, and pairs of <arg_key> and <arg_value> that are each closed",
)


def call_from(value: Any) -> Call:
    """The call that a JSON value, or a parser's dict, describes."""
    if isinstance(value, Mapping) and isinstance(value.get("function"), Mapping):
        value = value["function"]
    if not (isinstance(value, Mapping) and isinstance(value.get("name"), str)):
        return Call(problem='it must be an object with a "name"')
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, Mapping):
        return Call(value["name"], problem="its arguments must be an object")
    return Call(value["name"], dict(arguments))


def call_with_json(name: str, arguments: str) -> Call:
    try:
        return call_from({"name": name, "arguments": json.loads(arguments)})
    except (ValueError, RecursionError) as error:
        return Call(name, problem=f"its arguments are not valid JSON: {error}")


def _qwen(text: str, start: int, schemas: Sequence[Schema]) -> Reading:
    """``<tool_call>`` tags hold JSON or, since Qwen3-Coder, ``<function=name>`` and parameters."""
    if text.startswith("<", _after_space(text, start)):
        return _tagged(_QWEN_CODER, text, start, schemas)
    try:
        value, end = _json_at(text, start)
    except (ValueError, RecursionError) as error:
        return _malformed(Call(problem=f"it is not valid JSON: {error}"), text, start)
    if closing := _CLOSING.match(text, end):
        return Reading([call_from(value)], closing.end())
    return _malformed(Call(problem="it is not valid JSON: more follows the value"), text, end)


def _llama(text: str, start: int, _: Sequence[Schema]) -> Reading:
    """All the rest is JSON, perhaps after ``<|python_tag|>``. Semicolons part several calls."""
    calls: list[Call] = []
    body = text[start:].strip()
    while body or not calls:
        try:
            value, end = _json_at(body, 0)
        except (ValueError, RecursionError) as error:
            return Reading([*calls, Call(problem=f"it is not valid JSON: {error}")], len(text))
        calls.append(call_from(value))
        body = body[end:].lstrip("; \n")
    is_call = "<|python_tag|>" in text or re.search('"(parameters|arguments)"', text)
    return Reading(calls if is_call else [], len(text))


def _named_json(name: str, closing: str, text: str, start: int, _: Sequence[Schema]) -> Reading:
    """A name, and then the arguments as JSON. Nothing is read after a malformed call."""
    if (named := re.compile(name).match(text, start)) is None:
        return Reading([Call(problem="it must start with the tool's name")], len(text))
    try:
        value, end = _json_at(text, named.end())
    except (ValueError, RecursionError) as error:
        problem = f"its arguments are not valid JSON: {error}"
        return Reading([Call(named[1], problem=problem)], len(text))
    closed = re.compile(closing).match(text, end)
    call = call_from({"name": named[1], "arguments": value})
    return Reading([call], closed.end() if closed else end)


def _tagged(tags: _Tags, text: str, start: int, schemas: Sequence[Schema]) -> Reading:
    shape = f"it must be {tags.shape}"
    if (named := tags.name.match(text, start)) is None:
        return _malformed(Call(problem=shape), text, start)
    name, end, written = named[1], named.end(), {}
    hints = {x["name"]: x.get("parameters", {}).get("properties", {}) for x in _functions(schemas)}
    keys = {key for each in hints.values() for key in each}
    while (key := tags.key.match(text, end)) and (value := tags.value.match(text, key.end())):
        if keys.intersection(tags.key.findall(value[1])):  # it was not closed, and the next one is
            break
        written[key[1]], end = value[1], value.end()
    if (closing := tags.end.match(text, end)) is None:
        return _malformed(Call(name, problem=shape), text, end)
    arguments = {}
    for each, as_text in written.items():
        types = set(_types_of(hints.get(name, {}).get(each)))
        try:
            arguments[each] = _typed(as_text, types)
        except ValueError:
            problem = f"its parameter {each} is not of type {' or '.join(sorted(types))}"
            return Reading([Call(name, problem=problem)], closing.end())
    return Reading([Call(name, arguments)], closing.end())


def _functions(schemas: Sequence[Schema]) -> Iterator[Schema]:
    return (x for schema in schemas if "name" in (x := schema.get("function", schema)))


def _types_of(hint: Any) -> Iterator[str]:
    if isinstance(hint, Mapping):
        declared = hint.get("type", ())
        yield from [declared] if isinstance(declared, str) else declared
        for each in (*hint.get("anyOf", ()), *hint.get("oneOf", ())):
            yield from _types_of(each)
        if hint.get("nullable"):  # how transformers writes ``| None``
            yield "null"


def _typed(text: str, types: set[str]) -> Any:
    """The value that ``text`` spells, if that has one of the types. Else it is the text itself."""
    value: Any = text
    readers = json.loads, ast.literal_eval  # templates write both
    for read in readers if types - {"string"} else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = read(text.strip())
            break
    if type(value) in (int, float):
        if "integer" in types and value % 1 == 0 and (type(value) is int or "number" not in types):
            return int(value)
        if "number" in types:
            return float(text)
    if _JSON_TYPES.get(type(value)) in types:
        return value
    if "string" in types or not types:
        return text
    raise ValueError(text)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, _after_space(text, start))


def _after_space(text: str, start: int) -> int:
    return next(_SPACE.finditer(text, start)).end()


def _malformed(call: Call, text: str, start: int) -> Reading:
    return Reading([call], next(_CLOSING.finditer(text, start)).end())


def _deepseek(mark: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{mark}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_SEPARATOR = _deepseek("tool sep")
FORMATS = (
    CallFormat(re.compile("<tool_call>"), _qwen),
    CallFormat(re.compile("<tool_call>"), partial(_tagged, _GLM)),
    CallFormat(re.compile(r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type|function)")'), _llama),
    CallFormat(re.compile(r"\[TOOL_CALLS\]"), partial(_named_json, r"([^\s\[]+)\[ARGS\]", "")),
    CallFormat(
        re.compile(rf"(?:{_deepseek('tool calls begin')}\s*)?{_deepseek('tool call begin')}"),
        partial(
            _named_json,
            rf"(?:function{_SEPARATOR})?([^\s<]+)(?:\s*```json|{_SEPARATOR})",
            rf"\s*(?:```)?\s*{_deepseek('tool call end')}\s*(?:{_deepseek('tool calls end')})?",
        ),
    ),
)
