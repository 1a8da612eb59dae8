"""Run the generation workloads beside the peers, and write a table and a chart."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import openvino_peer, report, workloads
from benchmarks.engines import (
    CACHE_CHECK,
    ENGINES,
    OURS,
    PEERS,
    WITH_LORA,
    Setup,
    convert_for_ctranslate2,
)
from benchmarks.limit import measure_rates
from benchmarks.measure import in_new_process, measure, medians
from rollout import hub

SCALED = ("ragged", "grouped")
CASES = (*workloads.NAMES, "cache", "capped", *(f"{name}-scale" for name in SCALED))


def plan(case: str) -> Iterator[tuple[str, str, int | None, str]]:
    """The case's runs: a label, the workload, how many times its prompts, and the engine."""
    if case == "cache":
        yield from ((case, "uniform", None, engine) for engine in CACHE_CHECK)
    elif case == "capped":
        for engine in ("rollout-transformers", "rollout-padded"):
            yield from ((name, name, None, engine) for name in ("capped-low", "capped-high"))
    elif case.endswith("-scale"):
        name = case.removesuffix("-scale")
        yield from ((f"{name} x{times}", name, times, "rollout-transformers") for times in (1, 10))
    else:
        for engine in OURS | PEERS:
            if engine != "ctranslate2-prefix" or case in SCALED:  # elsewhere it has little to share
                yield case, case, None, engine
        if case in ("uniform", "single"):
            yield from ((case, case, None, engine) for engine in WITH_LORA)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--runs", type=int, default=1, help="engines take turns; medians count")
    parser.add_argument("--peer-batch", type=int, help="most rows a peer runs at once")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument(
        "--exporter",
        type=Path,
        default=Path(".venv-openvino/bin/optimum-cli"),
        help="what exports the model for OpenVINO",
    )
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    tokenizer = hub.tokenizer(args.model)
    runs = [run for case in args.cases for run in [*plan(case)] * args.runs]
    runs = [run for run in runs if run[-1] in args.engines]
    if args.device == "cuda":
        runs = [run for run in runs if run[-1] != "openvino"]
    needs_export = any(engine == "openvino" for *_, engine in runs)
    if needs_export and not args.exporter.is_file():
        parser.error(f"--exporter: {args.exporter} is missing; make benchmark installs it")
    args.output.mkdir(parents=True, exist_ok=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(
            args.model, args.device, args.peer_batch, Path(scratch), getattr(torch, args.dtype)
        )
        if any(engine.startswith("ctranslate2") for *_, engine in runs):
            in_new_process(convert_for_ctranslate2, args.model, setup.scratch)
        if needs_export:
            openvino_peer.export(args.model, args.exporter, setup.scratch)
        for label, name, times, engine in runs:
            work = workloads.build(name, args.data, tokenizer, times)
            has_limit = args.device == "cpu" and engine in OURS and label == name
            rates = measure_rates(setup.dtype) if has_limit else None
            results.append(result := in_new_process(measure, label, work, engine, setup, rates))
            print(
                f"{label:12} {engine:25} {result.rate:6.1f} tokens/s {result.peak_mb:6.0f} MB",
                flush=True,
            )
            (args.output / "results.json").write_text(
                json.dumps(list(map(asdict, results)), indent=1)
            )
    report.write(medians(results), args.output, args.device)


if __name__ == "__main__":
    main()
