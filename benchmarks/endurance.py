"""Memory over 500 calls on one engine, and over a run of 100,000 prompts that is killed halfway."""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rollout
from benchmarks.measure import in_new_process
from rollout import hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_model(width: int) -> Any:
    """Two layers of random weights, with SmolLM2's vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": width // 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(NAME, num_hidden_layers=2, **sizes, **heads)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def many_calls() -> str:
    def fail(rows: Any, logits: torch.Tensor) -> torch.Tensor:
        raise RuntimeError

    model, rng, sizes, gap = small_model(128), random.Random(0), [], 0.0
    engine, optimizer = rollout.Engine(model), torch.optim.SGD(model.parameters(), lr=0.01)
    for call in range(1, 501):
        prompts = [rng.choices(range(1000), k=rng.randint(1, 200)) for _ in range(4)]
        if call % 4 == 1:
            with suppress(RuntimeError):
                engine.generate(prompts, max_new_tokens=8, logits_processors=[fail])
        elif call % 4 == 2:
            list(islice(engine.stream(prompts, max_new_tokens=8), 9))
        else:
            out = engine.generate(prompts, max_new_tokens=8, n=2)
            logprobs = rollout.score(model, out)
            gap = max(gap, (logprobs - out.logprobs).abs().max().item())
            logprobs.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    peaks = ", ".join(f"{max(sizes[i : i + 100]):.0f}" for i in range(0, 500, 100))
    return f"The most MB between calls, in each 100: {peaks}. The largest logprob gap: {gap:.1e}"


def watch(command: list[str], path: Path, rows: int | None) -> list[float]:
    """Its resident MB once it writes, ten times a second. It is killed after so many ``rows``."""
    sizes, written = [], 0
    start = path.stat().st_size if path.exists() else 0
    with (
        tempfile.TemporaryFile() as log,
        psutil.Popen(command, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None and (rows is None or written < rows):
            time.sleep(0.1)
            if path.exists() and path.stat().st_size > start:
                sizes.append(process.memory_info().rss / 1e6)
                with path.open("rb") as file:
                    file.seek(start)
                    written, start = written + file.read().count(b"\n"), file.tell()
        if process.poll():
            log.seek(0)
            raise RuntimeError(log.read().decode())
        if process.poll() is None:
            process.kill()
    return sizes


def many_prompts(count: int, folder: Path) -> str:
    (folder / "prompts.txt").write_text("".join(f"Tell me about {i}.\n" for i in range(count)))
    path = folder / str(count) / "rollouts.jsonl"
    command = [str(Path(sys.executable).with_name("tune")), "run", "rollout/recipes/generate"]
    command += ["--config", "transformers/generate", f"model.name={folder / 'model'}"]
    command += [f"dataset.source={folder / 'prompts.txt'}", f"output_dir={path.parent}"]
    command += ["max_generated_tokens=2", "device=cpu"]
    first = watch(command, path, count // 2)
    kept = path.read_bytes().rpartition(b"\n")[0]
    second = watch([*command, "resume_from_checkpoint=true"], path, None)
    whole = path.read_bytes()
    found = [(x["prompt_index"], x["prompt"]) for x in map(json.loads, whole.splitlines())]
    if found != [(i, f"Tell me about {i}.") for i in range(count)] or not whole.startswith(kept):
        raise RuntimeError("a row was lost, doubled or changed")
    parts = [x for sizes in (first, second) for x in (sizes[: len(sizes) // 2 + 1], sizes)]
    peaks = ", ".join(f"{max(part):.0f}" for part in parts)
    return (
        f"{count:,} prompts, killed after {len(kept.splitlines()):,}: every row once. The most MB "
        f"up to each quarter, counted afresh after the kill: {peaks}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    print(in_new_process(many_calls), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        small_model(16).save_pretrained(Path(scratch, "model"))
        hub.tokenizer(NAME).save_pretrained(Path(scratch, "model"))
        for count in args.prompts:
            print(many_prompts(count, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
