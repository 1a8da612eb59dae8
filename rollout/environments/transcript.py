"""The conversations of multi-turn rollouts, as messages."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from itertools import groupby
from typing import Any

from rollout.environments.calling import Turn
from rollout.result import Rollouts


class Conversation(list[dict[str, Any]]):
    """The messages that follow a prompt. Its type tells it from a dataset's column of that name."""


class Transcript:
    """Wraps an environment and remembers its replies, since tokens do not keep their roles."""

    def __init__(self, environment: Callable[[Turn], Any]) -> None:
        self._environment = environment
        self.replies: dict[int, list[Any]] = defaultdict(list)  # by row

    def __call__(self, turn: Turn) -> Any:
        reply = self._environment(turn)
        if inspect.isawaitable(reply):
            return self._remember_later(turn, reply)
        return self._remember(turn, reply)

    def conversations(
        self, out: Rollouts, decode: Callable[[list[int]], str]
    ) -> list[Conversation]:
        """Each row's messages after its prompt. A reply of text or ids has the role ``tool``."""
        assert out.texts is not None
        rows = zip(out.completions, out.response_mask.tolist(), out.texts, strict=True)
        return [self.conversation(index, *row, decode) for index, row in enumerate(rows)]

    def _remember(self, turn: Turn, reply: Any) -> Any:
        if hasattr(reply, "__len__") and len(reply):  # an empty reply leaves no trace in the tokens
            self.replies[turn.index].append(copy.deepcopy(reply))
        return reply

    async def _remember_later(self, turn: Turn, reply: Awaitable[Any]) -> Any:
        return self._remember(turn, await reply)

    def conversation(
        self,
        index: int,
        tokens: list[int],
        response_mask: list[bool],
        text: str,
        decode: Callable[[list[int]], str],
    ) -> Conversation:
        """That of one finished row, whose replies it then forgets."""
        messages, replies = Conversation(), iter(self.replies.pop(index, ()))
        pairs = zip(tokens, response_mask, strict=False)
        for is_sampled, run in groupby(pairs, key=lambda pair: pair[1]):
            content = decode([token for token, _ in run])
            reply: Any = None if is_sampled else next(replies)
            if isinstance(reply, Mapping):
                messages.append(dict(reply))
            elif isinstance(reply, list | tuple) and isinstance(reply[0], Mapping):
                messages += map(dict, reply)
            else:
                messages.append({"role": "assistant" if is_sampled else "tool", "content": content})
        # The last message is cut before its stop string, as the row's text is.
        stop_string = decode(tokens)[len(text) :]
        messages[-1]["content"] = messages[-1]["content"].removesuffix(stop_string)
        return messages
