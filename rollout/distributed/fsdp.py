"""Shadows of a model that FSDP2 has sharded. This is the one place that reads FSDP2's state.

To generate, a shadow gathers its own copy of the weights, so the loop makes no collective. To
train, it runs under FSDP2's hooks, which gather one layer at a time and reduce its gradients.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rollout.models.copying import copy_tree, is_fsdp, is_fsdp_hook

T = TypeVar("T")


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


class Sharding:
    """The FSDP2 modules of ``model``, which may be none. Making one runs no collective."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: list[Any] = [module for module in model.modules() if is_fsdp(module)]
        self._outer: list[nn.Module] = []
        self._reshard()  # a forward leaves the root gathered, and an update would not reach that
        self._dtypes: dict[Tensor, torch.dtype] = {}  # of each shard, in a forward
        for module in reversed(self._modules):  # a weight belongs to the innermost
            for weight in filter(is_shard, module.parameters()):
                dtype = _policy(module).param_dtype if weight.is_floating_point() else None
                self._dtypes.setdefault(weight, dtype or weight.dtype)

    def __bool__(self) -> bool:
        return bool(self._modules)

    def owns(self, weight: Tensor) -> bool:
        return weight in self._dtypes

    def dtype(self, weight: Tensor) -> torch.dtype:
        return self._dtypes.get(weight, weight.dtype)

    def device(self, weight: Any) -> torch.device:
        """Where it computes. An offloaded shard lies elsewhere."""
        if self.owns(weight) and (kind := weight.device_mesh.device_type) != weight.device.type:
            return torch.device(kind, torch.accelerator.current_device_index())
        return weight.device

    def attach(self, twins: Mapping[int, nn.Module], trained: nn.Module | None) -> None:
        """Give a shadow's modules, by the ids of the model's, what FSDP2 does around a forward.

        All but the ``trained`` layers get its casts alone: see ``around``.
        """
        inner = set(trained.modules()) if trained is not None else set()
        for module in self._model.modules() if self and trained is not None else ():
            if type(twin := twins.get(id(module))) in type(module).__mro__:  # and is no wrapper
                twin._parameters = module._parameters  # type: ignore[union-attr]
        for module in reversed(self._modules):
            twin, policy = twins[id(module)], _policy(module)
            if twin in inner:
                before, after = partial(_before, module), partial(_after, module)
            else:
                self._outer.insert(0, module)
                inputs = policy.param_dtype if policy.cast_forward_inputs else None
                if not (inputs or policy.output_dtype):
                    continue
                before, after = (
                    partial(_cast_inputs, inputs),
                    partial(_cast_output, policy.output_dtype),
                )
            twin.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            twin.register_forward_hook(after)

    def around(self, run: Callable[[], T]) -> T:
        """``run()``, as the one forward of every FSDP2 module outside the layers.

        The head runs once a chunk of tokens, so its own hooks would make more collectives on a
        rank with longer rows.
        """
        for module in self._outer:
            _before(module, module, (), {})
        result = run()
        for module in reversed(self._outer):
            _after(module, module, (), result)  # it hooks the result in place, and returns a cast
        if not torch.is_grad_enabled():
            self._reshard()
        return result

    @contextmanager
    def gathered(self, *shadows: nn.Module) -> Iterator[None]:
        """``shadows`` hold whole weights, the same for all of them. Every rank must enter."""
        whole: dict[Tensor, nn.Parameter] = {}
        places = list(self._places(*shadows))
        try:
            for held, name, weight in places:
                if weight not in whole:
                    shard = weight.detach().to(self.device(weight), self.dtype(weight))
                    whole[weight] = nn.Parameter(gather(shard), requires_grad=False)
                held[name] = whole[weight]
            yield
        finally:
            whole.clear()
            for held, name, weight in places:
                held[name] = weight

    def whole_copy(self, *, keep: bool) -> nn.Module | None:
        """The model with whole weights on the CPU, for the ranks that ``keep`` it."""
        copy, whole = copy_tree(self._model, checkpointing=False), {}
        for held, name, weight in self._places(copy):
            if weight not in whole:
                tensor = gather(weight.detach())
                whole[weight] = nn.Parameter(tensor.cpu(), weight.requires_grad) if keep else None
            held[name] = whole[weight]
        return copy.cpu() if keep else None

    def _places(self, *roots: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
        for module in (module for root in roots if self for module in root.modules()):
            for name, weight in module._parameters.items():
                if weight is not None and self.owns(weight):
                    yield module._parameters, name, weight

    def _reshard(self) -> None:
        for module in self._modules:
            module.reshard()


def gather(tensor: Any) -> Tensor:
    """All of a tensor that may be a shard. If it is one, every rank must call this."""
    if not is_shard(tensor):
        return tensor
    whole = tensor.full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


def shard_like(weight: Any, whole: Tensor) -> Tensor:
    """This rank's part of ``whole``, as ``weight`` is sharded. Another shape is replicated."""
    if not is_shard(weight):
        return whole
    from torch.distributed.tensor import distribute_tensor

    placements = weight.placements if whole.shape == weight.shape else None
    return distribute_tensor(whole, weight.device_mesh, placements, src_data_rank=None)


def _policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def _before(module: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> Any:
    for hook in filter(is_fsdp_hook, module._forward_pre_hooks.values()):
        args, kwargs = hook(module, args, kwargs)
    return args, kwargs


def _after(module: nn.Module, _: nn.Module, args: Any, output: Any) -> Any:
    for hook in filter(is_fsdp_hook, module._forward_hooks.values()):
        output = result if (result := hook(module, args, output)) is not None else output
    return output


def _cast_inputs(dtype: torch.dtype | None, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast_output(dtype: torch.dtype | None, _: nn.Module, args: Any, output: Any) -> Any:
    return _cast(dtype, output)


def _cast(dtype: torch.dtype | None, tree: Any) -> Any:
    if dtype is None:
        return tree
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
