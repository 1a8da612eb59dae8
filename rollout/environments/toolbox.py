"""Python functions as an environment: it reads a turn's calls, runs them, and replies."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rollout.environments.frames import replaced, with_frames_as_images
from rollout.environments.pending import Turn
from rollout.errors import USER_EXCEPTIONS, OptionError, format_traceback, log_once, user_faults
from rollout.models.call_formats import Call, Schema
from rollout.models.chat import ToolResults, as_parts, is_part, plain_content, tool_schema
from rollout.models.image_files import is_image
from rollout.models.parsing import TurnParser, plain_name
from rollout.usercode import background

Answerer = Callable[[Turn], Any]
Content = str | list[dict[str, Any]]


def schemas_of(tools: Sequence[Any]) -> list[Schema]:
    """The schema of each tool, which is a function or a schema already."""
    schemas = []
    for index, tool in enumerate(tools):
        if callable(tool):
            schemas.append(tool_schema(tool))
        elif isinstance(tool, Mapping) and "name" in tool.get("function", tool):
            schemas.append(
                dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)}
            )
        else:
            problem = f"must be a function, or a JSON schema with a name, not {tool!r:.80}"
            raise OptionError("tools", f"(entry {index}) {problem}")
    for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
        if count > 1:
            raise OptionError("tools", f"has {count} tools named {name}")
    return schemas


class Toolbox:
    """Answers a turn's tool calls.

    Args:
        tools: Functions, and schemas of tools that ``otherwise`` answers.
        limit: The most characters of one result.
        in_order: Run a turn's calls one after another, because they share an object's state.
    """

    def __init__(
        self, tools: Sequence[Any], parser: TurnParser, limit: int, *, in_order: bool = False
    ) -> None:
        self.schemas = schemas_of(tools)
        names = [schema["function"]["name"] for schema in self.schemas]
        self._tools = dict(zip(names, tools, strict=True))
        self._parser, self._limit, self._in_order = parser, limit, in_order

    def environment(self, otherwise: Answerer | None) -> Answerer | None:
        """A turn with no call of a function goes to ``otherwise``, or else ends its row."""
        has_functions = any(map(callable, self._tools.values()))
        return partial(self._reply, otherwise) if has_functions else otherwise

    def _reply(self, otherwise: Answerer | None, turn: Turn) -> Any:
        calls = self._parser.parse(
            turn.tokens, turn.before, self.schemas, was_thinking=turn.was_thinking
        ).calls
        if all(isinstance(self._tools.get(call.name), Mapping) for call in calls):
            return otherwise(turn) if otherwise else None
        # The policy would never see what the calls of its last turn gave, so they do not run.
        return [] if turn.is_last else self._run_all(calls)

    async def _run_all(self, calls: Sequence[Call]) -> ToolResults:
        if self._in_order:
            results = [await self._run(call) for call in calls]
        else:
            results = await asyncio.gather(*map(self._run, calls))
        reply = ToolResults()
        for call, (content, has_failed) in zip(calls, results, strict=True):
            reply.append({"role": "tool", "name": plain_name(call), "content": self._cut(content)})
            reply.failures += has_failed
        return reply

    async def _run(self, call: Call) -> tuple[Content, bool]:
        """The content for the policy, and whether it tells of a failure."""
        if call.problem is not None:
            return f"Error: the call is malformed, as {call.problem}", True
        if not callable(function := self._tools.get(call.name)):
            names = ", ".join(name for name, tool in self._tools.items() if callable(tool))
            return f"Error: there is no tool {call.name!r:.80}. The tools are: {names}", True
        if fixed := call.arguments.keys() & getattr(function, "keywords", ()):  # of a partial
            return f"Error: {call.name} takes no argument {min(fixed)}", True
        running = background.Call(partial(function, **call.arguments), _as_content)
        await running.wait()
        try:
            return running.result(), False
        except USER_EXCEPTIONS as error:
            # The policy's wrong arguments are usual, so a traceback is for those who ask.
            message = f"The tool {call.name} raised:\n{format_traceback(error)}"
            log_once((call.name, type(error)), message, user_faults, logging.INFO)
            return f"Error: {type(error).__name__}: {error}", True

    def _cut(self, text: Content) -> Content:
        if isinstance(text, list):
            return [x | {"text": self._cut(x["text"])} if "text" in x else x for x in text]
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
        if len(text) <= self._limit:
            return text
        return f"{text[: self._limit]}\n[{len(text) - self._limit} more characters were cut]"


def _as_content(result: Any) -> Content:
    """An image among its items keeps its place. Those deeper get a number, and follow the text."""
    result, deeper = with_frames_as_images(result), list[Any]()

    def numbered(value: Any) -> Any:
        is_mcps = isinstance(value, dict) and isinstance(value.get("data"), str)
        if not ((is_mcps or is_image(value)) and (parts := as_parts(value))):
            return value
        deeper.extend(parts)
        return f"image {len(deeper)}"

    items = as_parts(result)
    if items is None:
        return plain_content([_as_text(replaced(result, numbered)), *deeper])
    parts = [x if is_part(x) else _as_text(replaced(x, numbered)) for x in items]
    return plain_content(parts + deeper)


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list):
        with suppress(TypeError):  # its keys are no text
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)
