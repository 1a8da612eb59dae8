"""The stages ``speed`` and ``peers``: generation beside transformers and vLLM, and a GRPO step."""

import random
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.engines import Setup
from benchmarks.gpu.grpo_step import SCORERS, measure_step
from benchmarks.limit import measure_rates
from benchmarks.measure import in_new_process, measure
from benchmarks.shapes import LLAMA_3_2_1B, random_model
from benchmarks.workloads import Workload
from rollout import hub

OURS = "rollout-transformers"


def synthetic(vocab: int, scale: float) -> dict[str, Workload]:
    """Random ids in the shapes of the CPU's workloads. Random weights have no use for a stop."""
    rng = random.Random(0)

    def scaled(count: int) -> int:
        return max(round(count * scale), 2)

    def ids(length: int) -> list[int]:
        return [rng.randrange(vocab) for _ in range(scaled(length))]

    ragged = [ids(min(39 + int(rng.expovariate(1 / 50)), 314)) for _ in range(scaled(64))]
    shared = ids(246)
    return {
        "wide": Workload([ids(rng.randint(100, 1024)) for _ in range(scaled(256))], scaled(512)),
        "grouped": Workload([shared + ids(rng.randint(32, 116)) for _ in range(8)], scaled(128), 8),
        "single": Workload(ragged[:1], scaled(128)),
        "long": Workload(ragged[:16], scaled(1024)),
    }


def save_model(name: str | None, device: str, folder: Path) -> int:
    """Returns the size of its vocabulary."""
    torch.set_default_dtype(torch.bfloat16)
    model = hub.transformers_model(name) if name else random_model(LLAMA_3_2_1B, device)
    model.save_pretrained(folder)  # type: ignore[operator]
    return len(model.get_input_embeddings().weight)  # type: ignore[operator]


@contextmanager
def noting_failure(what: str, failures: list[str]) -> Iterator[None]:
    """The other figures are still wanted."""
    try:
        yield
    except Exception:
        print(f"FAILED {what}\n{traceback.format_exc()}")
        failures.append(what)


def main(stage: str, device: str, model: str | None = None) -> list[str]:
    """Returns what has failed."""
    on_gpu, results, failures = device == "cuda", [], list[str]()
    cases, engines = ["wide", "grouped", "single"], [OURS, "transformers"]
    if stage == "peers":
        cases, engines = ["wide", "long"], [OURS, "transformers-continuous"]
        engines += ["vllm"] * bool(on_gpu and find_spec("vllm"))
    with tempfile.TemporaryDirectory() as scratch:
        # A process of its own keeps one engine's memory from the next. The tiny run needs none.
        run = in_new_process if on_gpu else lambda function, *arguments: function(*arguments)
        vocab = run(save_model, model, device, Path(scratch))
        setup = Setup(
            scratch, device, 256, Path(scratch), torch.bfloat16 if on_gpu else torch.float32
        )
        workloads = synthetic(vocab, 1 if on_gpu else 1 / 64)
        rates = run(measure_rates, setup.dtype, device) if stage == "speed" else None
        for name, engine in product(cases, engines):
            with noting_failure(f"{engine} on {name}", failures):
                results.append(found := run(measure, name, workloads[name], engine, setup, rates))
                share = f", {found.share:.0%} of the limit" if found.share else ""
                print(f"{name:8} {engine:24} {found.rate:8.1f} tokens/s{share}")
        grouped = workloads["grouped"]
        batch = replace(grouped, prompts=grouped.prompts[:4])  # the peer must hold all its logits
        for scorer in SCORERS if stage == "peers" else ():
            with noting_failure(f"the GRPO step with {scorer}", failures):
                print(f"A GRPO step with {scorer}: {run(measure_step, batch, scorer, setup)}")
    print(report.as_text(results, device))
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
