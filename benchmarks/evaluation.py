"""The ``eleuther_eval`` recipe on GSM8K, beside the harness's own ``hf`` model."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks import workloads
from benchmarks.measure import in_new_process

MODEL, TASK = "HuggingFaceTB/SmolLM2-135M-Instruct", "gsm8k_local"


def write_task(data: Path, folder: Path) -> None:
    files = {split: str(data.absolute() / f"gsm8k_{split}.jsonl") for split in ("train", "test")}
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 2,
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 256},
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))


def timed(model_class: Any, run: Callable[[], object]) -> tuple[float, list[str]]:
    """The seconds that ``run`` spends in the class's ``generate_until``, and its answers."""
    real, found = model_class.generate_until, []

    def generate_until(self: Any, requests: Any) -> list[str]:
        warm_up = type(requests[0])("generate_until", {}, ("Two", {"max_gen_toks": 3}), 0)
        real(self, [warm_up] * 2)
        start, answers = time.perf_counter(), real(self, requests)
        found.append((time.perf_counter() - start, answers))
        return answers

    model_class.generate_until = generate_until
    run()
    return found[0]


def ours(folder: Path, limit: int, batch: int, device: str) -> tuple[float, list[str]]:
    from importlib import import_module

    from rollout.config import cli
    from rollout.offline.eleuther import RolloutLM

    recipe = import_module("rollout.recipes.eleuther_eval")
    keys = [f"tasks={TASK}", f"include_path={folder}", f"limit={limit}", f"batch_size={batch}"]
    keys += [f"device={device}", f"output_dir={folder}/{batch}", "--config=smollm2/eleuther_eval"]
    return timed(RolloutLM, lambda: cli.run(recipe.eleuther_eval, recipe.Config, keys))


def hf(folder: Path, limit: int, batch: int, device: str) -> tuple[float, list[str]]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(MODEL, dtype=torch.float32, batch_size=batch, device=device)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return timed(
        HFLM, lambda: simple_evaluate(model, tasks=[TASK], task_manager=manager, limit=limit)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evaluation", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--limit", type=int, default=32, help="questions")
    parser.add_argument("--hf-batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 1])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks"))
    args = parser.parse_args()

    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    args.output.mkdir(parents=True, exist_ok=True)
    runs = [(hf, x) for x in args.hf_batches] + [(ours, x) for x in args.batches]
    results: dict[str, tuple[float, list[str]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_task(args.data, Path(scratch))
        for run, batch in runs:
            found = in_new_process(run, Path(scratch), args.limit, batch, args.device)
            results[f"{run.__name__} at {batch}"] = found
            (args.output / "evaluation.json").write_text(json.dumps(results, indent=1))
    first, best = next(iter(results)), min(results[f"hf at {x}"][0] for x in args.hf_batches)
    print(f"| model and batch size | seconds | speed / best hf | answers equal to {first} |")
    print("| --- " * 4 + "|")
    for name, (seconds, answers) in results.items():
        equal = sum(a == b for a, b in zip(answers, results[first][1], strict=True))
        print(f"| {name} | {seconds:.0f} | {best / seconds:.2f} | {equal} of {len(answers)} |")


if __name__ == "__main__":
    main()
