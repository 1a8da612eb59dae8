"""Models that FSDP2 has sharded.

To generate, a shadow all-gathers its own copy of the weights, so the decode loop runs no
collective. To train, it runs under FSDP2's hooks, which gather one layer at a time and reduce its
gradients. The collectives here run on the device mesh that the weights themselves carry.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rollout.distributed.ranks import Ranks, all_gather
from rollout.internals import torch as torch_internals
from rollout.internals.torch import fsdp_precision_policy, is_fsdp_hook, is_fsdp_module

T = TypeVar("T")


def shard(modules: Iterable[nn.Module], device: torch.device, ranks: Ranks) -> None:
    """Spread a model's layers and then the model over the ranks. Gradients are summed in fp32."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = DeviceMesh.from_group(ranks.handle, device.type)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in modules:
        for part in (*_parts_of_other_dtypes(module), module):
            fully_shard(part, mesh=mesh, mp_policy=policy)


def _parts_of_other_dtypes(module: nn.Module, dtype: Any = None) -> Iterator[nn.Module]:
    """The trained weights that FSDP2 shards together need one dtype, and a router may be fp32."""

    def trained(weights: Iterable[Tensor]) -> list[Tensor]:
        return [x for x in weights if x.requires_grad and not is_shard(x)]

    if dtype is None:
        weights = trained(module.parameters(recurse=False)) or trained(module.parameters())
        dtype = max(weights, key=Tensor.numel).dtype if weights else None
    for child in module.children():
        own, every = trained(child.parameters(recurse=False)), trained(child.parameters())
        if any(x.dtype != dtype for x in own):
            yield from _parts_of_other_dtypes(child)
            yield child
        elif any(x.dtype != dtype for x in every):
            yield from _parts_of_other_dtypes(child, dtype)


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def gather_whole(tensor: Any) -> Tensor:
    """The whole of a tensor that may be a shard. If it is one, every rank must call this."""
    if not is_shard(tensor):
        return tensor
    whole = tensor.full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


