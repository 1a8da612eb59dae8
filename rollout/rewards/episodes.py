"""The episode, which is one attempt at one prompt. It is what gets a reward and an advantage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.data.examples import Example
from rollout.engine.snapshot import EarlierRow, Reply, Snapshot
from rollout.evaluation import Score
from rollout.models.call_formats import Schema
from rollout.models.parsing import Parsed, TurnParser


class Conversation(list[dict[str, Any]]):
    """The messages that follow a prompt. Its type tells it from a dataset's column of that name."""


@dataclass(eq=False)
class Episode:
    """The policy's rows in one attempt, which all share its reward and its ``finish_reason``."""

    example: Example
    rows: list[Snapshot]
    group: int = 0  # the episodes of one prompt have the same, and are compared with each other
    text: str = ""
    messages: Conversation = field(default_factory=Conversation)  # all that follow the prompt
    final_answer: str = ""  # what follows the last turn's thinking
    reasoning: str | None = None  # the last turn's, if ``text`` lacks it
    environment: Any = None  # its own object, with an environment_factory
    score: Score = field(default_factory=Score)
    advantage: float | None = None  # once it has been trained on: the mean over its tokens
    # With an agent: what it returned, whether it raised at a limit, and its calls if it made any.
    result: Any = None
    lacks_result: bool = False
    calls: list[dict[str, Any]] | None = None
    joined: Snapshot | None = None  # several rows, end to end

    @classmethod
    def of(cls, last: Snapshot, example: Example, parser: TurnParser) -> "Episode":
        """The episode that ends with this row."""
        row = end_to_end(last.earlier, last, parser.tokenizer.decode) if last.earlier else last
        messages, turn = conversation_of(row, parser, example.template_kwargs.get("tools") or ())
        text, reasoning = row.text or "", None
        if parser.hides_thinking:
            text, reasoning = "".join(str(x.get("content", "")) for x in messages), turn.reasoning
        elif not (row.replies or turn.calls or turn.reasoning is not None):
            messages[0]["content"] = text  # with any stop string that it keeps
        ending: Any = {"id": last.id, "finish_reason": last.finish_reason}
        rows = [*(replace(x.row, **ending) for x in last.earlier), last]
        episode = cls(example, rows, 0, text, messages, turn.final_answer, reasoning)
        return replace(episode, joined=row) if last.earlier else episode

    @property
    def whole(self) -> Snapshot:
        """All that the policy wrote and was told, as one row to read. It may lack records."""
        return self.joined or self.last_row

    @property
    def last_row(self) -> Snapshot:
        return self.rows[-1]

    @property
    def error(self) -> str | None:
        """That of its environment or its agent. No reward is called on it then."""
        return self.last_row.error

    @property
    def has_played(self) -> bool:
        """If an agent has abandoned every call, it has no tokens, and still counts in its group."""
        return bool(self.sampled_count) or self.calls is not None

    @property
    def sampled_count(self) -> int:
        return sum(row.sampled_count for row in self.rows)


def end_to_end(
    earlier: Sequence[EarlierRow], last: Snapshot, decode: Callable[[list[int]], str]
) -> Snapshot:
    whole = Snapshot(prompt=earlier[0].row.prompt, finish_reason=last.finish_reason)
    for row, reply, messages in (*earlier, EarlierRow(last, [], None)):
        offset, end = len(whole.completion), len(whole.completion) + len(row.completion)
        for own in row.replies:
            place = range(offset + own.place.start, offset + own.place.stop)
            whole.replies.append(own._replace(place=place))
        whole.replies += [Reply(range(end, end + len(reply)), messages)] if reply else []
        whole.completion += row.completion + reply
    stop_string = decode(last.completion)[len(last.text or "") :]
    whole.text = decode(whole.completion).removesuffix(stop_string)
    return whole


def with_failures_lowest(
    episodes: Sequence[Episode], totals: Sequence[float | None] | None = None
) -> list[float | None]:
    """The episodes' rewards, or these ``totals`` in their place. A policy must not gain by failing.

    So a failed episode gets at most its group's lowest reward. If no other in its group has one,
    the lowest of its part in the batch counts. If none has, it has no reward.
    """
    found = [x.score.total for x in episodes] if totals is None else list(totals)
    lowest: dict[int | str, float] = {}  # by group, and by part
    for episode, total in zip(episodes, found, strict=True):
        if total is not None and episode.score.failure is None:
            for key in (episode.group, episode.example.part):
                lowest[key] = min(total, lowest.get(key, total))
    for index, episode in enumerate(episodes):
        if episode.score.failure is not None:
            limit = lowest.get(episode.group, lowest.get(episode.example.part))
            found[index] = None if limit is None else min(found[index] or 0, limit)
    return found


def rewards_by_name(episodes: Sequence[Episode]) -> dict[str, list[float | None]]:
    """Each reward's own scores, by the same rule for failures. Other parts' episodes have none."""
    found = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.score.by_name):
        own = [episode for episode in episodes if name in episode.score.by_name]
        scores = with_failures_lowest(own, [episode.score.by_name[name] for episode in own])
        found[name] = list(map(dict(zip(own, scores, strict=True)).get, episodes))
    return found


def conversation_of(
    row: Snapshot, parser: TurnParser, schemas: Sequence[Schema]
) -> tuple[Conversation, Parsed]:
    """The row's turns and replies as chat messages, and its last turn.

    A reply that came as text or ids gets the role ``tool``. An empty reply is left out.
    """
    messages, tokens, decode = Conversation(), row.completion, parser.tokenizer.decode
    before, start, is_thinking = row.prompt, 0, False
    for place, reply, _ in row.replies:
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
