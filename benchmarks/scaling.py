"""``ragged`` on one rank, on data-parallel ranks and on pipeline stages, with one thread each."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import workloads
from benchmarks.measure import resident_peak
from rollout import hub
from rollout.config.loader import Loader, ModelSource
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import Ranks, all_gather
from rollout.engine.options import EngineOptions, Options
from rollout.engine.session import Session
from rollout.models.stages import Stage
from rollout.offline.generation import generate_on_ranks


@dataclass(frozen=True)
class Result:
    seconds: float
    completions: dict[int, list[int]]  # all of them on the first rank
    weight_bytes: int
    loading_bytes: int  # the rise of the resident peak


def on_rank(rank: int, count: int, stages: int, store: str, args: argparse.Namespace) -> Result:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    work = workloads.build("ragged", args.data, hub.tokenizer(args.model))
    ranks, stage = Ranks.of(dist.group.WORLD), Stage(rank % stages, stages) if stages > 1 else None
    node = {"_component_": f"rollout.hub.{args.library}_model", "name": args.model}
    loader, before = Loader("cpu", "fp32", Path(store).parent, ranks), resident_peak()
    model = loader.load(ModelSource("model", node), stage=stage)
    loading = resident_peak() - before
    for each in (work.warm_up(), work):
        options = Options(
            max_new_tokens=each.new_tokens, temperature=0.7, stop_tokens=each.stops, seed=0
        )
        dist.barrier()
        start = time.perf_counter()
        session = Session(model, None, EngineOptions(), link=(link := StageLink(ranks, stages)))
        request, player = (
            session.checker.check(each.prompts, options),
            partial(session.stream, with_events=False),
        )
        updates: Any = generate_on_ranks(player, session.stats, request, link)
        done = {row.id: row.completion for update in updates for row in update.finished}
        seconds = max(all_gather(time.perf_counter() - start, ranks))
    dist.destroy_process_group()
    return Result(seconds, done, session.model.policy.weight_bytes, loading)


def run(count: int, stages: int, args: argparse.Namespace) -> list[Result]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(count, get_context("spawn")) as pool,
    ):
        jobs = [pool.submit(on_rank, i, count, stages, f"{scratch}/s", args) for i in range(count)]
        return [job.result() for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--library", choices=("transformers", "torchtune"), default="transformers")
    args = parser.parse_args()

    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    count = args.processes
    shapes = {"one rank": (1, 1), f"{count} ranks": (count, 1), f"{count} stages": (count, count)}
    rounds = [{name: run(*shape, args) for name, shape in shapes.items()} for _ in range(args.runs)]
    one = rounds[0]["one rank"][0]
    print("| processes | seconds | times as fast | share of the weights | MB to load | same rows |")
    print("| --- " * 6 + "|")
    for name, results in rounds[0].items():
        seconds = ", ".join(f"{each[name][0].seconds:.1f}" for each in rounds)
        gain = median(each["one rank"][0].seconds / each[name][0].seconds for each in rounds)
        shares = ", ".join(f"{x.weight_bytes / one.weight_bytes:.0%}" for x in results)
        loading = ", ".join(f"{x.loading_bytes / 1e6:.0f}" for x in results)
        same = sum(results[0].completions[i] == row for i, row in one.completions.items())
        print(f"| {name} | {seconds} | {gain:.2f} | {shares} | {loading} | {same} of 64 |")


if __name__ == "__main__":
    main()
