"""The ``turns`` workload: an environment inside the loop, beside loops that go turn by turn."""

import argparse
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

import rollout
from benchmarks import workloads
from benchmarks.engines import LogprobRecorder
from benchmarks.measure import in_new_process
from rollout import hub, masks

ROWS, TURNS, NEW_TOKENS, TEMPERATURE = 16, 4, 512, 0.7
Chat = list[dict[str, str]]


class Game:
    def __init__(self, data: Path, name: str, device: str, rows: int = ROWS) -> None:
        self.model: Any = hub.transformers_model(name).to(device)
        self.tokenizer = hub.tokenizer(name)
        prompts = [row["prompt"] for row in workloads.read(data / "instructions.jsonl")[:rows]]
        self.chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        self.questions = [row["question"] for row in workloads.read(data / "gsm8k_test.jsonl")]
        self.options: dict[str, Any] = {"temperature": TEMPERATURE, "stop_strings": ["."]}

    def reply(self, row: int, number: int) -> Chat | None:
        if number == TURNS - 1:
            return None
        time.sleep(random.Random(index := row * (TURNS - 1) + number).random())
        return [{"role": "user", "content": self.questions[index]}]

    def encode(self, chat: Chat) -> list[int]:
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


Generate = Callable[[Game, list[list[int]], list[int], int], list[list[int]]]


def inside(game: Game, seed: int) -> int:
    return rollout.generate(
        game.model,
        game.chats,
        tokenizer=game.tokenizer,
        max_new_tokens=NEW_TOKENS,
        environment=lambda turn: game.reply(turn.index, turn.number),
        seed=seed,
        **game.options,
    ).stats.generated


def turn_by_turn(generate: Generate, game: Game, seed: int) -> int:
    """Each turn encodes the whole chats again. A turn's sleeps run at the same time."""
    chats = {row: list(chat) for row, chat in enumerate(game.chats)}
    limits, total = [len(game.encode(chat)) + NEW_TOKENS for chat in game.chats], 0
    for number in range(TURNS):
        prompts = {row: game.encode(chat) for row, chat in chats.items()}
        rooms = {row: room for row, x in prompts.items() if (room := limits[row] - len(x)) > 0}
        said = generate(game, [prompts[x] for x in rooms], [*rooms.values()], seed * TURNS + number)
        total += sum(map(len, said))
        with ThreadPoolExecutor(ROWS) as pool:
            replies = pool.map(partial(game.reply, number=number), rooms)
        texts = game.tokenizer.batch_decode(said, skip_special_tokens=True)
        chats = {
            row: [*chats[row], {"role": "assistant", "content": text}, *reply]
            for row, text, reply in zip(rooms, texts, replies, strict=True)
            if reply
        }
    return total


def ours(game: Game, prompts: list[list[int]], rooms: list[int], seed: int) -> list[list[int]]:
    options = {"tokenizer": game.tokenizer, "max_new_tokens": rooms, "seed": seed, **game.options}
    return rollout.generate(game.model, prompts, **options).completions


def transformers(
    game: Game, prompts: list[list[int]], rooms: list[int], seed: int
) -> list[list[int]]:
    torch.manual_seed(seed)
    p, device, filler = max(map(len, prompts)), game.model.device, 0  # no row samples that id
    recorder = LogprobRecorder(workloads.Workload(prompts, max(rooms)))
    ends = torch.tensor(rooms, device=device) + p
    out = game.model.generate(
        masks.pad(prompts, p, filler, left=True).to(device),
        attention_mask=masks.length_mask(list(map(len, prompts)), p, left=True).long().to(device),
        max_new_tokens=max(rooms),
        do_sample=True,
        top_k=0,
        pad_token_id=filler,
        tokenizer=game.tokenizer,
        logits_processor=[recorder],
        stopping_criteria=[lambda tokens, *_, **__: tokens.shape[1] >= ends],
        **game.options,
    )
    return [list(takewhile(filler.__ne__, row)) for row in out[:, p:].tolist()]


RUNS: dict[str, Callable[[Game, int], int]] = {
    "environment=": inside,
    "turn by turn, rollout": partial(turn_by_turn, ours),
    "turn by turn, transformers": partial(turn_by_turn, transformers),
}


def measure(name: str, args: argparse.Namespace) -> tuple[int, float]:
    game = Game(args.data, args.model, args.device)
    (transformers if "transformers" in name else ours)(game, [[5] * 8, [6] * 7], [3, 3], 0)
    start = time.perf_counter()
    return RUNS[name](game, args.seed), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.turns", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print("| loop | sampled tokens | seconds | tokens/s | environment= is so many times as fast |")
    print("| --- " * 5 + "|")
    rates = []
    for name in RUNS:
        tokens, seconds = in_new_process(measure, name, args)
        rates.append(tokens / seconds)
        figures = f"{tokens} | {seconds:.1f} | {rates[-1]:.1f} | {rates[0] / rates[-1]:.2f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
