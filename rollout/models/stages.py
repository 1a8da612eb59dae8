"""One pipeline stage of a model: its own layers, with the others' left as empty places.

The model's own forward still runs, so each layer gets the arguments that belong to its place.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Receive = Callable[[Tensor], Tensor]  # the last stage's output, given a tensor of its shape

# The head runs for sampled tokens alone, and the layers for prompts too.
_HEAD_SHARE = 0.5
# What an empty place returns. Some families read a layer's output, and some its first item.
_NOTHING: list[Any] = []
_NOTHING += [_NOTHING, None]


class Handover(Exception):
    """Ends the forward of a stage that is not the last."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden  # [1, t, e]


class Elsewhere(nn.Module):
    """The place of a layer that another stage holds."""

    def __init__(self, *, is_later: bool) -> None:
        super().__init__()
        self.is_later = is_later

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        if self.is_later:
            raise Handover(hidden)
        return _NOTHING


@dataclass(frozen=True)
class Stage:
    index: int
    count: int

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def cut_layers(self, model: nn.Module) -> None:
        """Remove the other stages' layers from ``model``, whose weights need not be loaded."""
        layers = layers_of(model)
        if len(held_layers(layers)) < len(layers):
            return
        if self.count > len(layers):
            raise ValueError(
                f"pipeline_stages is {self.count}, and the model has only {len(layers)} layers"
            )
        layer_size = sum(weight.numel() for weight in layers.parameters()) / len(layers)
        work = len(layers) + _HEAD_SHARE * _tables(model)[0].weight.numel() / layer_size
        start, end = (
            min(round(work * i / self.count), len(layers) - (self.count - i))
            for i in (self.index, self.index + 1)
        )
        for index in (*range(start), *range(end, len(layers))):
            layers[index] = Elsewhere(is_later=index >= end)

    def drop_tables(self, model: nn.Module) -> None:
        """Free the embedding and the head where this stage has no use for them. Shapes stay."""
        embedding, head = _tables(model)
        needed = {embedding.weight} if self.index == 0 else set()
        needed |= {head.weight} if self.is_last else set()
        for weight in {embedding.weight, head.weight} - needed:
            weight.data = weight.new_zeros(()).expand(weight.shape)


def layers_of(model: nn.Module) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            return module
    raise TypeError(f"model: {type(model).__name__} has no list of layers")


def held_layers(layers: nn.ModuleList) -> list[int]:
    return [index for index, layer in enumerate(layers) if not isinstance(layer, Elsewhere)]


def is_dropped(weight: Tensor) -> bool:
    return weight.numel() > 1 and not any(weight.stride())


@contextmanager
def entering(layers: nn.ModuleList, first: int, receive: Receive | None) -> Iterator[None]:
    """The layer ``first`` reads what ``receive`` gives, unless it is the model's first."""
    inputs: list[Tensor] = []
    with ExitStack() as stack:
        if first:
            assert receive is not None
            for index, hook in (
                (0, lambda _, args: inputs.append(args[0])),
                (first, lambda _, args: (receive(inputs.pop()), *args[1:])),
            ):
                stack.enter_context(layers[index].register_forward_pre_hook(hook, prepend=True))
        yield


def _tables(model: Any) -> tuple[Any, Any]:
    """The embedding and the head, which may share a weight."""
    if hasattr(model, "tok_embeddings"):
        is_tied = not isinstance(model.output, nn.Module)
        return model.tok_embeddings, model.tok_embeddings if is_tied else model.output
    return model.get_input_embeddings(), model.get_output_embeddings()
