"""What sampling replay and routing replay gain and cost.

``learning``  GRPO on a yes-or-no task under a JSON schema, with and without sampling replay
``sets``      the size of a nucleus's mask, and the error of its large sets after updates
``routing``   the logprob gap of a mixture of experts in bf16, with and without routing replay
``cost``      a step's time with and without each replay
"""

import argparse
import io
import pickle
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rollout
from benchmarks.shapes import QWEN3
from benchmarks.workloads import read
from rollout import hub
from rollout.scoring.score import replayed_scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
_ANIMALS = """cat dog horse cow sheep goat pig lion tiger bear wolf fox deer rabbit mouse rat frog
snake shark whale duck goose swan crow monkey zebra camel donkey turtle spider bee salmon giraffe
penguin dolphin squirrel parrot lizard leopard chicken"""
_THINGS = """chair table spoon fork knife car train boat bicycle lamp book pencil shirt shoe hat
door window hammer bottle cup plate clock piano guitar bridge tower carpet pillow mirror ladder
bucket candle wallet jacket basket kettle sofa truck blanket camera"""
_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"enum": ["yes", "no"]}},
    "required": ["answer"],
    "additionalProperties": False,
}


def fit(policy: Any, lr: float, **keys: Any) -> rollout.Run:
    optimizer, quiet = {"_component_": torch.optim.AdamW, "lr": lr}, io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(quiet), redirect_stderr(quiet):
        own = {"policy_model": policy, "tokenizer": MODEL, "optimizer": optimizer, "seed": 0}
        return rollout.fit("grpo", output_dir=folder, clip_grad_norm=1.0, **own | keys)


def is_right(completions: list[Any], answer: list[str]) -> list[float]:
    return [float(f'"{a}"' in x[0]["content"]) for x, a in zip(completions, answer, strict=True)]


def learning(_: Path) -> None:
    rows = [
        {"prompt": [{"role": "user", "content": f"Is a {word} an animal?"}], "answer": answer}
        for pair in zip(_ANIMALS.split(), _THINGS.split(), strict=True)
        for word, answer in zip(pair, ("yes", "no"), strict=True)
    ]
    keys = {"json_schema": _SCHEMA, "max_generated_tokens": 24, "batch_size": 8, "max_steps": 20}
    for old_logprobs in ("sampler", "trainer"):
        for replay in (True, False):
            for seed in range(3):
                run = fit(
                    MODEL,
                    2e-5,
                    dataset=rows,
                    rewards=[is_right],
                    eval={"holdout": 24, "n": 8},
                    old_logprobs=old_logprobs,
                    sampling_replay=replay,
                    seed=seed,
                    **keys,
                )
                first, last = (run.evaluations[x]["reward"] for x in (0, -1))
                setting = f"old_logprobs={old_logprobs} sampling_replay={replay} seed={seed}"
                print(f"{setting}: held-out reward {first:.2f} to {last:.2f}", flush=True)


def questions(data: Path, count: int) -> list[Any]:
    rows = read(data / "gsm8k_train.jsonl")[:count]
    return [[{"role": "user", "content": row["question"]}] for row in rows]


def by_parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 2 for ids in completion_ids]


@torch.no_grad()
def _logits(model: Any, out: rollout.Rollouts) -> torch.Tensor:
    inputs = {"attention_mask": out.attention_mask, "position_ids": out.position_ids}
    return model(out.tokens, **inputs).logits[:, out.prompt_length - 1 : -1][out.response_mask]


def sets(data: Path) -> None:
    model, tokenizer = hub.transformers_model(MODEL), hub.tokenizer(MODEL)
    options: Any = {"max_new_tokens": 64, "n": 4, "top_p": 0.95, "seed": 0}
    out = rollout.generate(
        model, questions(data, 4), tokenizer=tokenizer, keep_sampling_mask=True, **options
    )
    masks, tokens = out.sampling_mask or [], out.responses[out.response_mask]
    sizes, is_large = torch.cat([x.sizes for x in masks]), ~torch.cat([x.is_listed for x in masks])
    size = len(pickle.dumps(masks)) / len(tokens)
    print(f"{size:.0f} bytes a token, and {is_large.float().mean():.0%} of the sets are large")
    first = _logits(model, out)
    is_in_set = first >= first.sort(descending=True).values.gather(1, sizes[:, None].long() - 1)
    advantages = torch.randn(len(out), 1, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for updates in range(5):
        logprobs = rollout.score(model, out, replay=True)
        exact = _logits(model, out).masked_fill(~is_in_set, -torch.inf).log_softmax(1)
        exact = exact.gather(1, tokens[:, None])[:, 0]
        errors = (logprobs.detach()[out.response_mask] - exact).abs()[is_large]
        moved = (exact - out.sampling_logprobs[out.response_mask]).abs()[is_large].mean()
        found = f"mean {errors.mean():.1e}, largest {errors.max():.1e}"
        print(
            f"After {updates} updates, large sets' logprobs have moved {moved:.1e}. Error: {found}"
        )
        (-advantages * logprobs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def experts() -> Any:
    """Random weights, with Qwen3's 128 experts and SmolLM2's vocabulary."""
    sizes = {"vocab_size": 49_152, "hidden_size": 512, "moe_intermediate_size": 192}
    config = AutoConfig.for_model(
        **QWEN3["30B-A3B"]
        | sizes
        | {"num_hidden_layers": 6, "num_attention_heads": 8, "head_dim": 64}
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@torch.no_grad()
def routing(data: Path) -> None:
    model, options = (
        AutoModelForCausalLM.from_pretrained(EXPERTS, dtype=torch.bfloat16),
        {"max_new_tokens": 64, "n": 4, "seed": 0},
    )
    out = rollout.generate(
        model, questions(data, 8), tokenizer=hub.tokenizer(EXPERTS), keep_routing=True, **options
    )
    scores = replayed_scores(model, out)
    for name, logprobs in (("without", rollout.score(model, out)), ("with", scores.logprobs)):
        gaps = (logprobs - out.logprobs)[out.response_mask].abs()
        print(f"logprob_gap {name} replay: mean {gaps.mean():.4f}, largest {gaps.max():.4f}")
    assert scores.rerouted is not None
    print(
        f"{scores.rerouted[out.response_mask].mean():.1%} of the tokens would be routed otherwise"
    )


def cost(data: Path) -> None:
    """Each run has a rate of 0, so that both sides sample the same tokens."""
    keys = {"dataset": questions(data, 16), "rewards": [by_parity], "max_generated_tokens": 48}
    keys |= {"batch_size": 4, "max_steps": 4}
    cases = {
        "top_p=0.95": (MODEL, "sampling_replay", {"top_p": 0.95}),
        "top_p=0.95, temperature=2": (
            MODEL,
            "sampling_replay",
            {"top_p": 0.95, "temperature": 2.0},
        ),
        "experts": (experts(), "routing_replay", {}),
    }
    for name, (policy, key, more) in reversed(cases.items()):
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for is_on in (True, False, False, True):
            steps = fit(policy, 0.0, **keys, **more, **{key: is_on}).metrics[1:]
            seconds[is_on] += [step["seconds"] for step in steps]
        on, off = (median(seconds[x]) for x in (True, False))
        ratio = sum(seconds[True]) / sum(seconds[False])
        print(
            f"{name}: {on:.2f} s a step with {key}, {off:.2f} without. In all, {ratio:.3f} times",
            flush=True,
        )


def main() -> None:
    parts = {each.__name__: each for each in (learning, sets, routing, cost)}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.replay",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the folder with gsm8k_train.jsonl")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.data)


if __name__ == "__main__":
    main()
