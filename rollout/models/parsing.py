"""The one parser from a turn's ids to a message, which rewards, tools and samples share."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from rollout.errors import InputError, OptionError, OptionName
from rollout.models.call_formats import FORMATS, Call, Schema, call_from
from rollout.models.chat import ChatSettings, Message, call_message
from rollout.models.tokenizers import Tokenizer, any_of, common_prefix_length
from rollout.models.turn_formats import (
    THINK,
    Parsed,
    RawTurn,
    Reader,
    Thinking,
    plain_name,
    read_by_template,
    read_channels,
    read_inline,
)

__all__ = ["THINK", "Parsed", "TurnParser", "after_thinking", "plain_name"]

_OTHER_THINKING = {  # by what a chat template that uses them holds
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<|channel>": ("<|channel>thought", "<channel|>"),
    "<|content_thinking|>": ("<|content_thinking|>", "<|end_message|><|message_model|>"),
}
_NO_THINKING: Thinking = ("\ud800", "\ud801")  # no decoded text holds half a surrogate pair
_BREAK = "\ufdd2"  # it goes inside a spelled mark. Unicode keeps this code for a program's own use
_SPEAKER = re.compile(r"(\w+: *)?")  # such as "Assistant: "
_QUESTION = [{"role": "user", "content": "Q7"}]
_PROBE_CALL = Call("probe", {"text": "A7"})


def after_thinking(text: str) -> str:
    """The final answer in a text whose ids are not known."""
    return read_inline(THINK, None, RawTurn(text)).final_answer


class TurnParser:
    """Reads turns in the format of a tokenizer's chat template, which it finds by trying.

    Args:
        reads_calls: Whether the policy has tools. Then a template whose calls cannot be read is
            refused. As in TRL, ``<think>`` stays in the content without them.
        tool_parser: The user's function that finds the calls in a turn's text.
        as_a_server: Set apart just what the template would write back: its thinking and its calls.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        reads_calls: bool = False,
        tool_parser: Callable[[str], Any] | None = None,
        as_a_server: bool = False,
    ) -> None:
        self.tokenizer, self._tool_parser = tokenizer, tool_parser
        template = str(getattr(tokenizer.inner, "chat_template", ""))
        self._thinking = next((x for key, x in _OTHER_THINKING.items() if key in template), THINK)
        if as_a_server and self._thinking[1] not in template and self._thinking is THINK:
            self._thinking = _NO_THINKING
        self._marks = tokenizer.mark_names
        self._has_response_template = bool(getattr(tokenizer.inner, "response_template", None))
        self._sets_thinking_apart = reads_calls or as_a_server or self._has_response_template
        self._inline: Reader = partial(read_inline, self._thinking, None)
        self._read = self._choose_reader(must_read_calls=reads_calls and tool_parser is None)

    @property
    def hides_thinking(self) -> bool:
        """Whether a turn's plain text would run its thinking and its answer together."""
        return self._read is read_channels or not self._plain(self._thinking[1])

    def require_reads_reasoning(self) -> None:
        if not self._reads_reasoning(self._read):
            raise InputError(
                f"{self._template_name} marks the model's thinking in a way that cannot be read, "
                "so rewards would grade it as the answer. Give the tokenizer a response_template."
            )

    def parse(
        self,
        ids: Sequence[int],
        before: Sequence[int],
        schemas: Sequence[Schema] = (),
        *,
        was_thinking: bool = False,
        cut: str = "",
    ) -> Parsed:
        """Read a turn's ``ids``.

        Args:
            before: The ids of the prompt, or of the reply that the turn answers.
            schemas: Those of the tools, which give a type to arguments that are written as text.
            was_thinking: Whether the turn before that reply ended in unfinished thinking.
            cut: The end of the turn's text that is left out, such as a stop string.
        """
        turn = self._turn(ids, before, schemas, was_thinking)
        text = turn.text.removesuffix(cut if turn.text.endswith(cut) else self._broken(cut))
        turn = replace(turn, text=text)
        parsed = self._read(turn)
        if self._tool_parser is not None:
            parsed = replace(parsed, calls=self._users_calls(self._inline(turn).content))
        content, reasoning = self._plain(parsed.content), parsed.reasoning
        if reasoning is not None or parsed.calls:
            content = content.strip()
        if not (self._sets_thinking_apart or self.hides_thinking):
            content, reasoning = self._plain(text), None
        return replace(
            parsed,
            content=content,
            reasoning=reasoning and self._plain(reasoning).strip(),
            calls=list(map(_unbroken, parsed.calls)) if _BREAK in text else parsed.calls,
            final_answer=self._plain(parsed.final_answer),
        )

    def read(
        self, ids: Sequence[int], before: Sequence[int], tools: Sequence[Schema], cut: str = ""
    ) -> Parsed:
        """``parse``, but calls stay text if one is malformed, or if there are no ``tools``."""
        parsed = self.parse(ids, before, tools, cut=cut)
        # JSON can spell half a surrogate pair, which no tokenizer would take back.
        arguments = json.dumps([x.arguments for x in parsed.calls], ensure_ascii=False, default=str)
        has_surrogate = re.search("[\ud800-\udfff]", arguments)
        is_malformed = has_surrogate or any(call.problem for call in parsed.calls)
        if not parsed.calls or (tools and not is_malformed):
            return parsed
        text = self._plain(self._inline(self._turn(ids, before, (), False)).content)
        text = text.removesuffix(cut)
        return replace(parsed, content=text if parsed.reasoning is None else text.strip(), calls=[])

    def written(self, message: Message, settings: ChatSettings) -> str:
        """The text with which the policy would write ``message`` after a prompt."""
        prompt, whole = (
            self.tokenizer.try_chat(chat, settings, opens=len(chat) == 1)
            .rpartition("Q7")[2]
            .partition(self.header or "\0")[2]
            for chat in (_QUESTION, [*_QUESTION, message])
        )
        names = (self._marks.get(index, "\0") for index in self.tokenizer.ends_of_calls)
        text, (opening, closing) = any_of(names).split(whole)[0], self._thinking
        if text.startswith(prompt):
            return text.removeprefix(prompt).rstrip()
        # Some templates open or close the thinking in a prompt, and leave it out of a message.
        is_thinking = closing not in prompt.rpartition(opening)[2] and opening in prompt
        thought = f"{message.get('reasoning_content', '')}\n{closing}\n\n" * is_thinking
        return thought + text.rpartition(closing)[2].strip()

    def _turn(
        self, ids: Sequence[int], before: Sequence[int], schemas: Sequence[Schema], thinks: bool
    ) -> RawTurn:
        if ids and ids[-1] in self.tokenizer.ends_of_calls:
            ids = ids[:-1]
        started, text = self._started_message(before)
        opening, closing = self._thinking
        head, found, tail = (text if started is None else started).rpartition(opening)
        is_open = bool(found) and closing not in tail
        if started is None:  # a raw prompt may only speak of the mark
            starts_line = _SPEAKER.fullmatch(head.rpartition("\n")[2]) is not None
            is_open = thinks or (is_open and (starts_line or not tail.strip()))
        return RawTurn(self._marked(ids), started, is_open, schemas)

    def _started_message(self, before: Sequence[int]) -> tuple[str | None, str]:
        """What follows the last header of an assistant's message, and the text searched for it."""
        size = 64
        while True:
            text = self._marked(before[-size:])
            if self.header and self.header in text:
                return text.rpartition(self.header)[2], text
            if size >= len(before):
                return None, text
            size *= 8

    def _marked(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_mark, run in groupby(ids, self._marks.__contains__):
            if is_mark:
                parts += [self._marks[index] for index in run]
            else:
                decode = self.tokenizer.decode_continuation if parts else self.tokenizer.decode
                parts.append(self._broken(decode(list(run))))
        return "".join(parts)

    def _broken(self, text: str) -> str:
        return self.tokenizer.any_mark.sub(lambda mark: mark[0][0] + _BREAK + mark[0][1:], text)

    def _plain(self, marked: str) -> str:
        return self._any_special.sub("", marked).replace(_BREAK, "")

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.special_ids)

    def _users_calls(self, text: str) -> list[Call]:
        assert self._tool_parser is not None
        try:
            values = self._tool_parser(text) or []
        except ValueError as error:  # that is how it says that a call is malformed
            return [Call(problem=str(error))]
        if not (isinstance(values, list | tuple) and all(isinstance(x, Mapping) for x in values)):
            problem = f"must return a list of dicts, and returned {values!r:.100}"
            raise InputError(f"tool_parser {problem}")
        return list(map(call_from, values))

    # The rest finds the format, by letting the template write turns.

    def _choose_reader(self, *, must_read_calls: bool) -> Reader:
        by_library: list[Reader] = []
        if self._has_response_template:
            by_library = [
                partial(read_by_template, self.tokenizer.inner, self.header, self._thinking)
            ]
        if self._sets_thinking_apart and self._tool_parser is None:
            call = self._written(call_message(_PROBE_CALL.name, _PROBE_CALL.arguments))
            ours: list[Reader] = [partial(read_inline, self._thinking, each) for each in FORMATS]
            for read in (*ours, read_channels, *by_library):
                if call and read(call).calls == [_PROBE_CALL] and self._reads_reasoning(read):
                    return read
        if must_read_calls:
            raise OptionError(
                "tools",
                "needs a chat template that writes tool calls as Qwen, GLM, Llama 3, Mistral, "
                "DeepSeek-V3 or GPT-OSS do, or a tokenizer with a response_template. "
                f"{self._template_name.replace('the', 'The', 1)} does not. If it has no tools, the "
                "recipes take chat_template=rollout://tools.jinja. For another format, give a ",
                OptionName("tool_parser"),
                ".",
            )
        readers: list[Reader] = [*by_library, self._inline, read_channels]
        return next(filter(self._reads_reasoning, readers), self._inline)

    def _reads_reasoning(self, read: Reader) -> bool:
        if (turn := self._thoughtful_turn) is None or "R7" not in turn.text:
            return True
        parsed = read(turn)
        is_answer = self._plain(parsed.final_answer).lstrip().startswith("A7")
        return is_answer and "R7" in (parsed.reasoning or "")

    @cached_property
    def _thoughtful_turn(self) -> RawTurn | None:
        return self._written({"role": "assistant", "content": "A7", "reasoning_content": "R7"})

    def _written(self, message: Message) -> RawTurn | None:
        """The turn that the template writes for ``message``."""
        asked, question, rest = self.tokenizer.try_chat([*_QUESTION, message]).rpartition("Q7")
        if not (self.header and self.header in rest):
            return None
        closing, header, text = rest.partition(self.header)
        ids, ends = self.tokenizer.encode_continuation(text), self.tokenizer.ends_of_calls
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        before = self.tokenizer.encode(asked + question + closing + header)
        return self._turn(ids[:length], before, (), thinks=False)

    @cached_property
    def header(self) -> str:
        """What the template starts an assistant's message with, before any mark of thinking."""
        closed, opened = (self.tokenizer.try_chat(_QUESTION, opens=x) for x in (False, True))
        header = opened[common_prefix_length(closed, opened) :] or opened.rpartition("Q7")[2]
        return any_of(self._thinking).split(header)[0].lstrip()

    @property
    def _template_name(self) -> str:
        name = getattr(self.tokenizer.inner, "name_or_path", "") or "the tokenizer"
        return f"the chat template of {name}"


def _unbroken(call: Call) -> Call:
    arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
    return replace(call, arguments=json.loads(arguments.replace(_BREAK, "")))
