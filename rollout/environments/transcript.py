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
        self._replies: dict[int, list[Any]] = defaultdict(list)  # by row

    def __call__(self, turn: Turn) -> Any:
        reply = self._environment(turn)
        if inspect.isawaitable(reply):
            return self._remember_later(turn, reply)
        return self._remember(turn, reply)

    def conversations(
        self, out: Rollouts, decode: Callable[[list[int]], str]
    ) -> list[Conversation]:
        """Each row's messages after its prompt. A reply of text or ids has the role ``tool``."""
        return [self._conversation(out, index, decode) for index in range(len(out))]

    def _remember(self, turn: Turn, reply: Any) -> Any:
        if hasattr(reply, "__len__") and len(reply):  # an empty reply leaves no trace in the tokens
            self._replies[turn.index].append(copy.deepcopy(reply))
        return reply

    async def _remember_later(self, turn: Turn, reply: Awaitable[Any]) -> Any:
        return self._remember(turn, await reply)

    def _conversation(
        self, out: Rollouts, index: int, decode: Callable[[list[int]], str]
    ) -> Conversation:
        messages, replies = Conversation(), iter(self._replies[index])
        pairs = zip(out.completions[index], out.response_mask[index].tolist(), strict=False)
        for is_sampled, run in groupby(pairs, key=lambda pair: pair[1]):
            text = decode([token for token, _ in run])
            reply: Any = None if is_sampled else next(replies)
            if isinstance(reply, Mapping):
                messages.append(dict(reply))
            elif isinstance(reply, list | tuple) and isinstance(reply[0], Mapping):
                messages += map(dict, reply)
            else:
                messages.append({"role": "assistant" if is_sampled else "tool", "content": text})
        # The last message is cut before its stop string, as the row's text is.
        assert out.texts is not None
        stop_string = decode(out.completions[index])[len(out.texts[index]) :]
        messages[-1]["content"] = messages[-1]["content"].removesuffix(stop_string)
        return messages
