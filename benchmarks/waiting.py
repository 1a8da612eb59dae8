"""How much less a training step waits: for long samples (tail), and for a slow reward."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import rollout
from benchmarks import workloads
from benchmarks.measure import in_new_process
from rollout.engine.loop import DecodeLoop
from rollout.trainer.learner import Learner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, N, SECONDS_PER_SAMPLE = 4, 8, 0.5


class Totals(NamedTuple):
    forwards: int
    trained_tokens: float
    mean_length: float
    generate_seconds: float
    reward_seconds: float


def train(data: Path, steps: int, reward: dict[str, Any], keys: dict[str, Any]) -> Totals:
    """At a learning rate of 0, the update would only take time. So it is skipped."""
    forwards, real_step = 0, DecodeLoop.step

    def counted_step(loop: DecodeLoop) -> Any:
        nonlocal forwards
        forwards += 1
        return real_step(loop)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(DecodeLoop, "step", counted_step),
        patch.object(Learner, "_update", return_value={}),
    ):
        rows = rollout.fit(
            "grpo",
            policy_model=MODEL,
            tokenizer=MODEL,
            dataset={"source": data / "instructions.jsonl", "chat": True},
            rewards=[reward],
            optimizer={"_component_": "torch.optim.SGD", "lr": 0.0},
            shuffle=False,
            batch_size=BATCH_SIZE,
            n=N,
            max_generated_tokens=512,
            max_steps=steps,
            seed=0,
            device="cpu",
            output_dir=folder,
            **keys,
        ).metrics
    lengths, generate, rewarding = (
        sum(row[key] for row in rows)
        for key in ("response_length", "generate_seconds", "reward_seconds")
    )
    return Totals(forwards, lengths * BATCH_SIZE * N, lengths / steps, generate, rewarding)


def length_reward(completions: list[Any], seconds: float = 0) -> list[float]:
    time.sleep(seconds * len(completions))
    return [float(len(str(each))) for each in completions]


def tail(data: Path, groups_in_flight: list[int]) -> list[str]:
    reward = {"_component_": length_reward}
    plain, lines = in_new_process(train, data, 8, reward, {}), []
    for count in groups_in_flight:
        keys = {"partial_rollouts": True, "groups_in_flight": count}
        partial = in_new_process(train, data, 8, reward, keys)
        more_tokens = partial.trained_tokens / plain.trained_tokens
        forwards = partial.forwards / plain.forwards / more_tokens
        lines.append(
            f"tail, {count} groups in flight: {forwards:.2f} "
            f"times the forwards per trained token, and "
            f"{plain.generate_seconds / partial.generate_seconds * more_tokens:.2f} times the "
            f"speed. The mean length is {partial.mean_length:.0f} against {plain.mean_length:.0f}. "
            f"{partial} against {plain}"
        )
    return lines


def slow_reward(data: Path) -> list[str]:
    reward = {"_component_": length_reward, "seconds": SECONDS_PER_SAMPLE}
    after = in_new_process(train, data, 3, reward, {})
    beside = in_new_process(train, data, 3, reward | {"workers": 1}, {})
    together = beside.generate_seconds + beside.reward_seconds
    longer = max(after.generate_seconds, after.reward_seconds)
    return [
        f"slow-reward: {after.generate_seconds:.0f} s to generate and then "
        f"{after.reward_seconds:.0f} s to reward, against {together:.0f} s for both with a worker. "
        f"That is {together / longer:.2f} times the longer of the two."
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    cases = ("tail", "slow-reward")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--groups-in-flight", nargs="+", type=int, default=[2 * BATCH_SIZE])
    args = parser.parse_args()
    lines = tail(args.data, args.groups_in_flight) if "tail" in args.cases else []
    lines += slow_reward(args.data) if "slow-reward" in args.cases else []
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
