"""Kills small runs at random moments, and compares each resumed run with an unbroken one."""

import argparse
import json
import multiprocessing
import os
import random
import re
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.endurance import NAME, small_model
from rollout import hub
from rollout.config import cli

# Processes are forked from a server that has done the imports, so kills land in the work itself.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "benchmarks.endurance",
        "rollout.recipes.generate",
        "rollout.recipes.grpo",
        "rollout.models.transformers",
        "transformers.models.llama.modeling_llama",
        "matplotlib.backends.backend_agg",
        "numba",
    ]
)
_PATIENCE_SECONDS = 300
_KEYS = {
    "generate": (
        "--config transformers/generate model.name=model dataset.limit=24 n=2 "
        "max_generated_tokens=96 engine.max_batch_size=4"
    ),
    "grpo": (
        "--config smollm2/grpo policy_model.name=model max_steps=6 batch_size=2 n=2 "
        "max_generated_tokens=4 save_every_n_steps=2 keep_checkpoints=1 eval.limit=2 "
        "eval.every_n_steps=3"
    ),
}


def reward(*, completion_ids: list[list[int]]) -> list[float]:
    """It draws random numbers, so a resume must restore those too."""
    return [sum(ids) % 7 + random.random() for ids in completion_ids]


def run_rank(recipe: str, keys: list[str], environment: dict[str, str], folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(environment)
    with open("log.txt", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    module = import_module(f"rollout.recipes.{recipe}")
    cli.run(getattr(module, recipe), module.Config, keys)


def run(recipe: str, ranks: int, output: Path, kill_after: float | None = None) -> float | None:
    """Start or resume the run in ``output``. Returns its seconds, or ``None`` if it was killed."""
    marker = output / ("rollouts.jsonl" if recipe == "generate" else "metrics.jsonl")
    keys = [*_KEYS[recipe].split(), "seed=0", "device=cpu", f"output_dir={output.name}"]
    if recipe == "grpo":
        keys.append("rewards=[{_component_: benchmarks.kills.reward}]")
    keys.append(f"resume_from_checkpoint={marker.exists()}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    job |= {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    for rank in map(str, range(ranks)):
        arguments = recipe, keys, job | {"RANK": rank, "LOCAL_RANK": rank}, output.parent
        processes.append(_CONTEXT.Process(target=run_rank, args=arguments))
        processes[-1].start()
    start = time.monotonic()
    deadline = start + (_PATIENCE_SECONDS if kill_after is None else kill_after)
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    if any(statuses) or (kill_after is None and None in statuses):
        raise RuntimeError((output.parent / "log.txt").read_text()[-3000:])
    return None if None in statuses else time.monotonic() - start


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Its rows without their timings."""
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    varying = re.compile("second|memory")
    return [{key: x for key, x in row.items() if not varying.search(key)} for row in rows]


def is_same_run(recipe: str, resumed: Path, unbroken: Path) -> bool:
    if recipe == "generate":
        ours, theirs = (read_rows(folder / "rollouts.jsonl") for folder in (resumed, unbroken))
        # A resumed run batches its rows differently, so its logprobs are rounded differently.
        logprobs = [
            torch.tensor([x for row in rows for x in row.pop("logprobs")])
            for rows in (ours, theirs)
        ]
        return ours == theirs and torch.allclose(logprobs[0], logprobs[1], atol=2e-4, rtol=0)
    files = [
        "policy/model.safetensors",
        *(str(x.relative_to(unbroken)) for x in unbroken.glob("checkpoints/step_*/*")),
    ]
    same_files = all((resumed / x).read_bytes() == (unbroken / x).read_bytes() for x in files)
    histories = ("metrics.jsonl", "eval.jsonl")
    return same_files and all(read_rows(resumed / x) == read_rows(unbroken / x) for x in histories)


def phase_at_kill(recipe: str, output: Path) -> str:
    marker = output / ("rollouts.jsonl" if recipe == "generate" else "metrics.jsonl")
    if not marker.exists() or not marker.stat().st_size:
        return "before the first result"
    is_writing = any(output.glob("checkpoints/.step_*")) or (output / "epoch_draft").exists()
    return "while writing a checkpoint or the policy" if is_writing else "later"


def trials(recipe: str, ranks: int, kills: int, rng: random.Random, scratch: Path) -> Counter[str]:
    unbroken, output, counts = scratch / "unbroken", scratch / "resumed", Counter[str]()
    for _ in range(2):  # the first run may compile kernels, so the second is the one to time
        shutil.rmtree(unbroken, ignore_errors=True)
        seconds = run(recipe, ranks, unbroken) or 0
    while counts["kills"] < kills:
        shutil.rmtree(output, ignore_errors=True)
        while run(recipe, ranks, output, kill_after=rng.uniform(0, seconds)) is None:
            counts.update(["kills", phase_at_kill(recipe, output)])
            # A quarter of the resumed runs are killed too.
            if counts["kills"] == kills or rng.random() < 0.75:
                run(recipe, ranks, output)
                break
        counts["runs"] += 1
        counts["differ"] += not is_same_run(recipe, output, unbroken)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="split evenly among four set-ups")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, differ = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        small_model(16).save_pretrained(Path(scratch, "model"))
        hub.tokenizer(NAME).save_pretrained(Path(scratch, "model"))
        for recipe, ranks in product(_KEYS, (1, 2)):
            counts = trials(recipe, ranks, args.kills // 4, rng, Path(scratch))
            print(f"{recipe} on {ranks} processes: {dict(counts)}", flush=True)
            differ += counts["differ"]
    sys.exit(f"{differ} resumed runs differ from the unbroken one" if differ else 0)


if __name__ == "__main__":
    main()