def rows_of_rank(rows: int, rank: int, ranks: int) -> range:
    """Which of a tensor's first indices FSDP2 gives to a rank."""
    per_rank = -(-rows // ranks)
    return range(min(rank * per_rank, rows), min((rank + 1) * per_rank, rows))


def shard_like(weight: Any, whole: Tensor) -> Tensor:
    """This rank's part of ``whole``, sharded as ``weight`` is. Another shape is replicated."""
    if not is_shard(weight):
        return whole
    from torch.distributed.tensor import distribute_tensor

    placements = weight.placements if whole.shape == weight.shape else None
    return distribute_tensor(whole, weight.device_mesh, placements, src_data_rank=None)


class Sharding:
    """The FSDP2 modules of ``model``, which may have none. Making one runs no collective."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._sharded: list[Any] = [module for module in model.modules() if is_fsdp_module(module)]
        self._outside_layers: list[nn.Module] = []  # those whose hooks ``run_forward`` calls
        self._output_casts: dict[nn.Module, RemovableHandle] = {}  # by the shadow's module
        self._reshard()  # a forward leaves the root gathered, and an update would not reach that
        self._compute_dtypes: dict[Tensor, torch.dtype] = {}  # by shard
        for module in reversed(self._sharded):  # a weight belongs to the innermost module
            param_dtype = fsdp_precision_policy(module).param_dtype
            for weight in filter(is_shard, module.parameters()):
                is_cast = param_dtype is not None and weight.is_floating_point()
                self._compute_dtypes.setdefault(weight, param_dtype if is_cast else weight.dtype)

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    def owns(self, weight: Tensor) -> bool:
        return weight in self._compute_dtypes

    def compute_dtype(self, weight: Tensor) -> torch.dtype:
        """The weight's dtype in a forward, under FSDP2's mixed precision."""
        return self._compute_dtypes.get(weight, weight.dtype)

    def compute_device(self, weight: Any) -> torch.device:
        """The weight's device in a forward. An offloaded shard lies elsewhere until then."""
        if self.owns(weight) and (kind := weight.device_mesh.device_type) != weight.device.type:
            return torch.device(kind, torch.accelerator.current_device_index())
        return weight.device

    def attach(self, copies: Mapping[int, nn.Module], trained_layers: nn.Module | None) -> None:
        """Give a shadow's modules what FSDP2 does around a forward.

        Args:
            copies: The shadow's modules, by the ids of the model's.
            trained_layers: The shadow's layers, if it will run a backward pass. They get FSDP2's
                own hooks. Other modules get only its casts, and ``run_forward`` does the rest.
        """
        if not self.is_sharded:
            return
        trained: set[nn.Module] = set()
        if trained_layers is not None:
            trained = set(trained_layers.modules())
            self._follow_parameters(copies)
        for module in reversed(self._sharded):
            copy = copies[id(module)]
            if copy in trained:
                hook = partial(_run_pre_hooks, module)
                copy.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
                copy.register_forward_hook(partial(_run_post_hooks, module))
            else:
                self._outside_layers.insert(0, module)
                self._add_casts(copy, fsdp_precision_policy(module))

    def leave_logits_unrounded(self, head: nn.Module) -> None:
        """Take the cast to ``output_dtype`` off the shadow's head, and off all that holds it."""
        for module, cast in self._output_casts.items():
            if head in module.modules():
                cast.remove()

    def run_forward(self, run: Callable[[], T]) -> T:
        """Call ``run`` as the one forward of every FSDP2 module outside the layers.

        The head runs once per chunk of tokens. With its own hooks, a rank with longer rows would
        make more collectives than the others.
        """
        for module in self._outside_layers:
            _run_pre_hooks(module, module, (None,), {})  # on a GPU, torch 2.11 needs an argument
        result = run()
        for module in reversed(self._outside_layers):
            # This hooks the result's backward pass in place. What it returns is only a cast.
            _run_post_hooks(module, module, (), result)
        if not torch.is_grad_enabled():
            self._reshard()
        return result

    def reaching(self, x: Tensor, weights: Callable[[], list[Tensor]], uses: bool) -> Tensor:
        """``x``, whose backward pass reaches ``weights`` on all ranks, if any rank ``uses`` them.

        FSDP2 reduces just the weights that have a gradient, so the ranks must agree on those.
        """
        if not (self.is_sharded and torch.is_grad_enabled() and (own := weights())):
            return x
        shard: Any = next(iter(self._compute_dtypes))
        used = torch.tensor(int(uses), device=x.device)
        for group in shard.device_mesh.get_all_groups():
            dist.all_reduce(used, group=group)
        return x + sum(w.flatten()[:0].sum() for w in own).to(x) if used else x  # type: ignore[union-attr]

    @contextmanager
    def gathered(
        self, *copies: nn.Module, only: Collection[Tensor] | None = None
    ) -> Iterator[None]:
        """Give these copies of the model one set of whole weights. Every rank must enter.

        Args:
            only: The weights that this rank needs. The others keep just their shapes.
        """
        whole: dict[Tensor, nn.Parameter] = {}
        places = list(self._shards_in(*copies))
        try:
            if only is not None and self.is_sharded:
                whole = self._gather_only(only)
            for table, name, weight in places:
                if weight not in whole:
                    device, dtype = self.compute_device(weight), self.compute_dtype(weight)
                    tensor = gather_whole(weight.detach().to(device, dtype))
                    whole[weight] = nn.Parameter(tensor, requires_grad=False)
                table[name] = whole[weight]
            yield
        finally:
            whole.clear()
            for table, name, weight in places:
                table[name] = weight

    def gather_to_cpu(self, copy: nn.Module, *, keep: bool) -> nn.Module | None:
        """Give a copy of the model whole weights on the CPU, on the ranks that ``keep`` it."""
        whole: dict[Tensor, nn.Parameter | None] = {}
        for table, name, weight in self._shards_in(copy):
            if weight not in whole:
                tensor = gather_whole(weight.detach())
                whole[weight] = nn.Parameter(tensor.cpu(), weight.requires_grad) if keep else None
            table[name] = whole[weight]
        return copy.cpu() if keep else None

    def _gather_only(self, wanted: Collection[Tensor]) -> dict[Tensor, nn.Parameter]:
        """Each rank sends its shard of a weight to just the ranks that want that weight."""
        weights: list[Any] = list(self._compute_dtypes)
        ranks = Ranks.of(weights[0].device_mesh.get_group())
        wishes_by_rank = all_gather([weight in wanted for weight in weights], ranks)
        whole = {}
        for weight, wishes in zip(weights, zip(*wishes_by_rank, strict=True), strict=True):
            device, dtype = self.compute_device(weight), self.compute_dtype(weight)
            own = weight.detach().to_local().to(device, dtype)
            numbers_per_row = weight.shape[1:].numel() if wishes[ranks.rank] else 0
            incoming = [
                len(rows_of_rank(len(weight), rank, ranks.size)) * numbers_per_row
                for rank in range(ranks.size)
            ]
            outgoing = [own.numel() if wish else 0 for wish in wishes]
            received = own.new_empty(sum(incoming))
            copies = own.flatten().repeat(sum(wishes))
            dist.all_to_all_single(received, copies, incoming, outgoing, ranks.handle)
            tensor = own.new_zeros(()).expand(weight.shape)
            if wishes[ranks.rank]:
                tensor = received.view(weight.shape)
            whole[weight] = nn.Parameter(tensor, requires_grad=False)
        return whole

    def _add_casts(self, module: nn.Module, policy: Any) -> None:
        """Cast the module's inputs and its output as FSDP2's mixed precision ``policy`` does."""
        input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
        if input_dtype is not None:
            hook = partial(_cast_inputs, input_dtype)
            module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        if policy.output_dtype is not None:
            hook = partial(_cast_output, policy.output_dtype)
            self._output_casts[module] = module.register_forward_hook(hook)

    def _follow_parameters(self, copies: Mapping[int, nn.Module]) -> None:
        """FSDP2 swaps the model's shards for whole weights, and the copies must see each swap."""
        for module in self._model.modules():
            copy = copies.get(id(module))
            # The entry of a wrapper is the copy of what it wraps, which has other parameters.
            if copy is not None and isinstance(module, type(copy)):
                torch_internals.share_parameter_table(copy, module)

    def _shards_in(self, *roots: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
        """Each shard, with the table and the name under which a module holds it."""
        if not self.is_sharded:
            return
        for root in roots:
            for module in root.modules():
                table = torch_internals.parameter_table(module)
                for name, weight in table.items():
                    if weight is not None and self.owns(weight):
                        yield table, name, weight

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()


def _run_pre_hooks(module: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> Any:
    hooks = torch_internals.forward_hooks(module)[0]
    for hook in filter(is_fsdp_hook, hooks.values()):
        args, kwargs = hook(module, args, kwargs) or (args, kwargs)
    return args, kwargs


def _run_post_hooks(module: nn.Module, _: nn.Module, args: Any, output: Any) -> Any:
    hooks = torch_internals.forward_hooks(module)[1]
    for hook in filter(is_fsdp_hook, hooks.values()):
        if (result := hook(module, args, output)) is not None:
            output = result
    return output


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast_output(dtype: torch.dtype, _: nn.Module, args: Any, output: Any) -> Any:
    return _cast(dtype, output)


def _cast(dtype: torch.dtype, tree: Any) -> Any:
    return torch_internals.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
