"""From a call to the engine's request, and from that request's rows to the call's answers."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rollout.engine.checker import RequestChecker
from rollout.engine.options import Options
from rollout.engine.request import Request
from rollout.engine.snapshot import Snapshot
from rollout.errors import OptionError, PromptError, PromptTooLong
from rollout.models.chat import ChatSettings, Message, with_arguments_as
from rollout.models.history import ChatEncoder, Rendered, Written
from rollout.models.parsing import Parsed, TurnParser, plain_name
from rollout.models.tokenizers import common_prefix_length
from rollout.server.call import Answer, Call, Piece, Refusal, tool_call
from rollout.server.formats import grammar_for

# A stream lags by so many characters, which may yet prove to be the start of a mark or a call.
_HELD_BACK = 32


class Prompter:
    """What all the calls to one policy share. One thread uses it."""

    def __init__(self, checker: RequestChecker, options: Options) -> None:
        if checker.tokenizer is None or not checker.tokenizer.has_chat_template:
            raise OptionError("tokenizer", "must be given, with a chat template, to serve chats")
        self._checker = checker
        self.tokenizer, self.decode = checker.tokenizer.private_copy(), checker.tokenizer.decode
        self.history = ChatEncoder(self.tokenizer, options.tool_parser)
        # Making such a parser refuses a template whose calls cannot be read.
        self._require_calls_can_be_read = cache(
            partial(TurnParser, self.tokenizer, reads_calls=True, tool_parser=options.tool_parser)
        )
        self._template = str(getattr(self.tokenizer.inner, "chat_template", ""))
        self._options = replace(options, tool_parser=None, max_turns=None, n=1, seed=0)
        self._encoder = replace(checker.encoder(self._options), tokenizer=self.tokenizer)
        trial = checker.check([[0]], replace(self._options, chat_template_kwargs=None))
        self.form, self._stop_tokens = trial.settings.form, trial.settings.sampling.stop_tokens

    def settings(self, call: Call, template_kwargs: dict[str, Any]) -> ChatSettings:
        kwargs = (self._options.chat_template_kwargs or {}) | template_kwargs | call.template_kwargs
        kwargs.pop("tools", None)
        if call.tools:
            self._require_calls_can_be_read()
            kwargs["tools"] = call.tools
        if not call.continues:
            kwargs["add_generation_prompt"] = True
        return ChatSettings(kwargs, self._options.special_tokens_as_text is not False)

    def prompt(self, call: Call, settings: ChatSettings, turns: Sequence[Written]) -> Rendered:
        options = replace(
            self._options,
            chat_template_kwargs=settings.template_kwargs,
            special_tokens_as_text=settings.special_tokens_as_text,
        )
        if not call.messages:
            raise OptionError("messages", "must hold at least one message")
        if len(call.messages) >= self._encoder.context:
            raise self._too_long(f"has {len(call.messages)} messages")
        messages = list(self._for_template(call.messages))
        try:
            (ids,) = replace(self._encoder, options=options).encode_prompts([messages])
        except PromptTooLong as error:
            raise self._too_long(*error.parts[1:]) from None
        except PromptError as error:
            raise OptionError("messages", *error.parts[1:]) from None
        return self.history.prompt(messages, ids, turns)

    def request(self, call: Call, settings: ChatSettings, prompt: Rendered, **own: Any) -> Request:
        """``own`` are the options that the episode decides."""
        calls_end = self.tokenizer.ends_of_calls if call.tools else ()
        own |= {"n": call.n, "chat_template_kwargs": None}
        own["stop_tokens"] = sorted(self._stop_tokens.union(calls_end))
        own["stop_strings"] = [*(self._options.stop_strings or ()), *call.stop] or None
        own["min_new_tokens"] = min(self._options.min_new_tokens, own["max_new_tokens"])
        if grammar := grammar_for(call, self.history.parser, settings):
            if call.continues and call.messages[-1]["role"] == "assistant":
                problem = "cannot end with the assistant's if a tool or a schema is required"
                raise OptionError("messages", problem)
            own |= {"regex": grammar, "json_schema": None, "min_new_tokens": 0}
        try:
            return self._checker.check([prompt.ids], replace(self._options, **own))
        except PromptError as error:
            raise self._too_long(*error.parts[1:]) from None
        except OptionError as error:
            error.rename({"regex": "the schema of the response or of a tool"})
            raise

    def _for_template(self, messages: Sequence[Message]) -> Iterator[Message]:
        names: dict[str, str] = {}  # of the tools, by the ids of their calls
        for message in map(dict, messages):
            calls = message.get("tool_calls", ())
            names |= {call["id"]: call["function"]["name"] for call in calls if call["id"]}
            if message["role"] == "developer" and "developer" not in self._template:
                message["role"] = "system"
            if name := names.get(message.get("tool_call_id", "")):
                message["name"] = name
            if reasoning := message.pop("reasoning_content", None):
                is_usual = "reasoning_content" in self._template
                message["reasoning_content" if is_usual else "thinking"] = reasoning
            yield with_arguments_as(dict, message)

    def _too_long(self, *problem: str) -> Refusal:
        """Clients know the first words, which are Anthropic's and OpenAI's."""
        limit = f"This model's maximum context length is {self._encoder.context} tokens."
        message = f"prompt is too long. {limit} The prompt {''.join(problem)}"
        return Refusal(400, "context_length_exceeded", message, "messages")


class Exchange:
    """One call that has been accepted. It reads its rows as they grow."""

    def __init__(self, prompter: Prompter, call: Call, prompt: Rendered, request: Request) -> None:
        self.call, self.prompt, self.request, self._prompter = call, prompt, request, prompter
        self._told = [{"reasoning": "", "content": ""} for _ in range(call.n)]
        self._held_back = max([_HELD_BACK, *map(len, request.settings.options.stop_strings or ())])
        self.answers: list[Answer] = []

    def pieces_so_far(self, rows: Sequence[Snapshot]) -> Iterator[Piece]:
        """What the rows have gained that no later token is likely to change."""
        parser = self._prompter.history.parser
        for choice, row in enumerate(rows):
            parsed = parser.parse(row.completion, row.prompt, self.call.tools)
            reasoning, content = parsed.reasoning or "", parsed.content[: -self._held_back]
            if not content:
                reasoning = reasoning[: -self._held_back]
            yield from self._new(choice, "reasoning", reasoning.rstrip())
            if not (parsed.calls or content[:1].isspace()):  # beside a call, it would be stripped
                yield from self._new(choice, "content", content.rstrip())

    def last_pieces(self, rows: Sequence[Snapshot]) -> Iterator[Piece]:
        """The rest of the finished rows. It fills ``answers``."""
        history, tokenizer, call = self._prompter.history, self._prompter.tokenizer, self.call
        for choice, row in enumerate(rows):
            cut = tokenizer.decode(row.completion)[len(row.text or "") :]
            tools = call.tools if call.tool_choice != "none" else ()
            parsed = history.parser.read(row.completion, row.prompt, tools, cut)
            yield from self._new(choice, "reasoning", parsed.reasoning or "", is_last=True)
            yield from self._new(choice, "content", parsed.content, is_last=True)
            calls = []
            for number, each in enumerate(parsed.calls[:1] if call.is_one_call else parsed.calls):
                # Some templates put the id in the prompt, and Mistral's wants nine characters.
                name = f"{self.request.seeds[0]} {choice} {number}".encode()
                call_id = hashlib.blake2b(name).hexdigest()[:9]
                calls.append(tool_call(call_id, plain_name(each), each.arguments))
                arguments = json.dumps(each.arguments, ensure_ascii=False, default=str)
                yield Piece(choice, "call", arguments, plain_name(each), call_id)
            self.answers.append(self._answer(row, parsed, calls, cut))

    def _answer(self, row: Snapshot, parsed: Parsed, calls: list[Any], cut: str) -> Answer:
        message: Message = {"role": "assistant", "content": parsed.content}
        extras = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
        history, reason = self._prompter.history, str(row.finish_reason)
        thought = history.tokenizer.encode_continuation(parsed.reasoning or "")
        return Answer(
            row=replace(row, prompt=[]),
            message=message | {name: x for name, x in extras.items() if x},
            final_answer=parsed.final_answer,
            written=history.written(self.prompt, row.completion, parsed.content, cut),
            ending="tool_calls" if calls and reason == "stop" else reason,
            stop_string=next(filter(cut.startswith, self.call.stop), None),
            prompt_tokens=len(row.prompt),
            reasoning_tokens=min(len(thought), len(row.completion)),
        )

    def _new(self, choice: int, kind: str, text: str, *, is_last: bool = False) -> Iterator[Piece]:
        """Nothing can be taken back, as when a stray mark turns the text so far into thinking."""
        told = self._told[choice][kind]
        if (is_last or text.startswith(told)) and (new := text[common_prefix_length(text, told) :]):
            self._told[choice][kind] = text
            yield Piece(choice, kind, new)
