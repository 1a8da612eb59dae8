"""What a generation run with rewards writes at its end: ``summary.json`` and ``best.jsonl``.

Both are made from the whole of ``rollouts.jsonl``, so a resumed run counts its earlier rows too.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from rollout.data.examples import Example
from rollout.files import write_text
from rollout.offline.rollout_file import Record
from rollout.pass_at_k import PassOptions
from rollout.rewards.text import as_messages, joined

VERSION = 1
SUMMARY, BEST = "summary.json", "best.jsonl"


def write_summary(
    records: Iterable[Record], options: PassOptions, n: int, folder: Path
) -> dict[str, float]:
    """Returns its metrics: the mean of the reward and of each part, and pass@k.

    A sample that failed counts as the lowest reward, or as 0, so that failing raises no mean.
    """
    sums: dict[str, float] = defaultdict(float)
    lowest: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    prompts, samples, failures, scored = 0, 0, 0, []
    for record in records:
        prompts, samples = record["prompt_index"] + 1, samples + 1
        if "error" in record:
            failures += 1
            continue
        scored.append((record["prompt_index"], record["reward"], record["rewards"]))
        parts = {f"reward/{name}": value for name, value in record["rewards"].items()}
        for name, value in {"reward": record["reward"], **parts}.items():
            if value is not None:
                sums[name] += value
                counts[name] += 1
                lowest[name] = min(lowest[name], value)
    metrics = {x: (sums[x] + failures * lowest[x]) / (counts[x] + failures) for x in sums}
    metrics |= options.rates(scored, prompts, n)
    summary = {"version": VERSION, "prompts": prompts, "samples": samples, **metrics}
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
