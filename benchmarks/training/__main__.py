"""Time a step of each training workload beside its peer, and write a table."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks import workloads
from benchmarks.measure import in_new_process
from benchmarks.training.trainers import TRAINERS, measure
from benchmarks.training.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--cases", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks"))
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    args.output.mkdir(parents=True, exist_ok=True)
    lines = ["| workload | trainer | seconds a step | each | speed / best peer | peak GB |"]
    lines.append("| --- " * 6 + "|")
    for case in args.cases:
        seconds, peers = {}, ["torchtune"] if case == "ppo" else ["trl", "trl-continuous"]
        for trainer in (*peers, f"{peers[0]}+rollout", "rollout", "rollout-invariant"):
            needs_a_cpu = trainer == "rollout-invariant"
            if case == "grpo-pictures" and trainer not in ("trl", "rollout"):
                continue  # the others take no images
            if trainer not in args.trainers or (needs_a_cpu and args.device != "cpu"):
                continue
            with tempfile.TemporaryDirectory() as scratch:
                config = WORKLOADS[case](args.data, Path(scratch), args.steps)
                config |= {
                    "device": args.device,
                    "dtype": args.dtype,
                    "output_dir": f"{scratch}/run",
                }
                each, peak = in_new_process(measure, trainer, config, args.steps)
            seconds[trainer] = mean(each)
            best = min((seconds[peer] for peer in peers if peer in seconds), default=None)
            ratio = f"{best / mean(each):.2f}" if best else ""
            cells = [case, trainer, f"{mean(each):.1f}", ", ".join(f"{x:.1f}" for x in each)]
            lines.append(f"| {' | '.join(cells)} | {ratio} | {peak:.1f} |")
            (args.output / "training.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
