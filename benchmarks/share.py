"""The share of the machine's limit that the engine reaches, and where its time goes."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import logging

import rollout
from benchmarks import workloads
from benchmarks.limit import limit_seconds, measure_rates
from rollout import hub
from rollout.cache.paged import PagedCache
from rollout.config.devices import DTYPES
from rollout.engine.sampling import Sampler
from rollout.kernels.cpu.layers import FusedLayer
from rollout.models.shadow import Shadow

PARTS = {
    "attention": (PagedCache, "attend"),
    "the layers' other work": (FusedLayer, "__call__"),
    "forward": (Shadow, "logits"),
    "sampling": (Sampler, "start"),
}


def run(model: nn.Module, work: workloads.Workload) -> tuple[float, list[list[int]]]:
    """The seconds, and the lengths of each prompt's completions."""
    options: dict[str, Any] = {
        "n": work.n,
        "temperature": work.temperature,
        "stop_tokens": work.stops,
        "seed": 0,
    }
    start = time.perf_counter()
    out = rollout.generate(model, work.prompts, max_new_tokens=work.new_tokens, **options)
    return time.perf_counter() - start, out.lengths.view(-1, work.n).tolist()


def profile(model: nn.Module, work: workloads.Workload) -> str:
    spent: Counter[str] = Counter()

    def timed(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter_ns()
            result = real(*arguments, **keywords)
            spent[name] += time.perf_counter_ns() - start
            return result

        return call

    with ExitStack() as stack:
        for name, (owner, method) in PARTS.items():
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        whole = run(model, work)[0] * 1e9
    if not spent["the layers' other work"]:  # this model's layers are not fused
        spent["the layers' other work"] = spent["attention"]
    spent["the rest of the forward"] = spent.pop("forward") - spent["the layers' other work"]
    spent["the layers' other work"] -= spent["attention"]
    spent["the loop"] = round(whole) - spent.total()
    return ", ".join(f"{name} {each / whole:.0%}" for name, each in spent.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.share", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--cases", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--library", choices=("transformers", "torchtune"), default="transformers")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--profile", action="store_true", help="in one more run of each")
    args = parser.parse_args()

    logging.disable_progress_bar()
    tokenizer, model = hub.tokenizer(args.model), getattr(hub, f"{args.library}_model")(args.model)
    for weight in model.parameters():
        weight.data = weight.data.to(DTYPES[args.dtype])
    print("| workload | tokens/s | seconds | limit | share | GFLOP/s | GB/s | profile |")
    print("| --- " * 8 + "|")
    for name in args.cases:
        work, found = workloads.build(name, args.data, tokenizer), []
        run(model, work.warm_up())
        for _ in range(args.runs):
            with torch.no_grad():
                rates = measure_rates(DTYPES[args.dtype])
            seconds, lengths = run(model, work)
            limit = limit_seconds(model, rates, work.prompts, lengths)
            speed, machine = sum(map(sum, lengths)) / seconds, (rates.flops, rates.bandwidth)
            found.append(
                (speed, seconds, limit, 100 * limit / seconds, *(x / 1e9 for x in machine))
            )
        figures = " | ".join(f"{median(column):.1f}" for column in zip(*found, strict=True))
        print(
            f"| {name} | {figures} | {profile(model, work) if args.profile else ''} |", flush=True
        )


if __name__ == "__main__":
    main()
