"""From gradients to new weights: clipping, the optimizer and its schedule."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rollout.distributed.fsdp import gather_whole
from rollout.errors import Diverged
from rollout.internals.torch import name_without_checkpoint_wrappers

# Adam moves a weight by about its rate. Near a typical weight of 0.03, bf16 has steps of 1e-4.
_LOWEST_BF16_RATE = 1e-4


class Updater:
    """Trains the parameters of ``models`` that require gradients.

    Args:
        models: By name. A weight is named by its model's name, a dot, and its own.
        make_optimizer: Builds the optimizer from one parameter group per model.
        group_options: For a model's name, the optimizer's arguments that apply to it alone.
        make_schedule: Builds the schedule from the optimizer. It moves on at each update.
        max_norm: The norm to which all the gradients together are clipped.
        fp32_copies: Sum gradients and update weights in fp32, and round the result for the model.
            In bf16, an update under 0.2% of a weight is otherwise lost.
    """

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        make_optimizer: Callable[[list[dict[str, Any]]], Optimizer],
        *,
        group_options: Mapping[str, Mapping[str, Any]] | None = None,
        make_schedule: Callable[[Optimizer], Any] | None = None,
        max_norm: float | None = None,
        fp32_copies: bool = False,
    ) -> None:
        self.weights: dict[str, Tensor] = {}  # what the optimizer steps
        self._copies: list[tuple[Tensor, Tensor]] = []
        groups = []
        weight: Tensor
        for prefix, model in models.items():
            group = []
            for name, weight in model.named_parameters(prefix):
                if not weight.requires_grad:
                    continue
                weight.grad = None  # a caller's model may bring one
                if fp32_copies and weight.dtype != torch.float32:
                    self._copies.append((weight, nn.Parameter(weight.detach().float())))
                    weight = self._copies[-1][1]
                self.weights[name_without_checkpoint_wrappers(name)] = weight
                group.append(weight)
            groups.append({"params": group, **(group_options or {}).get(prefix, {})})
        self.optimizer = make_optimizer(groups)
        self.schedule = make_schedule(self.optimizer) if make_schedule else None
        self.max_norm, self.updates = max_norm, 0
        self.updates_begun = 0  # in this process. It rises before any weight moves

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for weight, copy in self._copies:
            if (grad := weight.grad) is not None:
                copy.grad = grad.float() if copy.grad is None else copy.grad.add_(grad)
                weight.grad = None

    def update(self) -> dict[str, float]:
        """Apply the gradients so far. Returns their norm before clipping, and the rate used."""
        weights = [weight for weight in self.weights.values() if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in weights]
        norm = gather_whole(nn.utils.get_total_norm(gradients))
        if not norm.isfinite():
            raise Diverged(
                f"the gradient's norm is {float(norm)}, so the run has diverged. Try a lower "
                "optimizer.lr, or smaller rewards."
            )
        if self.max_norm is not None and norm > self.max_norm:
            nn.utils.clip_grads_with_norm_(weights, self.max_norm, norm)
        rate = float(self.optimizer.param_groups[0]["lr"])
        self.updates_begun += 1
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._advance(1)
        return {"grad_norm": float(norm), "lr": rate}

    def rounds_updates_away(self) -> bool:
        """Whether a bf16 weight has a rate so low that most of its updates change nothing."""
        return any(
            float(group.get("initial_lr", group["lr"])) < _LOWEST_BF16_RATE
            and any(weight.dtype == torch.bfloat16 for weight in group["params"])
            for group in self.optimizer.param_groups
        )

    def resume_at(self, updates: int) -> None:
        """Go on from loaded ``weights``. The schedule is replayed, so it needs no saved state."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # no optimizer step
            self._advance(updates)

    @torch.no_grad()
    def _advance(self, updates: int) -> None:
        for weight, copy in self._copies:
            weight.copy_(copy)
        if self.schedule is not None:
            for _ in range(updates):
                self.schedule.step()
        self.updates += updates
