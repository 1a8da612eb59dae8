"""Multi-turn rollouts: a row that stops waits for its environment, while the others go on."""

from collections.abc import Mapping
from typing import Any

from rollout.engine.detokenizer import decode_whole
from rollout.engine.prompts import encode_reply, is_surely_longer
from rollout.engine.row import Row
from rollout.environments.calling import Answer, PendingCalls, Turn
from rollout.errors import BadInput

# A step with nothing to compute waits this long for a reply, so its caller can still abort a row.
_WAIT_SECONDS = 0.05


class Turns:
    """The rows that wait for an environment. Only the loop's thread ever changes a row."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._calls: PendingCalls[Row] = PendingCalls()

    def ask_if_stopped(self, row: Row) -> None:
        """If the row has just stopped and has an environment, it waits and is not finished."""
        options = row.settings.options
        if options.environment is not None and row.finish_reason == "stop":
            row.finish_reason, row.is_waiting = None, True
            self._calls.start(row, options.environment, _turn(row), options.environment_timeout)

    def collect_replies(self, *, wait: bool) -> list[Row]:
        """The rows whose environments have answered. Each has gained a reply or has finished."""
        answers = self._calls.collect(_WAIT_SECONDS if wait else 0)
        for row, answer in answers:
            row.is_waiting = False
            self._apply(row, answer)
        return [row for row, _ in answers]

    def cancel(self, row: Row) -> None:
        row.is_waiting = False
        self._calls.cancel(row)

    def close(self) -> None:
        self._calls.cancel_all()

    def _apply(self, row: Row, answer: Answer) -> None:
        if answer.error is not None:
            row.finish_reason, row.error = "error", answer.error
        elif answer.reply is None:
            row.finish_reason = "stop"
        else:
            try:
                self._append_reply(row, answer.reply)
            except BadInput as error:
                row.finish_reason, row.error = "error", str(error)

    def _append_reply(self, row: Row, reply: Any) -> None:
        """A reply that would leave the policy no token or no turn ends the row instead."""
        tokenizer = row.settings.tokenizer
        settings = row.settings.options.chat_settings(row.prompt_index)
        if isinstance(reply, Mapping):  # a single message
            reply = [reply]
        if is_surely_longer(reply, tokenizer, settings, row.branches[0].length + row.tokens_left):
            row.finish_reason = "length"
            return
        turn = row.completion[row.turn_start :]
        tokens = encode_reply(reply, turn, tokenizer, settings, self._vocab_size)
        was_last_turn = len(row.replies) + 1 == row.settings.options.max_turns
        if was_last_turn or len(tokens) >= row.tokens_left:
            row.finish_reason = "length"
        else:
            row.append_reply(tokens)


def _turn(row: Row) -> Turn:
    """The turn that the row has just ended."""
    tokenizer, text = row.settings.tokenizer, None
    if tokenizer is not None and row.text is not None:
        earlier_text = decode_whole(tokenizer, row.completion[: row.turn_start])
        text = row.text[len(earlier_text) :]
    tokens = row.completion[row.turn_start :]
    return Turn(row.index, row.prompt_index, len(row.replies), tokens, text)
