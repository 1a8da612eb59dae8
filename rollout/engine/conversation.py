"""A finished row, as messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.engine.row import Row
from rollout.models.call_formats import Schema
from rollout.models.parsing import Parsed, TurnParser


class Conversation(list[dict[str, Any]]):
    """The messages that follow a prompt. Its type tells it from a dataset's column of that name."""


def conversation_of(
    row: Row, parser: TurnParser, schemas: Sequence[Schema]
) -> tuple[Conversation, Parsed]:
    """The row's turns and replies as chat messages, and its last turn.

    A reply that came as text or ids gets the role ``tool``. An empty reply is left out.
    """
    messages, tokens, decode = Conversation(), row.completion, parser.tokenizer.decode
    before, start, is_thinking = row.prompt, 0, False
    for place, reply in zip(row.replies, row.reply_messages, strict=True):
        if not place:
            continue
        turn = parser.parse(tokens[start : place.start], before, schemas, was_thinking=is_thinking)
        before, start, is_thinking = tokens[place.start : place.stop], place.stop, turn.is_thinking
        messages.append(turn.message())
        messages += map(dict, reply or [{"role": "tool", "content": decode(before)}])
    # The last message is cut before its stop string, as the row's text is.
    cut = decode(tokens)[len(row.text or "") :]
    turn = parser.parse(tokens[start:], before, schemas, was_thinking=is_thinking, cut=cut)
    if any(call.problem for call in turn.calls):  # as in TRL, a call that is cut off stays text
        turn = replace(turn, content=decode(tokens[start:]).removesuffix(cut), calls=[])
    messages.append(turn.message())
    return messages, turn
