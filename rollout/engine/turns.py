"""Multi-turn rollouts: a row that stops waits for its environment, while the others go on."""

import copy
import logging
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
from rollout.models.parsing import Parsed, TurnParser
from rollout.models.vocabulary import Vocabulary
from rollout.result import Stats

# A step with nothing to compute waits this long for a reply, so its caller can still abort a row.
_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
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
            return Outcome(row.id, finish_reason="error", error=answer.error)
        if (reply := answer.reply) is None:
            return Outcome(row.id, finish_reason="stop")
        if parts := as_parts(reply):
            reply = [{"role": "user", "content": parts}]
        try:
            outcome = self._encoded(row, [reply] if isinstance(reply, Mapping) else reply)
        except BadInput as error:
            outcome = Outcome(row.id, finish_reason="error", error=f"the reply {error}")
        if isinstance(reply, ToolResults):
            outcome = replace(outcome, tool_calls=len(reply), tool_errors=reply.failures)
        return outcome

    def _encoded(self, row: Row, reply: Any) -> Outcome:
        """A reply that would leave the policy no token or no turn ends the row instead."""
        tokenizer = row.settings.tokenizer
        settings = row.settings.options.chat_settings(row.prompt_index)
        if is_surely_longer(reply, tokenizer, settings, row.branches[0].length + row.tokens_left):
            return Outcome(row.id, finish_reason="length")
        reply = read_images(reply) if is_chat(reply) else reply
        tokens = encode(reply, tokenizer, settings, after_turn=row.turn)
        self._vocabulary.require_has(tokens, len(images_in(row.prompt + row.completion)))
        if row.is_in_last_turn or len(tokens) >= row.tokens_left:
            return Outcome(row.id, finish_reason="length")
        are_messages = is_chat(reply) and isinstance(reply[0], Mapping)
        messages = copy.deepcopy(reply) if are_messages else None  # the environment may reuse them
        outcome = Outcome(row.id, tokens=tokens, messages=messages)
        return self._as_rendered(row, row.chat, outcome) if row.chat and messages else outcome

    def _as_rendered(self, row: Row, chat: Chat, outcome: Outcome) -> Outcome:
        """The outcome under which the policy next sees what the template makes of the chat."""
        encoder = self._encoder_for(row.settings.tokenizer)
        settings = row.settings.options.chat_settings(row.prompt_index)
        parsed = self._as_message(row, cut="")  # the reply may answer a stop string, so that stays
        try:
            chat = encoder.after_turn(chat, row.turn, parsed, outcome.messages or [], settings)
        except Exception as error:  # a template raises whatever its author chose
            # It has taken the prompt and the reply, so it refuses what the policy wrote, such as a
            # malformed call. That is usual, and the policy must get to read the reply.
            problem = "The chat template refuses a conversation, which so goes on as it was sampled"
            log_once(problem, f"{problem}: {error}", user_faults, logging.INFO)
            return outcome
        so_far = row.prompt + row.completion
        prompt = list(chat.prompt.ids) if chat.prompt else []
        if (room := len(so_far) + row.tokens_left - len(prompt)) <= 0:
            return Outcome(row.id, finish_reason="length")
        if prompt[: len(so_far)] == so_far:
            return replace(outcome, chat=chat, tokens=prompt[len(so_far) :])
        limit = min(room, row.tokens_left - len(outcome.tokens))
        return replace(outcome, chat=chat, prompt=prompt, limit=limit)

    def _turn(self, row: Row) -> Turn:
        """The turn that the row has just ended."""
        tokens, before, was_thinking = row.turn, _before_turn(row), _was_thinking(row)
        text = message = None
        if row.text is not None:  # given a tokenizer
            text, parser = row.text[row.turn_text_start :], self._parser_for(row.settings.tokenizer)
            # This is how tools and rewards read it. They know thinking that a template does not.
            if row.settings.options.has_tool_schemas or parser.hides_thinking:
                parsed = parser.parse(tokens, before, was_thinking=was_thinking, cut=row.cut_text)
                text = parsed.content if parser.hides_thinking else text
                row.is_thinking = parsed.is_thinking
            message = self._as_message(row, row.cut_text).message()
        numbers = row.index, row.prompt_index, row.turn_number
        return Turn(*numbers, tokens, text, before, row.is_in_last_turn, was_thinking, message)

    def _as_message(self, row: Row, cut: str) -> Parsed:
        """The row's latest turn as a server reads it, so that the template can write it back."""
        parser = self._encoder_for(row.settings.tokenizer).parser
        tools = row.settings.options.chat_settings(row.prompt_index).tools
        if _was_thinking(row) and row.is_thinking:  # no mark in the turn need show that
            return parser.parse(row.turn, _before_turn(row), tools, was_thinking=True, cut=cut)
        return parser.read(row.turn, _before_turn(row), tools, cut)


def _was_thinking(row: Row) -> bool:
    return bool(row.replies) and row.replies[-1].interrupts_thinking


def _before_turn(row: Row) -> list[int]:
    """The ids of the reply that the row's latest turn answers, or else of its prompt."""
    if not row.replies:
        return row.prompt
    return row.completion[row.replies[-1].place.start : row.turn_start]
