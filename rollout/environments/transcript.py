"""A recipe's environment: it gets its dataset row, and the rewards get its conversations."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from rollout.engine.turns import Turn
from rollout.result import Rollouts
from rollout.rewards.calling import Conversation, RowFunction


class Environment(RowFunction):
    """``function(turn, ...)``, which may also name ``prompt`` and any of the dataset's columns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("the environment", function, own=("turn", "prompt"))

    def for_rows(
        self, prompts: Sequence[Any], columns: Sequence[Mapping[str, Any]]
    ) -> Callable[[Turn], Any]:
        """The engine's ``environment``, for a call on these rows."""

        def reply(turn: Turn) -> Any:
            row = {**columns[turn.prompt_index], "prompt": prompts[turn.prompt_index]}
            wanted = {name: x for name, x in row.items() if self.takes_all or name in self.named}
            wanted = copy.deepcopy(wanted)  # it may write to them
            if self.named["turn"].kind is inspect.Parameter.KEYWORD_ONLY:
                return self.function(turn=turn, **wanted)
            return self.function(turn, **wanted)

        return reply


class Transcript:
    """An environment that remembers its replies, since tokens do not keep their roles."""

    def __init__(self, environment: Callable[[Turn], Any]) -> None:
        self._environment = environment
        self._replies: dict[int, list[Any]] = defaultdict(list)  # by row

    def __call__(self, turn: Turn) -> Any:
        async def later(reply: Any) -> Any:
            return self._note(turn, await reply)

        reply = self._environment(turn)
        return later(reply) if inspect.isawaitable(reply) else self._note(turn, reply)

    def conversations(
        self, out: Rollouts, decode: Callable[[list[int]], str]
    ) -> list[Conversation]:
        """Each row's messages after its prompt. A reply of text or ids has the role ``tool``."""
        return [self._messages(out, index, decode) for index in range(len(out))]

    def _note(self, turn: Turn, reply: Any) -> Any:
        if hasattr(reply, "__len__") and len(reply):  # an empty one parts no turns
            self._replies[turn.index].append(copy.deepcopy(reply))
        return reply

    def _messages(
        self, out: Rollouts, index: int, decode: Callable[[list[int]], str]
    ) -> Conversation:
        messages = Conversation()
        replies = iter(self._replies[index])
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
        stop_string = decode(out.completions[index])[len((out.texts or ())[index]) :]
        messages[-1]["content"] = messages[-1]["content"].removesuffix(stop_string)
        return messages
