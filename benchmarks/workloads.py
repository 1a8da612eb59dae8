"""The prompts and limits of each workload."""

import json
from argparse import ArgumentTypeError
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

NAMES = ("uniform", "ragged", "grouped", "single", "thinking", "context", "repeat", "long")


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    new_tokens: int
    n: int = 1
    stops: tuple[int, ...] = ()
    temperature: float = 0.7
    max_batch_size: int | None = None
    max_cache_tokens: int | None = None

    @property
    def rows(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(self.n)]

    def warm_up(self) -> "Workload":
        return replace(self, prompts=[p[-8:] for p in self.prompts[:2]], new_tokens=3, n=1)

    def with_other_shapes(self) -> "Workload":
        """A GPU's warm-up. It compiles the kernels, and has none of the timed run's sizes."""
        prompts = [prompt[3:] for prompt in self.prompts]
        return replace(self, prompts=[*prompts, prompts[0][1:]], new_tokens=5)


def data_folder(name: str) -> Path:
    for file in ("instructions.jsonl", "gsm8k_train.jsonl", "gsm8k_test.jsonl"):
        if not (path := Path(name, file)).is_file():
            raise ArgumentTypeError(f"{path} is missing; docs/benchmarks.md says how to make it")
    return Path(name)


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def build(name: str, data: Path, tokenizer: Any, times: int | None = None) -> Workload:
    """Workload ``name``. With ``times``, that many times its prompts, under a fixed budget."""

    def chat(*turns: str) -> list[int]:
        roles = cycle(("user", "assistant"))
        messages = [{"role": role, "content": x} for role, x in zip(roles, turns, strict=False)]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def instructions(count: int) -> list[list[int]]:
        rows = read(data / "instructions.jsonl")
        return [chat(row["prompt"]) for row in islice(cycle(rows), count)]

    def solved(rows: list[dict[str, str]]) -> list[str]:
        return [row[key] for row in rows for key in ("question", "answer")]

    train, test = read(data / "gsm8k_train.jsonl"), read(data / "gsm8k_test.jsonl")
    stops, scale = (tokenizer.eos_token_id,), times or 1
    match name:
        case "uniform":
            workload = Workload([prompt[-32:] for prompt in instructions(32 * scale)], 64)
        case "ragged":
            workload = Workload(instructions(64 * scale), 128, stops=stops)
        case "grouped":
            prompts = [chat(*solved(train[:2]), row["question"]) for row in test[: 8 * scale]]
            workload = Workload(prompts, 128, n=8, stops=stops)
        case "single":
            workload = Workload(instructions(scale), 128)
        case "thinking":
            workload = Workload([chat(row["question"]) for row in test[: 2 * scale]], 1024, n=8)
        case "context":
            shots = (solved(train[16 * i : 16 * i + 16]) for i in range(2 * scale))
            prompts = [chat(*x, row["question"]) for x, row in zip(shots, test, strict=False)]
            workload = Workload(prompts, 128, n=8)
        case "long":
            workload = Workload(instructions(16 * scale), 1024)
        case "capped-low" | "capped-high":  # a full stop or a new line ends a row, too
            stops += (*tokenizer.encode("."), *tokenizer.encode("\n"))
            cap = 128 if name == "capped-low" else 4096
            workload = Workload(instructions(32), cap, stops=stops, max_cache_tokens=8192)
        case "repeat":
            shown = train[0]["question"]
            asked = [f"Repeat: {test[i]['question']}" for i in (4, 8)] * scale
            prompts = [chat(f"Repeat: {shown}", shown, question) for question in asked]
            workload = Workload(prompts, 128, stops=stops, temperature=0.0)
        case _:
            raise ValueError(f"unknown workload {name!r}; the workloads are {', '.join(NAMES)}")
    # The scaled workloads share one budget, so more prompts should need no more memory.
    return (
        workload if times is None else replace(workload, max_batch_size=64, max_cache_tokens=8192)
    )
