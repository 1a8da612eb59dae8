"""What a generation run tells its metric logger and the terminal."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout.data.examples import Example
from rollout.errors import printable
from rollout.logger import Logger
from rollout.offline.generation import Update
from rollout.offline.rollout_file import Record
from rollout.result import Stats
from rollout.terminal import INDENT, labelled, prompt_text, say

ROWS_PER_LOG = 64
LOGGED_SAMPLES, SHOWN_SAMPLES = 16, 3
_COLUMNS = ["prompt_index", "prompt", "completion", "tokens", "mean_logprob", "finish_reason"]


class Report:
    def __init__(self, logger: Logger, stats: Stats) -> None:
        self.logger, self.stats = logger, stats
        self.rows = self.stopped = self.tokens = self.errors = 0
        self.first_error = ""
        self.samples: list[dict[str, Any]] = []

    def add(self, record: Record, step: int) -> None:
        self.rows += 1
        self.stopped += record["finish_reason"] == "stop"
        self.tokens += _sampled_tokens(record)
        if record["finish_reason"] == "error":
            self.errors += 1
            self.first_error = self.first_error or record["error"]
        is_new_prompt = record["prompt_index"] not in (x["prompt_index"] for x in self.samples[-1:])
        if is_new_prompt and len(self.samples) < LOGGED_SAMPLES:
            self.samples.append(_table_row(record))
        if self.rows % ROWS_PER_LOG == 0:
            self.logger.log(self._metrics(), step)

    def finish(
        self, path: Path, step: int, scores: dict[str, float], *, show_samples: bool
    ) -> None:
        """Log the totals, the rewards' ``scores`` and the samples, and show a few of those."""
        if scores:
            self.logger.log(scores, step)
        if self.rows % ROWS_PER_LOG:
            self.logger.log(self._metrics(), step)
        self.logger.log_table("samples", self.samples, step)
        self.logger.close()  # first, or wandb's last lines would push the summary off the screen
        shown = self.samples[:SHOWN_SAMPLES] if show_samples else []
        for sample in shown:
            print("\n" + labelled("Prompt", sample["prompt"]))
            print(labelled("Reply", sample["completion"]))
            print(
                f"{INDENT}[{sample['tokens']} tokens, mean logprob {sample['mean_logprob']:.2f}, "
                f"{sample['finish_reason']}]"
            )
        say(f"\nWrote {self.rows} rollouts to {path}")
        if self.rows:
            rate = self._metrics()["tokens_per_second"]
            print(
                f"{self.stats.generated} tokens in {self.stats.seconds:.1f} s: {rate:.0f} tokens "
                "per second"
            )
        for name, value in scores.items():
            say(f"{name}: {value:.4f}")
        if self.errors:
            say(f"{self.errors} samples failed. The first: {self.first_error:.300}")
        if calls := self.stats.tool_calls:
            print(f"{self.stats.tool_errors} of {calls} tool calls failed")
        if drafted := self.stats.drafted:
            print(f"{self.stats.acceptance_rate:.0%} of {drafted} drafted tokens were accepted")

    def _metrics(self) -> dict[str, float]:
        metrics = {
            "tokens_per_second": self.stats.generated / self.stats.seconds,
            "generated_tokens": self.stats.generated,
            "prefilled_tokens": self.stats.prefilled,
            "reused_tokens": self.stats.reused,
            "response_length": self.tokens / self.rows,
            "stop_rate": self.stopped / self.rows,
            "seconds": self.stats.seconds,
        }
        if self.stats.tool_calls:
            metrics |= {"tool_calls": self.stats.tool_calls, "tool_errors": self.stats.tool_errors}
        if self.stats.drafted:
            metrics["acceptance_rate"] = self.stats.acceptance_rate
        return metrics


def _table_row(record: Record) -> dict[str, Any]:
    columns = [*_COLUMNS, "reward"] if "reward" in record else _COLUMNS
    return {column: record.get(column) for column in columns} | {
        "prompt": prompt_text(record["prompt"]),
        "tokens": (tokens := _sampled_tokens(record)),
        "mean_logprob": sum(x for row in _rows(record) for x in row["logprobs"]) / max(tokens, 1),
    }


def _sampled_tokens(record: Record) -> int:
    return sum(len(x["tokens"]) - x.get("response_mask", []).count(False) for x in _rows(record))


def _rows(record: Record) -> list[Record]:
    return [record, *record.get("later_rows", ())]


class LivePrinter:
    """Shows rows in order from ``first_row`` on. A row's text waits until those before it end."""

    def __init__(self, examples: Sequence[Example], n: int, first_row: int) -> None:
        self._examples, self._n, self._current = examples, n, first_row
        self._shown: int | None = None  # characters of the current row, once it has begun
        self._texts: dict[int, str] = defaultdict(str)  # by row
        self._finished: set[int] = set()

    def update(self, update: Update) -> None:
        for event in update.events:
            self._texts[event.index] += event.text or ""
        for episode in update.finished:  # one from another rank has had no events
            self._texts.setdefault(episode.last_row.id, episode.whole.text or "")
            self._finished.add(episode.last_row.id)
        while self._current in self._texts:
            if self._shown is None:
                prompt = prompt_text(self._examples[self._current // self._n].prompt)
                print(f"\n{labelled('Prompt', prompt)}\n{labelled('Reply', '')}", end="")
            text = self._texts[self._current]
            print(printable(text[self._shown :]), end="", flush=True)
            self._shown = len(text)
            if self._current not in self._finished:
                return
            print()
            self._finished.remove(self._current)
            del self._texts[self._current]
            self._current, self._shown = self._current + 1, None
