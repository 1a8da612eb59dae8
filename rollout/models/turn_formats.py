"""How models lay a turn out: its thinking, its calls and its answer. ``parsing`` chooses a reader.

A reader gets *marked* text. There a mark such as ``<tool_call>`` is whole only where the policy
sampled its token, or where the tokenizer has none. Spelled in ordinary tokens, it is only text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.models.call_formats import Call, CallFormat, Schema, call_from, call_with_json
from rollout.models.chat import Message, call_message
from rollout.models.tokenizers import any_of

Thinking = tuple[str, str]  # the marks that open and close it
THINK: Thinking = ("<think>", "</think>")
_CHANNEL_MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|end\|>|<\|eom\|>|\Z)", re.DOTALL)
# A template may put the name into a reply's header, and the policy may have written anything.
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}")


@dataclass(frozen=True, kw_only=True)
class Parsed:
    """One turn of the policy."""

    content: str
    reasoning: str | None = None  # if the turn has any, and it is not left in the content
    calls: list[Call] = field(default_factory=list)
    final_answer: str = ""  # what follows the thinking. Unfinished thinking has none
    is_thinking: bool = False  # whether it ends in unfinished thinking
    reasoning_key: str = "reasoning_content"  # TRL's name for it, in this format

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message[self.reasoning_key] = self.reasoning
        for call in self.calls:
            entries = call_message(plain_name(call), call.arguments)["tool_calls"]
            message.setdefault("tool_calls", []).extend(entries)
        return message


@dataclass(frozen=True)
class RawTurn:
    text: str  # marked, and without the token that ends it
    started: str | None = None  # what the prompt has of its message, if the header is there
    is_thinking: bool = False  # at its start
    schemas: Sequence[Schema] = ()


Reader = Callable[[RawTurn], Parsed]


def plain_name(call: Call) -> str:
    return call.name if _PLAIN_NAME.fullmatch(call.name) else "unknown"


def read_inline(thinking: Thinking, calls_format: CallFormat | None, turn: RawTurn) -> Parsed:
    """One text, in which marks set the thinking and the calls apart."""
    text, (opening, closing) = turn.text, thinking
    starts = any_of(thinking).pattern + (f"|{calls_format.opening.pattern}" if calls_format else "")
    next_start = re.compile(starts).search
    thoughts: list[str] = []
    calls: list[Call] = []
    earlier = answer = ""  # the content before the last thinking, and after it
    place, is_thinking = 0, turn.is_thinking
    while is_thinking or (found := next_start(text, place)):
        if is_thinking:
            end = text.find(closing, place)
            thoughts.append(text[place:] if end < 0 else text[place:end])
            earlier, answer = earlier + answer, ""
            if end < 0:
                break
            place, is_thinking = end + len(closing), False
            continue
        assert found is not None
        answer, place = answer + text[place : found.start()], found.end()
        if found[0] == opening:
            is_thinking = True
        elif found[0] != closing and calls_format is not None:
            more, place = calls_format.read(text, place, turn.schemas)
            calls += more
            answer += "" if more else text[found.start() : place]
        elif not thoughts:  # nothing opened it, so all of the turn so far was thinking
            thoughts, calls, answer = [text[: found.start()]], [], ""
        else:
            answer += closing
    answer += "" if is_thinking else text[place:]
    return Parsed(
        content=earlier + answer,
        reasoning="\n".join(thoughts) if thoughts else None,
        calls=calls,
        final_answer=answer,
        is_thinking=is_thinking,
    )


def read_channels(turn: RawTurn) -> Parsed:
    """GPT-OSS's: several messages, each with a header that says what it is and whom it is for."""
    started = "".join((turn.started or "").partition("<|message|>")[:2])
    text = ("to=self<|message|>" if turn.is_thinking else started) + turn.text
    if "<|message|>" not in text and "<|channel|>" not in text:
        return Parsed(content=turn.text, final_answer=turn.text)
    thoughts, contents, calls, answer, is_thinking = [], [], [], "", False
    place = 0
    while found := _CHANNEL_MESSAGE.match(text, place):
        header, body, place = found[1], found[2], found.end()
        named = re.search(r"to=(functions\.)?([^\s<]*)", header)
        is_thinking = named[0] == "to=self" if named else "analysis" in header
        if is_thinking:
            thoughts.append(body)
            answer = ""
        elif named and named[0] != "to=user":
            calls.append(call_with_json(named[2], body))
        else:
            contents.append(answer := body)
    return Parsed(
        content="\n".join(contents),
        reasoning="\n".join(thoughts) if thoughts else None,
        calls=calls,
        final_answer=answer,
        is_thinking=is_thinking,
        reasoning_key="thinking",
    )


def read_by_template(tokenizer: Any, header: str, thinking: Thinking, turn: RawTurn) -> Parsed:
    """By the ``response_template`` of a transformers tokenizer."""
    inline, (opening, closing) = read_inline(thinking, None, turn), thinking
    if inline.is_thinking:
        return inline
    # It gets no thinking that we can tell, as a template may find drafted calls in that.
    text, thought, prefix = turn.text, None, ""
    if turn.is_thinking or text.lstrip().startswith(opening):
        thought, _, text = text.lstrip().removeprefix(opening).partition(closing)
    elif turn.started:
        prefix = header + turn.started
    try:
        message = tokenizer.parse_response(text, prefix=prefix, tools=list(turn.schemas))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        return replace(inline, calls=[Call(problem=str(error))])
    has_field = "thinking" in tokenizer.response_template.get("fields", ())
    key = "thinking" if has_field else "reasoning_content"
    content = str(message.get("content") or "")
    return Parsed(
        content=content,
        reasoning=message.get(key, thought),
        calls=list(map(call_from, message.get("tool_calls") or ())),
        final_answer=read_inline(THINK, None, RawTurn(content)).final_answer,
        reasoning_key=key,
    )
