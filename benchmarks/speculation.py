"""Generation with a draft, beside the same call without one."""

import argparse
import os
import time
from pathlib import Path
from statistics import median
from typing import Any

import rollout
from benchmarks import workloads
from rollout import hub

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# The policy, its draft and the workload.
CASES = {
    "lookup-repeat": (SMALL, "lookup", "repeat"),
    "lookup-ragged": (SMALL, "lookup", "ragged"),
    "model-single": (LARGE, SMALL, "single"),
    "model-repeat": (LARGE, SMALL, "repeat"),
}


def compare(case: str, data: Path, device: str, rounds: int) -> str:
    """The two take turns at going first, so that a drift in the machine's speed meets both."""
    name, draft_name, workload = CASES[case]
    model = hub.transformers_model(name).to(device)
    draft = "lookup" if draft_name == "lookup" else hub.transformers_model(draft_name).to(device)
    work = workloads.build(workload, data, hub.tokenizer(name))

    def run(work: workloads.Workload, draft: Any) -> tuple[float, rollout.Rollouts]:
        start = time.perf_counter()
        options: Any = {"n": work.n, "temperature": work.temperature, "stop_tokens": work.stops}
        out = rollout.generate(
            model, work.prompts, max_new_tokens=work.new_tokens, draft=draft, seed=0, **options
        )
        return out.stats.generated / (time.perf_counter() - start), out

    run(work.warm_up(), draft)
    rates: dict[bool, list[float]] = {False: [], True: []}
    outs = {}
    for turn in range(2 * rounds):
        drafts = turn % 4 in (1, 2)
        rate, outs[drafts] = run(work, draft if drafts else None)
        rates[drafts].append(rate)
    plain, fast, stats = median(rates[False]), median(rates[True]), outs[True].stats
    same = sum(a == b for a, b in zip(*(x.completions for x in outs.values()), strict=True))
    return (
        f"| {case} | {plain:.1f} | {fast:.1f} | {fast / plain:.2f} | {stats.acceptance_rate:.0%} "
        f"of {stats.drafted} | {same} of {len(outs[True])} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print(
        "| case | tokens/s | with the draft | ratio | accepted | equal rows |\n"
        + "| --- " * 6
        + "|"
    )
    for case in args.cases:
        print(compare(case, args.data, args.device, args.rounds), flush=True)


if __name__ == "__main__":
    main()
