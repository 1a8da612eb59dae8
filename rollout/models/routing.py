"""Which experts each token is sent to: noting a forward's choices, and making the same ones again.

Every family's router ends in a ``topk`` or a ``max`` over its experts' scores. A replay changes the
result of that call alone, so the weights still come from the router's own code, with gradients.

A *routing* is ``[t, layers, k]``. A layer without experts has zeros there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollout.errors import InputError, ModelError
from rollout.models.attention import AttentionHandler, Router

_ROUTER_NAMES = ("Router", "Gate", "Gating")  # the ends of their classes' names
_ROUTER_METHOD = "route_tokens_to_experts"  # with which some modules choose, in place of a router
_SELECTIONS = (torch.topk, Tensor.topk, torch.max, Tensor.max)


def take_over_routers(layers: nn.ModuleList, handler: AttentionHandler) -> bool:
    """Make each router call a forward's ``route``. Returns whether there is any router."""

    def run(router: Router, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if handler.route is None:
            return own(*arguments, **keywords)
        return handler.route(router, partial(own, *arguments, **keywords))

    found = False
    for index, layer in enumerate(layers):
        modules = dict(layer.named_modules())
        if not any("expert" in path for path in modules):
            continue
        for path, module in modules.items():
            method = "forward" if type(module).__name__.endswith(_ROUTER_NAMES) else _ROUTER_METHOD
            if hasattr(module, method):
                setattr(module, method, partial(run, Router(index, path), getattr(module, method)))
                found = True
    return found


class Recording:
    """The ``route`` of a forward whose choices are to be kept."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._chosen: dict[int, list[Tensor]] = defaultdict(list)  # by layer
        self._experts = 0

    def __call__(self, router: Router, run: Callable[[], Any]) -> Any:
        with _Selections() as selections:
            result = run()
        for selection in selections.of_experts():
            self._chosen[router.layer].append(selection.indices)
            self._experts = max(self._experts, selection.width)
        return result

    def routing(self) -> Tensor | None:
        """``None`` if no router has run, as on a pipeline stage of dense layers."""
        if not self._chosen:
            return None
        by_layer = {i: x[0] if len(x) == 1 else torch.cat(x, 1) for i, x in self._chosen.items()}
        if len({x.shape for x in by_layer.values()}) > 1:
            raise ModelError("its layers choose different numbers of experts, so none can be kept")
        dense = torch.zeros_like(next(iter(by_layer.values())))
        routing = torch.stack([by_layer.get(index, dense) for index in range(self._layers)], dim=1)
        return routing.to(torch.uint8 if self._experts <= 256 else torch.int16)


class Replay:
    """The ``route`` that sends the tokens which ``is_kept [t]`` where ``routing`` says."""

    def __init__(self, routing: Tensor, is_kept: Tensor, device: torch.device) -> None:
        self._highest = int(routing.max())
        self._routing, self._is_kept = routing.to(device), is_kept.to(device)
        self.would_differ = torch.zeros_like(self._is_kept)  # in any layer, with its own choice
        self._taken = [0] * routing.shape[1]  # how many of a layer's k its routers have claimed
        # A checkpointed layer runs again in the backward pass.
        self._forced: dict[Router, dict[int, Tensor]] = {}

    def __call__(self, router: Router, run: Callable[[], Any]) -> Any:
        # Not under no_grad: autocast and peft would cache weights without gradients for the replay.
        with _Selections() as free:
            run()
        if router not in self._forced:
            self._forced[router] = self._to_force(router.layer, free)
        with _Selections(self._forced[router]):
            return run()

    def require_used(self) -> None:
        if set(self._taken) - {0} != {self._routing.shape[2]}:
            raise other_model()

    def _to_force(self, layer: int, free: "_Selections") -> dict[int, Tensor]:
        """The indices that each of the router's calls must give, by its number."""
        if not (final := free.of_experts()):
            return {}
        own = torch.cat([each.indices for each in final], dim=1)
        start, self._taken[layer] = self._taken[layer], self._taken[layer] + own.shape[1]
        kept = self._routing[:, layer, start : self._taken[layer]].long()
        if kept.shape != own.shape or self._highest >= final[0].width:
            raise other_model()
        kept = kept.where(self._is_kept[:, None], own)
        self.would_differ |= (kept.sort().values != own.sort().values).any(1)
        parts = kept.split([each.indices.shape[1] for each in final], dim=1)
        forced = {each.number: part for each, part in zip(final, parts, strict=True)}
        # Some routers first choose groups of experts. A kept one's score must outlast that.
        for each in free.calls[: -len(final)]:
            if each.ndim == 2:
                every = torch.arange(each.width, device=own.device)
                forced[each.number] = every.expand(len(own), -1)
        return forced


def other_model() -> InputError:
    return InputError(
        "out has the routing of a model with other layers or experts. To replay the rest, pass "
        "dataclasses.replace(out, routing=None)."
    )


class _Selection(NamedTuple):
    number: int  # among the router's calls
    ndim: int  # of the scores
    width: int  # how many there were to choose from
    indices: Tensor  # [t, k]


class _Selections(TorchFunctionMode):
    """Notes each ``topk`` and ``max`` of the block, and gives those in ``forced`` other indices."""

    def __init__(self, forced: dict[int, Tensor] | None = None) -> None:
        self._forced = forced or {}
        self.calls: list[_Selection] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in _SELECTIONS or not isinstance(result, tuple):
            return result
        (values, indices), scores, number = result, args[0], len(self.calls)
        rows = scores.shape[:-1]
        if number in self._forced:
            chosen = self._forced[number].unflatten(0, rows)
            values, indices = scores.gather(-1, chosen), chosen
            if result[1].ndim < scores.ndim:  # a max that drops its dimension
                values, indices = values.squeeze(-1), indices.squeeze(-1)
        flat = indices.reshape(rows.numel(), -1)
        self.calls.append(_Selection(number, scores.ndim, scores.shape[-1], flat))
        return type(result)((values, indices))

    def of_experts(self) -> Sequence[_Selection]:
        """The last calls, which are among all the experts. Most routers make just one."""
        last = self.calls[::-1]
        return list(takewhile(lambda x: x[1:3] == last[0][1:3], last))[::-1]
