"""Chat messages, in the form in which a template can be trusted to render them."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rollout.errors import InputError, OptionError
from rollout.models.image_files import ImageFile, files_in, is_image

Message = dict[str, Any]

_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
Text = str | list[dict[str, Any]]  # plain text, or chat messages


@dataclass(frozen=True)
class ChatSettings:
    """How one prompt, and any reply in its rows, is encoded."""

    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    special_tokens_as_text: bool | None = None  # the option of that name

    @property
    def tools(self) -> Sequence[dict[str, Any]]:
        return self.template_kwargs.get("tools") or ()

    def continues(self, chat: Sequence[Message]) -> bool:
        """Whether the policy goes on with the last message. The user's own arguments may say."""
        by_default = ends_in_answer(chat) and not self.template_kwargs.get("add_generation_prompt")
        return self.template_kwargs.get("continue_final_message", by_default)

    def closing_the_last(self, *, opens: bool) -> "ChatSettings":
        """These, for a chat whose last message is whole. With ``opens``, an answer follows it."""
        ending = {"continue_final_message": False, "add_generation_prompt": opens}
        return replace(self, template_kwargs={**self.template_kwargs, **ending})


DEFAULT_SETTINGS = ChatSettings()


class ToolResults(list[Message]):
    """The messages that answer a turn's tool calls. Their text never becomes a control token."""

    failures = 0


class Verbatim(str):
    """JSON text that is to reach the template as the text that it is."""


class Arguments(dict[str, Any]):
    """Those of a call that a model wrote. A null among them is meant, and no filler."""


