"""From gradients to new weights: clipping, the optimizer and its schedule."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rollout.distributed.fsdp import gather_whole, is_shard
from rollout.errors import Diverged
from rollout.internals.torch import name_without_checkpoint_wrappers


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
        fp32_copies: bool = True,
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
        _replace_weights(self.optimizer, dict(self._copies))  # a caller's holds the model's own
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

    def close(self) -> None:
        """Leave the optimizer with the model's own weights."""
        _replace_weights(self.optimizer, {copy: weight for weight, copy in self._copies})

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


def state_in_dtype(state: dict[str, Any], old: torch.dtype, weight: Tensor) -> dict[str, Any]:
    """An optimizer's state for a weight whose dtype was ``old``. Its moments follow the weight."""

    def follows(value: Any) -> bool:
        is_plain = type(value) is Tensor or is_shard(value)
        return is_plain and value.dtype == old and value.ndim == weight.ndim

    return {key: x.to(weight.dtype) if follows(x) else x for key, x in state.items()}


def _replace_weights(optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"] = [new.get(weight, weight) for weight in group["params"]]
    for old, weight in new.items():
        if old in optimizer.state:
            optimizer.state[weight] = state_in_dtype(optimizer.state.pop(old), old.dtype, weight)
