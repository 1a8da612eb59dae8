"""Code in a model that may let tokens meet outside attention.

A forward holds many sequences end to end, so such code would give wrong logprobs with no error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rollout.kernels.reference.attention import AttentionSpec

_KNOWN_PACKAGES = {"torch", "torchtune", "transformers", "peft", "accelerate", "rollout"}


class Suspects:
    """A shadow's unknown modules and forwards, and its hooks once they have changed something."""

    def __init__(self, root: nn.Module) -> None:
        self._names: set[str] = set()
        self._taken: set[str] = set()
        self._watched: list[tuple[dict[int, Any], dict[int, Any]]] = []
        for module in root.modules():
            for code in (type(module), vars(module).get("forward")):
                if code is not None and not _is_known(code):
                    self._names.add(_name(code))
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                if unknown := {key: hook for key, hook in hooks.items() if not _is_known(hook)}:
                    self._watched.append((hooks, unknown))
                    hooks.update({key: partial(self._watch, h) for key, h in unknown.items()})

    def stop_watching(self) -> None:
        for hooks, originals in self._watched:
            hooks.update(originals)

    def take(self) -> list[str]:
        """Those that are new since the last call."""
        new, self._taken = self._names - self._taken, self._taken | self._names
        return sorted(new)

    def _watch(self, hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
        tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        # An inference tensor does not count its writes.
        versions = [None if x.is_inference() else x._version for x in tensors]
        result = hook(module, *values)
        if result is not None or None in versions or versions != [x._version for x in tensors]:
            self._names.add(f"the hook {_name(hook)}")
        return result


def attend_to_nothing(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention in which no token sees another."""
    return (q + (k + v).repeat_interleave(len(q) // len(k), dim=0)).transpose(0, 1)


def require_equal(
    first: Tensor, second: Tensor, dtype: torch.dtype, model: str, suspects: list[str]
) -> None:
    """``first`` and ``second`` are the logits of one token among different neighbours."""
    # Equal shapes give equal rounding, except where a router regroups the tokens.
    rounding = max(1e-5, 2 * torch.finfo(dtype).eps) * first.abs().max()
    if (first - second).abs().max() > rounding:
        raise ValueError(
            f"model: {model} is not supported, because a token's logits depend on its neighbours "
            f"outside attention, or on its place in the batch. Look at {', '.join(suspects)}."
        )


def _is_known(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES


def _name(code: Any) -> str:
    return getattr(code, "__qualname__", type(code).__name__)