def call_message(name: str, arguments: Mapping[str, Any]) -> Message:
    """The assistant's message that calls one tool."""
    call = {"type": "function", "function": {"name": name, "arguments": Arguments(arguments)}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def with_arguments_as(kind: type, message: Message) -> Message:
    """The message with its calls' arguments as a ``dict``, or as a ``str`` of JSON."""

    def converted(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": converted(call["function"])}
        arguments = call.get("arguments")
        if kind is str and isinstance(arguments, dict):
            return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        if kind is dict and type(arguments) is str:
            with suppress(ValueError, RecursionError):  # a model may have written anything
                arguments = json.loads(arguments or "{}")
        if isinstance(arguments, dict):
            arguments = Arguments(arguments)
        return call | {"arguments": arguments} if "arguments" in call else call

    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    return message | {"tool_calls": list(map(converted, calls))}


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """The JSON schema that transformers makes of a function's type hints and docstring."""
    from transformers.utils import get_json_schema

    bound: Mapping[str, Any] = {}
    if isinstance(function, partial) and not function.args:  # the policy need not know its keywords
        bound = function.keywords
        function = function.func
    try:
        schema = get_json_schema(function)
    except Exception as error:  # it has several classes of its own
        name = getattr(function, "__name__", repr(function))
        raise OptionError(
            "tools",
            f"has {name}, which needs a type hint for each argument, and a docstring that "
            f"describes each under Args: ({error})",
        ) from error
    parameters = schema["function"]["parameters"]
    for name in bound:
        parameters["properties"].pop(name, None)
        if name in parameters.get("required", ()):
            parameters["required"].remove(name)
    return schema


def is_message(item: Any) -> bool:
    """Whether ``item`` is a message as a dict, or one of torchtune's."""
    if isinstance(item, Mapping):
        return "role" in item and (item.get("content") is not None or "tool_calls" in item)
    return hasattr(item, "role")


def plain_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies of the messages as dicts, with no filler nulls, and with text parts joined.

    Many templates render a list of parts as an empty turn, or as Python's text for the list. So
    only a content with an image stays a list, in which each image is an ``ImageFile``.
    """
    chat = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            message = {"role": message.role, "content": message.content}
        plain = without_nulls(message)
        if _is_structured_result(message):
            plain["content"] = message["content"]  # a null in it is part of what the tool said
        elif "content" in plain:
            plain["content"] = plain_content(plain["content"], index)
        chat.append(plain)
    return chat


def ends_in_answer(chat: Sequence[Message]) -> bool:
    """Whether the last message is the start of an answer, which the policy is to continue."""
    last = chat[-1]
    return last["role"] == "assistant" and "content" in last and not last.get("tool_calls")


def without_nulls(value: Any) -> Any:
    """A copy without the keys whose value is ``None``, at any depth.

    Arrow, and so Parquet and ``datasets``, gives each dict in a column the keys of all the others.
    """
    if isinstance(value, Arguments):
        return copy.deepcopy(value)
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value]
    return value


def _is_structured_result(message: Mapping[str, Any]) -> bool:
    """Whether it is a tool's result, which may be any JSON value, and holds no list of parts."""
    content = message.get("content")
    if message.get("role") != "tool" or content is None:
        return False
    return not (isinstance(content, list | tuple) and content and all(map(is_part, content)))


def plain_content(content: Any, index: int = 0) -> Text:
    """Text, or parts if it has an image. ``index`` is that of its message."""
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):
        return str(content)
    if not isinstance(content, list):
        problem = f"must be text or a list of parts, not a {type(content).__name__}"
        raise InputError(f"the content of message {index} {problem}")
    if not any(map(is_image_part, content)):
        return "".join(_text_of_part(part, index) for part in content)
    return [
        _read_image(x, index) if is_image_part(x) else text_part(_text_of_part(x, index))
        for x in content
    ]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(file: ImageFile) -> dict[str, Any]:
    return {"type": "image", "image": file}


def as_openai_parts(messages: Any) -> Any:
    """Plain messages in which each image is a ``data:`` URL, as OpenAI's client takes it."""

    def converted(part: Any) -> Any:
        if not is_image_part(part):
            return part
        return {"type": "image_url", "image_url": {"url": part["image"].data_url()}}

    if not any(files_in(messages)):
        return messages
    return [
        x | {"content": [*map(converted, x["content"])]} if has_image(x) else x for x in messages
    ]


def as_parts(value: Any) -> list[Any] | None:
    """An image, or a list that has one, as parts. Its other items stay as they are."""
    items = value if isinstance(value, list | tuple) else [value]
    parts = [{"type": "image", "image": x} if is_image(x) else x for x in items]
    keys = "image", "data", "base64"  # a search's result may have the type image too, and a URL
    return parts if any(is_image_part(x) and any(map(x.get, keys)) for x in parts) else None


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PART_TYPES


def with_images_read(messages: Any) -> Any:
    """A list of the same type, whose images no later change to a file or a picture can reach."""
    copied = copy.copy(messages) if isinstance(messages, list) else list(messages)
    for index, message in enumerate(messages):
        if has_image(message):
            copied[index] = {**message, "content": plain_content([*message["content"]], index)}
    return copied


def _read_image(part: Mapping[str, Any], index: int) -> dict[str, Any]:
    try:
        return image_part(ImageFile.of(part))
    except InputError as error:
        error.prefix(f"in message {index}, ")
        raise


def is_part(item: Any) -> bool:
    media = (*_IMAGE_PART_TYPES, "audio", "input_audio", "video")
    return isinstance(item, dict) and item.get("type") in (*_TEXT_PART_TYPES, *media)


def _text_of_part(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PART_TYPES:
        supported = "only text and images are supported"
        raise InputError(f"message {index} has a part of type {kind!r}, and {supported}")
    text = part.get("text", part.get("content"))  # the second is torchtune's name
    if not isinstance(text, str):
        raise InputError(f"message {index} has a part with no text, whose keys are {list(part)}")
    return text


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """The whole chat. An answer that the prompt starts and the completion ends is one message."""
    if not ends_in_answer(prompt):
        return prompt + completion
    start, rest = prompt[-1], completion[0]
    answer = start | rest | {"content": start["content"] + rest["content"]}
    return [*prompt[:-1], answer, *completion[1:]]


def as_plain_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n".join(map(text_of, text))


def text_of(message: Mapping[str, Any], image: str = "") -> str:
    """A plain message's content, with this text for each image."""
    if not has_image(message):
        return str(message.get("content", ""))
    return "".join(image if is_image_part(x) else x.get("text", "") for x in message["content"])


def has_image(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    has_part = isinstance(content, list | tuple) and any(map(is_image_part, content))
    return has_part and not _is_structured_result(message)
