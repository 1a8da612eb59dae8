"""The one kind of call to which each protocol is translated, and what is said in answer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, NamedTuple

from rollout.engine.snapshot import Snapshot
from rollout.errors import InputError, OptionError, OptionTypeError
from rollout.models.call_formats import Schema
from rollout.models.chat import Message, image_part, plain_content, text_part
from rollout.models.history import Written
from rollout.models.image_files import ImageFile

Json = dict[str, Any]
_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "an object"}


@dataclass(kw_only=True)
class Call:
    messages: list[Message]
    tools: list[Schema] = field(default_factory=list)
    tool_choice: str = "auto"  # or none, or required
    tool_name: str | None = None  # the one that is required
    is_one_call: bool = False  # whether an answer may hold no more than one
    json_schema: Json | None = None
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    n: int = 1
    continues: bool = False  # whether a last message of the assistant is to be continued
    template_kwargs: Json = field(default_factory=dict)
    sampling: Json = field(default_factory=dict)  # such as temperature, which training ignores


class Piece(NamedTuple):
    """The next part of one of a call's answers."""

    choice: int
    kind: str  # reasoning, content or call
    text: str  # a call's arguments come whole, as JSON
    name: str = ""
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class Answer:
    row: Snapshot  # without its prompt, which a call's answers share
    message: Message
    final_answer: str
    written: list[Written]  # the forms in which a later call may hold it
    ending: str  # stop, length or tool_calls
    stop_string: str | None
    prompt_tokens: int
    reasoning_tokens: int

    @property
    def tokens(self) -> int:
        return len(self.row.completion)


class Refusal(InputError):
    """A request that gets an error, which each protocol words in its own way."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Protocol(ABC):
    """One request in one API. It gets each piece of the answers, whether or not it streams."""

    call: Call

    def __init__(self, body: "Fields") -> None:
        self.streams = body.get("stream", bool, default=False)
        self.model = body.get("model", str, default="policy")  # it is only echoed

    @abstractmethod
    def start(self, prompt_tokens: int) -> list[Json]:
        """The events that begin a stream."""

    @abstractmethod
    def add(self, piece: Piece) -> list[Json]:
        """Take a piece, and return its events."""

    @abstractmethod
    def finish(self, answers: Sequence[Answer]) -> tuple[list[Json], Json]:
        """The events that end a stream, and the whole response."""

    def frame(self, event: Json) -> str:
        """An event as a server-sent one."""
        return f"event: {event.get('type', 'error')}\ndata: {json.dumps(event)}\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        details = {"type": kind, "param": refusal.param, "code": refusal.code}
        return {"error": {"message": str(refusal), **details}}


class Fields:
    """A JSON object from a request. Reading a field checks its type, and a null is no field."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise OptionTypeError(path or "body", "must be an object")
        self.path, self._unread = path, {k: x for k, x in value.items() if x is not None}

    def get(self, name: str, *kinds: type, default: Any = MISSING) -> Any:
        if name not in self._unread:
            if default is MISSING:
                raise OptionError(self.name_of(name), "is required")
            return default
        value = self._unread.pop(name)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            expected = " or ".join(_KINDS[kind] for kind in kinds)
            raise OptionTypeError(self.name_of(name), f"must be {expected}")
        return value

    def given(self, **kinds: type) -> Json:
        return {k: self.get(k, kind) for k, kind in kinds.items() if k in self._unread}

    def count(self, name: str, most: float = float("inf"), default: Any = None) -> Any:
        if (value := self.get(name, int, default=default)) is not None and not 1 <= value <= most:
            raise OptionError(self.name_of(name), f"must be from 1 to {most}, not {value}")
        return value

    def choice(self, name: str, *known: str, default: Any = MISSING) -> Any:
        if (value := self.get(name, str, default=default)) != default and value not in known:
            problem = f"is {value!r:.80}, which is not supported. It may be {', '.join(known)}."
            raise OptionError(self.name_of(name), problem)
        return value

    def object(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, default={}), self.name_of(name))

    def objects(self, name: str, text_as: str | None = None) -> list["Fields"]:
        """A list of objects. With ``text_as``, a string stands for one, whose field it is."""
        value = self.get(name, *([list, str] if text_as else [list]), default=[])
        items = [{text_as: value}] if isinstance(value, str) else value
        return [Fields(x, f"{self.name_of(name)}[{index}]") for index, x in enumerate(items)]

    def text(self, name: str, *types: str, between: str = "") -> str:
        """A string, or a list of parts of these types. Nothing is ever fetched for a part."""
        parts = self.objects(name, "text")
        for part in parts:
            part.choice("type", *types, default=types[0])
        return between.join(part.get("text", str) for part in parts)

    def content(self, name: str, *text_types: str, image_type: str) -> str | list[Json]:
        """``text``, or plain parts if there is an image among them."""
        parts = [
            part.image() if kind == image_type else text_part(part.get("text", str))
            for part in self.objects(name, "text")
            if (kind := part.choice("type", *text_types, image_type, default=text_types[0]))
        ]
        return plain_content(parts)

    def image(self) -> Json:
        """This part's. It must hold the file itself: no path is read, and no URL is fetched."""
        if source := self.get("source", dict, default=None):
            fields = Fields(source, self.name_of("source"))
            fields.choice("type", "base64")
            url = f"data:;base64,{fields.get('data', str)}"
        elif self.is_text("image_url"):
            url = self.get("image_url", str)
        else:
            url = self.object("image_url").get("url", str)
        if not url.startswith("data:"):
            raise OptionError(self.path, "must have a data: URL, as nothing is fetched")
        try:
            return image_part(ImageFile.of(url))
        except InputError as error:
            raise OptionError(self.path, f"is broken: {error}") from None

    def tool(self, parameters: str = "parameters") -> Schema:
        """This tool's schema in one form, so that each protocol gives the same prompt."""
        function = {"name": self.get("name", str), **self.given(description=str)}
        takes_none = {"type": "object", "properties": {}}
        function["parameters"] = self.get(parameters, dict, default=takes_none)
        return {"type": "function", "function": function}

    def effort(self, name: str) -> Json:
        """The template's arguments for so much reasoning."""
        if (effort := self.get(name, str, default=None)) == "none":
            return {"enable_thinking": False}
        return {"reasoning_effort": effort} if effort else {}

    def strings(self, name: str) -> list[str]:
        value = self.get(name, str, list, default=[])
        texts = [value] if isinstance(value, str) else value
        if len(texts) > 64 or not all(isinstance(x, str) and 0 < len(x) <= 1000 for x in texts):
            problem = "must be up to 64 strings of 1 to 1,000 characters"
            raise OptionError(self.name_of(name), problem)
        return texts

    def is_text(self, name: str) -> bool:
        return isinstance(self._unread.get(name), str)

    def refuse(self, *names: str) -> None:
        for name in filter(self._unread.get, names):
            raise OptionError(self.name_of(name), "is not supported")

    def refuse_the_rest(self, harmless: str = "", neutral: Mapping[str, Any] = {}) -> None:
        """But for the fields that change no answer, and those that have their ``neutral`` value."""
        for name, value in self._unread.items():
            if name not in harmless.split() and value != neutral.get(name, MISSING):
                raise OptionError(f"{self.name_of(name):.80}", "is not supported")

    def name_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
