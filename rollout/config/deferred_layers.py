"""A model whose layers get their weights one by one as they are sharded, and so is never whole.

Until then, such a weight has its shape and dtype, and takes no memory.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from rollout.distributed.fsdp import rows_of_rank
from rollout.internals.torch import buffer_table, parameter_table
from rollout.internals.transformers import weights_kept_in_fp32
from rollout.models.stages import LayerChoice, LayerPlaceholder, layers_of

_MAX_PARTS = 16  # each part reads the embedding and the head again


class DeferredLayers:
    """``read`` gives the tensors of the layer with an index, by their names within it."""

    def __init__(self, read: Callable[[int], Mapping[str, Tensor]]) -> None:
        self._read = read
        self._empty: dict[int, dict[str, Tensor]] = {}

    def empty_out(
        self,
        index: int,
        layer: nn.Module,
        dtype: torch.dtype,
        in_fp32: Collection[Tensor] = frozenset(),
    ) -> None:
        """Defer the layer's parameters, and those of its buffers that have no values."""
        empty = self._empty[index] = {}
        for path, module in layer.named_modules():
            prefix = f"{path}." if path else ""
            parameters, buffers = parameter_table(module), buffer_table(module)
            for name, old in parameters.items():
                if old is not None:
                    own = torch.float32 if old in in_fp32 else dtype
                    new = _without_memory(old, own if old.is_floating_point() else old.dtype)
                    empty[prefix + name] = parameters[name] = nn.Parameter(new, old.requires_grad)
            for name, buffer in buffers.items():
                if buffer is not None and buffer.is_meta:
                    empty[prefix + name] = buffers[name] = _without_memory(buffer, buffer.dtype)

    def fill(self, index: int) -> None:
        if empty := self._empty.pop(index, None):
            values = self._read(index)
            for name, tensor in empty.items():
                dtype = tensor.dtype if isinstance(tensor, nn.Parameter) else values[name].dtype
                tensor.data = values[name].detach().to(dtype)


def load_in_parts(
    load: Callable[[LayerChoice], nn.Module], parts: int, dtype: torch.dtype
) -> tuple[nn.Module, DeferredLayers]:
    """For a model that can be loaded with some of its layers. One such part is held at a time."""
    first = _Part(0, min(parts, _MAX_PARTS))
    model = load(first)
    layers, loaded = layers_of(model), dict[int, nn.Module]()

    def read(index: int) -> dict[str, Tensor]:
        if index not in loaded:
            every = (_Part(each, first.count) for each in range(first.count))
            part = next(each for each in every if index in each.indices(len(layers)))
            part_layers = layers_of(load(part))
            loaded.update((each, part_layers[each]) for each in part.indices(len(layers)))
        return _tensors_of(loaded.pop(index))

    deferred = DeferredLayers(read)
    for index, layer in first.removed.items():
        layers[index] = layer.train(model.training)
    kept = weights_kept_in_fp32(model, dtype)
    for index, layer in first.removed.items():
        deferred.empty_out(index, layer, dtype, kept)
    return model, deferred


def defer_mapped_layers(model: nn.Module, dtype: torch.dtype) -> DeferredLayers:
    """For weights that are mapped from their files. Casting them all now would read them all."""
    mapped = dict(enumerate(map(_tensors_of, layers_of(model))))
    deferred = DeferredLayers(mapped.pop)
    for index, layer in enumerate(layers_of(model)):
        deferred.empty_out(index, layer, dtype)
    return deferred


@dataclass
class _Part:
    """A ``LayerChoice`` of neighbouring layers."""

    index: int
    count: int
    removed: dict[int, nn.Module] = field(default_factory=dict)  # from the first model that it cut

    def indices(self, layer_count: int) -> range:
        return rows_of_rank(layer_count, self.index, self.count)

    def cut_layers(self, model: nn.Module) -> None:
        layers = layers_of(model)
        tied_names = getattr(model, "all_tied_weights_keys", None) or ()
        if any(part.isdecimal() for name in tied_names for part in name.split(".")):
            return  # layers that share weights must be loaded together
        for index in set(range(len(layers))) - set(self.indices(len(layers))):
            self.removed.setdefault(index, layers[index])
            layers[index] = LayerPlaceholder(is_later_stage=True)


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    every = {"remove_duplicate": False}
    return dict([*layer.named_parameters(**every), *layer.named_buffers(**every)])  # type: ignore[arg-type]


def _without_memory(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(like.shape)
