"""The CUDA tests, then generation beside transformers and vLLM, and then a GRPO step.

It needs torch and transformers, and no data or network. vLLM runs if it is installed.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import report
from benchmarks.engines import Setup
from benchmarks.grpo_step import SCORERS, measure_step
from benchmarks.limit import measure_rates
from benchmarks.measure import in_new_process, measure
from benchmarks.workloads import Workload
from rollout import hub

ENGINES = ("rollout-transformers", "transformers", "transformers-continuous")
LLAMA_3_2_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "tie_word_embeddings": True,
}


def synthetic(vocab: int, new_tokens: int) -> dict[str, Workload]:
    """Random ids in the shapes of the CPU's workloads. Random weights have no use for a stop."""
    rng = random.Random(0)

    def ids(length: int) -> list[int]:
        return [rng.randrange(vocab) for _ in range(length)]

    ragged = [ids(min(39 + int(rng.expovariate(1 / 50)), 314)) for _ in range(64)]
    shared = ids(246)
    return {
        "uniform": Workload([ids(32) for _ in range(32)], new_tokens // 2),
        "ragged": Workload(ragged, new_tokens),
        "grouped": Workload([shared + ids(rng.randint(32, 116)) for _ in range(8)], new_tokens, 8),
        "single": Workload(ragged[:1], new_tokens),
        "long": Workload(ragged[:16], 8 * new_tokens),
        "wide": Workload([ids(rng.randint(100, 1024)) for _ in range(256)], 4 * new_tokens),
    }


def save_model(name: str | None, folder: Path) -> int:
    """Returns the size of its vocabulary."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    model = hub.transformers_model(name) if name else LlamaForCausalLM(LlamaConfig(**LLAMA_3_2_1B))
    model.save_pretrained(folder)  # type: ignore[operator]
    return len(model.get_input_embeddings().weight)  # type: ignore[operator]


@contextmanager
def noting_failure(what: str, failures: list[str]) -> Iterator[None]:
    """The other figures are still wanted."""
    try:
        yield
    except Exception as error:
        failures.append(f"{what} failed: {error!r}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", help="by default, random weights in Llama 3.2 1B's shapes")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--cases", nargs="+", choices=[*synthetic(1, 2), "grpo"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/gpu"))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    root = Path(__file__).parents[1]
    engines, results, failures = list(ENGINES), [], []
    if args.device == "cuda":
        if subprocess.run([sys.executable, "-m", "tests.cuda"], cwd=root).returncode:
            failures.append("Some CUDA checks failed. They are listed before the figures.")
        engines += ["vllm"] * bool(find_spec("vllm"))
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        vocab = in_new_process(save_model, args.model, Path(scratch))
        setup = Setup(scratch, args.device, 256, Path(scratch), getattr(torch, args.dtype))
        workloads = synthetic(vocab, args.new_tokens)
        cases = args.cases or [*workloads, "grpo"]
        rates = in_new_process(measure_rates, setup.dtype, args.device)
        for name, engine in product([name for name in cases if name != "grpo"], engines):
            with noting_failure(f"{engine} on {name}", failures):
                results.append(in_new_process(measure, name, workloads[name], engine, setup, rates))
                print(f"{name:8} {engine:24} {results[-1].rate:8.1f} tokens/s", flush=True)
        steps = {}
        grouped = workloads["grouped"]
        batch = replace(grouped, prompts=grouped.prompts[:4])  # the peer must hold all its logits
        for scorer in SCORERS if "grpo" in cases else ():
            with noting_failure(f"the GRPO step with {scorer}", failures):
                steps[scorer] = in_new_process(measure_step, batch, scorer, setup)
    report.write(results, args.output, args.device, [report.steps_table(steps)] if steps else [])
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
