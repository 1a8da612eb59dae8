"""Multi-turn rollouts: a row that stops waits for its environment, while the others go on."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rollout.engine.prompts import encode, is_chat, is_surely_longer, read_images
from rollout.engine.row import Row
from rollout.environments.pending import Answer, PendingCalls, Turn
from rollout.errors import BadInput, log_once, user_faults
from rollout.models.chat import Message, ToolResults, as_parts
from rollout.models.history import Chat, ChatEncoder
from rollout.models.images import images_in
from rollout.models.parsing import TurnParser
from rollout.models.vocabulary import Vocabulary
from rollout.result import Stats

# A step with nothing to compute waits this long for a reply, so its caller can still abort a row.
_WAIT_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an environment's answer means for its row. Pipeline stages send these to each other."""

    row_id: int
    finish_reason: str | None = None  # or else the row goes on after the reply
    error: str | None = None
    tokens: Sequence[int] = ()
    messages: list[Message] | None = None  # the reply, if it came as messages
    chat: Chat | None = None  # the row's from now on
    prompt: list[int] | None = None  # if the template wrote the history anew: that of a new row
    limit: int = 0  # the most tokens of that row
    tool_calls: int = 0
    tool_errors: int = 0


class Turns:
    """The rows that wait for an environment. Only the loop's thread ever changes a row."""

    def __init__(self, vocabulary: Vocabulary, stats: Stats) -> None:
        self._vocabulary, self._stats = vocabulary, stats
        self._calls: PendingCalls[Row] = PendingCalls()
        self.waiting: dict[int, Row] = {}  # by id
        self._unasked: dict[int, Row] = {}  # those of them whose call has not started
        self._parser_for, self._encoder_for = cache(TurnParser), cache(ChatEncoder)

    def wait_if_stopped(self, row: Row) -> None:
        """If the row has just stopped and has an environment, it waits and is not finished."""
        if row.settings.options.environment is not None and row.finish_reason == "stop":
            row.finish_reason, row.is_waiting = None, True
            self.waiting[row.id] = self._unasked[row.id] = row

    def outcomes(self, *, wait: bool) -> list[Outcome]:
        """Call the environments of the rows that have begun to wait, and collect any answers."""
        for row in [row for row in self._unasked.values() if not row.is_held]:
            options = self._unasked.pop(row.id).settings.options
            assert options.environment is not None
            self._calls.start(row, options.environment, self._turn(row), options.reply_seconds)
        answers = self._calls.collect(_WAIT_SECONDS if wait else 0)
        return [self._outcome(row, answer) for row, answer in answers]

    def apply(self, outcome: Outcome) -> Row:
        """Give the outcome's row its reply, or finish it."""
        row = self.waiting[outcome.row_id]
        self.cancel(row)
        row.finish_reason, row.error = outcome.finish_reason, outcome.error
        row.chat = outcome.chat
        for counter in (row, self._stats):
            counter.tool_calls += outcome.tool_calls
            counter.tool_errors += outcome.tool_errors
        if outcome.prompt is not None:
            row.start_again(outcome.prompt, outcome.limit, [*outcome.tokens], outcome.messages)
        elif outcome.finish_reason is None:
            row.append_reply(outcome.tokens, outcome.messages)
        return row

    def cancel(self, row: Row) -> None:
        row.is_waiting = False
        self.waiting.pop(row.id, None)
        self._unasked.pop(row.id, None)
        self._calls.cancel(row)

    def close(self) -> None:
        self._calls.cancel_all()

    def _outcome(self, row: Row, answer: Answer) -> Outcome:
        if answer.error is not None:
            return Outcome(row_id=row.id, finish_reason="error", error=answer.error)
        if (reply := answer.reply) is None:
            return Outcome(row_id=row.id, finish_reason="stop")
        if parts := as_parts(reply):
            reply = [{"role": "user", "content": parts}]
        try:
            outcome = self._encoded(row, [reply] if isinstance(reply, Mapping) else reply)
        except BadInput as error:
            outcome = Outcome(row_id=row.id, finish_reason="error", error=f"the reply {error}")
        if isinstance(reply, ToolResults):
            outcome = replace(outcome, tool_calls=len(reply), tool_errors=reply.failures)
        return outcome

    def _encoded(self, row: Row, reply: Any) -> Outcome:
        """A reply that would leave the policy no token or no turn ends the row instead."""
        tokenizer = row.settings.tokenizer
        settings = row.settings.options.chat_settings(row.prompt_index)
        if is_surely_longer(reply, tokenizer, settings, row.branches[0].length + row.tokens_left):
            return Outcome(row_id=row.id, finish_reason="length")
        turn = row.completion[row.turn_start :]
        reply = read_images(reply) if is_chat(reply) else reply
        tokens = encode(reply, tokenizer, settings, after_turn=turn)
        self._vocabulary.require_has(tokens, len(images_in(row.prompt + row.completion)))
        if row.is_in_last_turn or len(tokens) >= row.tokens_left:
            return Outcome(row_id=row.id, finish_reason="length")
        are_messages = is_chat(reply) and isinstance(reply[0], Mapping)
        messages = copy.deepcopy(reply) if are_messages else None  # the environment may reuse them
        outcome = Outcome(row_id=row.id, tokens=tokens, messages=messages)
        return self._as_rendered(row, row.chat, outcome) if row.chat and messages else outcome

    def _as_rendered(self, row: Row, chat: Chat, outcome: Outcome) -> Outcome:
        """The outcome under which the policy next sees what the template makes of the chat."""
        encoder, tokens = (
            self._encoder_for(row.settings.tokenizer),
            row.completion[row.turn_start :],
        )
        settings = row.settings.options.chat_settings(row.prompt_index)
        # An environment has seen any stop string, so the message keeps it.
        parsed = encoder.parser.read(tokens, _before_turn(row), settings.tools)
        try:
            chat = encoder.after_turn(chat, tokens, parsed, outcome.messages or [], settings)
        except Exception as error:  # whatever its author chose, as after a malformed call
            problem = "The chat template refuses a conversation, which so goes on as it was sampled"
            log_once(problem, f"{problem}: {error}", user_faults)
            return outcome
        so_far = row.prompt + row.completion
        prompt = list(chat.prompt.ids) if chat.prompt else []
        if (room := len(so_far) + row.tokens_left - len(prompt)) <= 0:
            return Outcome(row_id=row.id, finish_reason="length")
        if prompt[: len(so_far)] == so_far:
            return replace(outcome, chat=chat, tokens=prompt[len(so_far) :])
        limit = min(room, row.tokens_left - len(outcome.tokens))
        return replace(outcome, chat=chat, prompt=prompt, limit=limit)

    def _turn(self, row: Row) -> Turn:
        """The turn that the row has just ended."""
        tokenizer, tokens = row.settings.tokenizer, row.completion[row.turn_start :]
        before = _before_turn(row)
        was_thinking = bool(row.replies) and row.replies[-1].interrupts_thinking
        text = None if row.text is None else row.text[row.turn_text_start :]
        options, message = row.settings.options, None
        if tokenizer is not None:
            parser, cut = self._parser_for(tokenizer), tokenizer.decode(tokens)[len(text or "") :]
            if options.has_tool_schemas or parser.hides_thinking:
                parsed = parser.parse(tokens, before, was_thinking=was_thinking, cut=cut)
                text = parsed.content if parser.hides_thinking else text
                row.is_thinking = parsed.is_thinking
            tools = options.chat_settings(row.prompt_index).tools
            message = self._encoder_for(tokenizer).parser.read(tokens, before, tools, cut).message()
        numbers = row.index, row.prompt_index, row.turn_number
        return Turn(*numbers, tokens, text, before, row.is_in_last_turn, was_thinking, message)


def _before_turn(row: Row) -> list[int]:
    """The ids of the reply that the row's latest turn answers, or else of its prompt."""
    return (
        row.completion[row.replies[-1].place.start : row.turn_start] if row.replies else row.prompt
    )
