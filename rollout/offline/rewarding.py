"""Rewards in the ``generate`` recipe: of rows on their way to the file, and at the run's end.

``summary.json`` and ``best.jsonl`` are made from the whole file, with a resumed run's earlier rows.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.errors import InputError, log_once, user_faults
from rollout.evaluation import PassOptions, Score
from rollout.files import write_text
from rollout.models.chat import as_messages, joined
from rollout.offline.rollout_file import Record, with_paths
from rollout.rewards.calling import Position, Reward, RewardCalls, fail_without_number
from rollout.rewards.episodes import Episode, with_failures_lowest

ROWS_PER_CALL = 32  # at least. A reward always gets all the samples of a prompt together
Rewarded = Iterator[tuple[Episode, dict[str, Any]]]  # each with more fields for its line
VERSION = 1
SUMMARY, BEST = "summary.json", "best.jsonl"


def rewarded(
    episodes: Iterable[Episode], task: Task, rewards: Sequence[Reward], first_prompt: int
) -> Rewarded:
    """``episodes`` are all those from ``first_prompt`` on. They may come in any order."""
    n, are_rewarded = task.sampling.n, bool(rewards) or task.environments.has_agent
    size, total = math.ceil(ROWS_PER_CALL / n) * n if are_rewarded else 1, len(task.examples) * n
    batch, waiting = range(first_prompt * n, total)[:size], {}
    for episode in episodes:
        waiting[episode.last_row.id] = replace(episode, group=episode.last_row.prompt_id)
        while batch and all(index in waiting for index in batch):
            whole = [waiting.pop(index) for index in batch]
            yield from _reward(whole, task, rewards) if are_rewarded else [(whole[0], {})]
            batch = range(batch.stop, total)[:size]


def _reward(episodes: list[Episode], task: Task, rewards: Sequence[Reward]) -> Rewarded:
    with closing(RewardCalls(rewards, Position())) as calls:
        calls.start_the_rest(episodes)
        calls.finish(episodes)
    fail_without_number(episodes, task.environments)
    if len(episodes) >= ROWS_PER_CALL and all(episode.score.outage for episode in episodes):
        raise InputError(
            f"a reward failed in all {len(episodes)} samples: {episodes[0].score.outage}"
        )
    for episode, total in zip(episodes, with_failures_lowest(episodes), strict=True):
        if episode.error is not None:  # its environment or its agent failed
            yield episode, {"reward": None, "rewards": {}}
            continue
        fields: dict[str, Any] = {"reward": total, "rewards": episode.score.by_name}
        if episode.score.failure is not None:
            fields["error"] = episode.score.failure
        elif episode.score.outage is not None:
            fields["left_out"] = episode.score.outage
            log_once("outage", f"A sample has no reward: {episode.score.outage}", user_faults)
        is_plain = episode.messages == [{"role": "assistant", "content": episode.whole.text}]
        if task.environments.has_turns or not is_plain:
            fields["conversation"] = episode.messages
        yield episode, fields


def write_summary(
    records: Iterable[Record], options: PassOptions, n: int, folder: Path
) -> dict[str, float]:
    """Returns its metrics: the mean of the reward and of each part, and pass@k."""
    scores = []
    for record in records:
        parts = {f"reward/{name}": value for name, value in record["rewards"].items()}
        score = Score(record["reward"], record.get("error"), by_name=record["rewards"], parts=parts)
        scores.append((record["prompt_index"], score))
    found = options.summary(scores, len(scores) // n, n, earlier={}).items()
    metrics = {name: x for name, x in found if x is not None and not name.startswith("lowest/")}
    summary = {"version": VERSION, "prompts": len(scores) // n, "samples": len(scores), **metrics}
    write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return metrics


def write_best(
    records: Iterable[Record], examples: Sequence[Example], min_reward: float | None, folder: Path
) -> int:
    """Write each prompt's best sample as a chat. Returns the number of chats."""
    lines = []
    for _, group in groupby(records, key=lambda record: record["prompt_index"]):
        scored = [x for x in group if x["reward"] is not None and "error" not in x]
        # Of equal rewards, a sample that has ended is better than one that was cut off.
        best = max(scored, key=lambda x: (x["reward"], x["finish_reason"] == "stop"), default=None)
        if best is not None and (min_reward is None or best["reward"] >= min_reward):
            lines.append(json.dumps(with_paths(_chat(best, examples), folder), default=str) + "\n")
    write_text(folder / BEST, "".join(lines))
    return len(lines)


def _chat(record: Record, examples: Sequence[Example]) -> Record:
    """In the columns that TRL's ``SFTTrainer`` reads."""
    index = record["prompt_index"]
    reply = record.get("conversation") or as_messages(record["completion"], "assistant")
    messages = joined(as_messages(examples[index].input, "user"), reply)
    for call in record.get("calls", ()):  # an agent's last call has its own history
        messages = [*messages[: call["kept_messages"]], *call["messages"], call["answer"]]
    chat = {
        "version": VERSION,
        "messages": messages,
        **{name: record[name] for name in ("prompt_index", "reward", "finish_reason")},
    }
    template_kwargs = dict(examples[index].template_kwargs)
    if tools := template_kwargs.pop("tools", None):
        chat["tools"] = tools
    if template_kwargs:
        chat["chat_template_kwargs"] = template_kwargs
    return chat
