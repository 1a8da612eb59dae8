"""The stage ``recipes``: steps of the GRPO recipe on Qwen3-0.6B's shapes, in bf16.

One run has LoRA. The other trains all the weights under FSDP2, on one rank.
"""

import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rollout
from benchmarks.gpu.speed import noting_failure
from benchmarks.shapes import QWEN3, random_model
from rollout.distributed import fsdp
from rollout.distributed.ranks import Ranks
from rollout.kernels.device import peak_memory

_PADDING = 8  # the model's ids that the tokenizer lacks
_STOPS = 128  # one token in so many ends a row, so that rows come and go as in a real run
_LARGEST_GAP = 0.05  # between the sampler's logprobs and the trainer's, on average
_SHOWN = "seconds", "generate_seconds", "response_length", "logprob_gap", "grad_norm"


def word_tokenizer(size: int) -> Any:
    inner = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w1"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="w0")


def share_of_odd_words(completions: list[str]) -> list[float]:
    return [
        sum(x[-1] in "13579" for x in text.split()) / (len(text.split()) + 1)
        for text in completions
    ]


@contextmanager
def one_rank(device: str, folder: Path) -> Iterator[Ranks]:
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    store = dist.FileStore(str(folder / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield Ranks.of(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def train(model: Any, folder: Path, **keys: Any) -> None:
    rng, device, words = random.Random(0), model.device, model.config.vocab_size - _PADDING
    prompts, length = (32, 256) if device.type == "cuda" else (2, 8)

    def prompt() -> str:
        return " ".join(f"w{rng.randrange(2, words)}" for _ in range(rng.randint(2, length)))

    @torch.no_grad()
    def logprobs(policy: Any) -> torch.Tensor:
        return rollout.score(policy, rollout.Rollouts.from_tokens([[2]], [list(range(3, 35))]))

    before = logprobs(model)
    run = rollout.fit(
        "grpo",
        policy_model=model,
        tokenizer=word_tokenizer(words),
        dataset=[prompt() for _ in range(3 * prompts)],
        rewards=[share_of_odd_words],
        stop_token_ids=list(range(0, words, _STOPS)),
        batch_size=prompts,
        max_generated_tokens=length,
        max_steps=3,
        kl_coeff=0.01,
        enable_activation_checkpointing=True,
        seed=0,
        output_dir=folder,
        **keys,
    )
    for step in run.metrics:
        print(", ".join(f"{name} {step[name]:.4g}" for name in _SHOWN))
        if not (step["grad_norm"] > 0 and step["logprob_gap"] < _LARGEST_GAP):
            raise AssertionError("a step has no gradient, or the sampler and the trainer disagree")
    if torch.equal(logprobs(run.policy), before):
        raise AssertionError("the policy has not changed")
    print(f"Peak memory so far: {peak_memory(device) / 1e9:.1f} GB")


def main(_: str, device: str) -> list[str]:
    """Returns what has failed."""
    # A checkout that is not installed has the recipes beside the package, and not inside it.
    rollout.__path__.append(str(Path(__file__).parents[2]))
    import_module("rollout.recipes.grpo")
    failures, optimizer = list[str](), {"_component_": torch.optim.AdamW, "lr": 1e-4}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with noting_failure("GRPO with LoRA", failures):
            model = random_model(QWEN3["0.6B"], device)
            train(model, folder / "lora", lora={"rank": 16}, optimizer=optimizer)
            print("passed GRPO with LoRA")
        with noting_failure("GRPO with FSDP2", failures), one_rank(device, folder) as ranks:
            model = random_model(QWEN3["0.6B"], device)
            fsdp.shard([*model.model.layers, model], model.device, ranks)
            train(model, folder / "fsdp", optimizer=optimizer)
            print("passed GRPO with FSDP2")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
