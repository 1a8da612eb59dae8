"""One GRPO step with no recipe, so that it needs only torch and transformers.

Its scoring runs through ``rollout.score``, or through the model's own padded forward as the peer.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rollout
from benchmarks.engines import Ours, Setup
from benchmarks.measure import watch_memory
from benchmarks.workloads import Workload
from rollout import hub
from rollout.advantages import grpo
from rollout.losses import clipped_objective, token_mean


@dataclass(frozen=True)
class Step:
    seconds: dict[str, float]  # by phase
    peak_mb: float  # above the weights
    mean_logprob_gap: float  # between the sampler and the scoring

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in self.seconds.items())
        return f"{phases}, peak {self.peak_mb:.0f} MB, logprob gap {self.mean_logprob_gap:.4f}"


def padded_logprobs(model: Any, out: rollout.Rollouts) -> Tensor:
    r = out.responses.shape[1]
    inputs = {"attention_mask": out.attention_mask, "position_ids": out.position_ids}
    logits = model(out.tokens, **inputs, logits_to_keep=r + 1, use_cache=False).logits[:, :-1]
    logprobs = (logits.float() / out.temperature).log_softmax(-1)
    return logprobs.gather(2, out.responses[:, :, None])[:, :, 0]


SCORERS: dict[str, Any] = {"rollout.score": rollout.score, "padded forward": padded_logprobs}


def measure_step(work: Workload, scorer: str, setup: Setup) -> Step:
    """The step after a warm-up on other shapes, as every step of a real run has new ones."""
    model = Ours(hub.transformers_model, "auto", setup).model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    peak_mb, seconds = watch_memory(setup.device), dict[str, float]()

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if setup.device == "cuda":
            torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - start

    for each in (work.with_other_shapes(), work):
        with phase("generate"):
            options: Any = {"max_new_tokens": each.new_tokens, "n": each.n, "seed": 0}
            out = rollout.generate(model, each.prompts, temperature=each.temperature, **options)
        rewards = (out.responses % 2).float().mean(1)
        advantages = grpo(rewards=rewards, groups=out.prompt_index)[:, None]
        with phase("score and backward"):
            logprobs = SCORERS[scorer](model, out)
            losses, _ = clipped_objective((logprobs - out.logprobs).exp(), advantages, 0.2)
            token_mean(losses, out.response_mask).backward()
        with phase("update"):
            optimizer.step()
            optimizer.zero_grad()
    gap = (logprobs.detach() - out.logprobs)[out.response_mask].abs().mean()
    return Step(seconds, peak_mb(), float(gap))
