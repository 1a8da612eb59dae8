"""What a generation run with rewards writes at its end: ``summary.json`` and ``best.jsonl``.

Both are made from the whole of ``rollouts.jsonl``, so a resumed run counts its earlier rows too.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from rollout.data.examples import Example
from rollout.evaluation import PassOptions, Score
from rollout.files import write_text
from rollout.models.chat import as_messages, joined
from rollout.offline.rollout_file import Record

VERSION = 1
SUMMARY, BEST = "summary.json", "best.jsonl"


def write_summary(
    records: Iterable[Record], options: PassOptions, n: int, folder: Path
) -> dict[str, float]:
    """Returns its metrics: the mean of the reward and of each part, and pass@k."""
    scores = []
    for record in records:
        parts = {f"reward/{name}": value for name, value in record["rewards"].items()}
        score = Score(record["reward"], record.get("error"), record["rewards"], parts)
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
        rewarded = [
            record for record in group if record["reward"] is not None and "error" not in record
        ]
        # Of equal rewards, a sample that has ended is better than one that was cut off.
        best = max(
            rewarded, key=lambda x: (x["reward"], x["finish_reason"] == "stop"), default=None
        )
        if best is not None and (min_reward is None or best["reward"] >= min_reward):
            lines.append(json.dumps(_chat(best, examples), default=str) + "\n")
    write_text(folder / BEST, "".join(lines))
    return len(lines)


def _chat(record: Record, examples: Sequence[Example]) -> Record:
    """In the columns that TRL's ``SFTTrainer`` reads."""
    index = record["prompt_index"]
    reply = record.get("conversation") or as_messages(record["completion"], "assistant")
    chat = {
        "version": VERSION,
        "messages": joined(as_messages(examples[index].input, "user"), reply),
        **{name: record[name] for name in ("prompt_index", "reward", "finish_reason")},
    }
    template_kwargs = dict(examples[index].template_kwargs)
    if tools := template_kwargs.pop("tools", None):
        chat["tools"] = tools
    if template_kwargs:
        chat["chat_template_kwargs"] = template_kwargs
    return chat
